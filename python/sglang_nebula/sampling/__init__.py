"""Turns logits into tokens, in the same way for a drafter and a target. Nothing here waits for the device.

`rows` holds each request's state for as long as the request is on a worker, and makes a `sampler` for each batch.
"""
