"""Runs in the process that the user starts: it checks the flags and plans the deployment."""
