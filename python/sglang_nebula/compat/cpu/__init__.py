"""Lets SGLang serve on an ordinary CPU, with or without `--spec-mode`."""
