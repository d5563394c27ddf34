"""Targets in which one of SGLang's own drafters runs: EAGLE-3, MTP, DFlash and the rest."""
