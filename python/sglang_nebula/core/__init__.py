"""The scheduler: events and a timestamp in, commands out. It does no I/O and reads no clock."""
