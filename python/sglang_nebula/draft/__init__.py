"""A draft worker: it proposes tokens for the requests of all targets. Start with `drafter.py`."""
