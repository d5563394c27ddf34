"""Trains the heads on the target's own replies."""
