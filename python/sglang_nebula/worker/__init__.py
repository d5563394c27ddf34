"""What targets and drafters have in common: sockets, heartbeats, KV transfers, ranks and calibration."""
