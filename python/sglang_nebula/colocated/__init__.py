"""A target whose process holds the draft model too: `--nebula-draft-placement target` and `auto`."""
