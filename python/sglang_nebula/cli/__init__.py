"""The `sglang-nebula` command."""
