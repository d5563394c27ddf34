"""Runs in the process that the user starts: checks the flags, plans the deployment, and guards the API."""
