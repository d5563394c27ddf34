"""A target worker: it verifies proposals, and commits and streams tokens. Start with `target.py`."""
