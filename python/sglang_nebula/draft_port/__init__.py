"""`--nebula-draft-port`: the drafters also answer the draft model's own clients (SPECTRE's shared drafters)."""
