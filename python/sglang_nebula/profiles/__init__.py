"""Stored profiles: what a model pair costs on one kind of device."""
