"""The machine: sockets, processes and the memory budget."""
