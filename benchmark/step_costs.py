"""Measure the host time of a decoding step in plain SGLang, which the simulator charges. It needs an idle machine.

    python benchmark/step_costs.py

This is the CPU time of the Scheduler's process outside `ModelRunner.forward`, with a one-layer model and one thread.
A line through the medians of two batch sizes gives the costs for a batch and for a request.
"""

import json
import statistics
import tempfile
from pathlib import Path

import host_loads as loads
import pass_timer
from black_box import serve
from checkpoints import ONE_LAYER, build_model
from tables import print_header, print_row

SIZES, NEW_TOKENS, REPEATS = (4, 128), 512, 3


def step_us(server, passes, size, seed):
    def host_s():
        [(pid, in_passes)] = pass_timer.read_seconds(passes).items()
        return server.cpu_seconds()[pid] - in_passes

    before = host_s()
    loads.generate(server, loads.random_prompts(size, 16, seed), NEW_TOKENS)
    return 1e6 * (host_s() - before) / NEW_TOKENS


def main():
    with tempfile.TemporaryDirectory(prefix="nebula-benchmark-") as name:
        folder = Path(name)
        (passes := folder / "passes").mkdir()
        (folder / "pass_timer.py").write_text(Path(pass_timer.__file__).read_text())
        hook = {"target_modules": ["model"], "hook_factory": "pass_timer:install", "config": {"folder": str(passes)}}
        flags = "--model-path", build_model(folder / "target", ONE_LAYER), "--max-total-tokens", 131072
        # An idle Scheduler would otherwise spin, and be charged for that.
        flags += "--sleep-on-idle", "--forward-hooks", json.dumps([hook])
        with serve(
            flags, folder / "server.log", PYTHONPATH=folder, OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES=""
        ) as server:
            loads.warm_up(server, max(SIZES))
            small, large = (
                statistics.median(step_us(server, passes, size, seed) for seed in range(REPEATS)) for size in SIZES
            )
    request_us = (large - small) / (SIZES[1] - SIZES[0])
    print_header(*(f"A step of {size}, µs" for size in SIZES), "For a batch, µs", "For a request, µs")
    print_row(f"{small:,.0f}", f"{large:,.0f}", f"{small - SIZES[0] * request_us:,.0f}", f"{request_us:.1f}")


if __name__ == "__main__":
    main()
