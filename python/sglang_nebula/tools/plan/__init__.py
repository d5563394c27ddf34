"""The search for the best deployment of each kind."""
