"""The router's process and the relay's: workers, routes, status and metrics."""
