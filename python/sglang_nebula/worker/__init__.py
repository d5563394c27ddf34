"""A draft or target worker: its loop, and what it computes. The model itself comes in through `model.Model`."""
