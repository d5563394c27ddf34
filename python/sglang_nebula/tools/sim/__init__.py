"""The server's policy without models: simulated in virtual time, or emulated in real time, and a planner on top."""
