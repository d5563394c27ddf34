"""EAGLE-3, MTP and DFlash heads on the drafters, which read the targets' hidden states."""
