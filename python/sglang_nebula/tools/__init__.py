"""The `sglang-nebula` command: planning, simulation, profiling, sweeps and training."""
