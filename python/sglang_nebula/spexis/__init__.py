"""`--spec-mode spexis`: speculation inside a pipeline, after Spexis. Equation numbers here are that paper's."""
