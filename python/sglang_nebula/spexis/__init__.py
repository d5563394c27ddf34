"""`--spec-mode spexis`: speculation inside a pipeline, after Spexis (arXiv 2609.34370)."""
