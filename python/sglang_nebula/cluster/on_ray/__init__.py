"""Workers as Ray actors. These modules need the `ray` extra, so they are imported only for `--use-ray`."""
