"""Measure the host time of a batch, which the simulator charges. It needs an idle machine.

    python benchmark/step_costs.py [batches] [message]

This is a worker's CPU time outside `ModelRunner.forward`, with a one-layer model and one thread. A line through the
medians of two batch sizes gives the costs for a batch and for a request. A message's time is half of a round trip
between two processes that have been idle for about a draft's time.
"""

import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import host_loads as loads
import pass_timer
from black_box import serve
from checkpoints import ONE_LAYER, build_model
from tables import print_chosen, print_header, print_row

from sglang_nebula.cluster.sockets import Connection, Listener
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.workers import Endpoint

SIZES, NEW_TOKENS, REPEATS = (4, 64), 1024, 3


def batch_costs(server, passes, size, seed):
    """For each worker, by name: its host's microseconds for a batch, and the mean size of those."""

    def totals():
        names, cpu_s = server.process_names(), server.cpu_seconds()
        host_s = {names[pid]: cpu_s[pid] - seconds for pid, seconds in pass_timer.read_seconds(passes).items()}
        workers = server.status()["workers"] if server.has_status else []
        return host_s, {each["id"]: (each["batches"], each["batched_requests"]) for each in workers}

    first_s, first_counts = totals()
    loads.generate(server, loads.random_prompts(size, 16, seed), NEW_TOKENS)
    last_s, last_counts = totals()
    costs = {}
    for name in last_s:
        batches, members = NEW_TOKENS, NEW_TOKENS * size
        if server.has_status:
            batches, members = (last - first for first, last in zip(first_counts[name], last_counts[name], strict=True))
        costs[name] = 1e6 * (last_s[name] - first_s[name]) / max(batches, 1), members / max(batches, 1)
    return costs


def print_server(folder, labels, *flags):
    passes = Path(tempfile.mkdtemp(dir=folder))
    hook = {"target_modules": ["model"], "hook_factory": "pass_timer:install", "config": {"folder": str(passes)}}
    # An idle Scheduler would otherwise spin, and be charged for that.
    flags += "--max-total-tokens", 131072, "--sleep-on-idle", "--forward-hooks", json.dumps([hook])
    with serve(flags, passes.with_suffix(".log"), PYTHONPATH=folder, OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="") as it:
        loads.warm_up(it, max(SIZES))
        runs = [[batch_costs(it, passes, size, seed) for seed in range(REPEATS)] for size in SIZES]
    for name, label in labels.items():
        (small_us, small), (large_us, large) = (
            map(statistics.median, zip(*(run[name] for run in each), strict=True)) for each in runs
        )
        request_us = (large_us - small_us) / (large - small)
        print_row(
            label,
            *(f"{each:,.0f}" for each in (small_us, large_us, small_us - small * request_us)),
            f"{request_us:.1f}",
        )


def answer(path):
    listener = Listener(Asks)
    listener.listen_at(path)
    while listener.wait(2):
        for peer, _ in listener.receive_from():
            listener.send_to(peer, Proposals())


def print_message():
    with tempfile.TemporaryDirectory(prefix="nebula-benchmark-") as folder:
        (drafter := multiprocessing.Process(target=answer, args=[f"{folder}/drafter"])).start()
        connection, seconds = Connection(Endpoint(f"ipc://{folder}/drafter"), "target", Proposals), []
        for _ in range(1000):
            time.sleep(0.005)
            began = time.perf_counter()
            connection.send(Asks())
            while not list(connection.receive()):
                connection.wait(1)
            seconds.append(time.perf_counter() - began)
        drafter.join()
    print(f"\nA message between a target and a drafter takes {1e6 * statistics.median(seconds) / 2:.0f} µs.")


def print_batches():
    with tempfile.TemporaryDirectory(prefix="nebula-benchmark-") as name:
        folder = Path(name)
        (folder / "pass_timer.py").write_text(Path(pass_timer.__file__).read_text())
        plain = "--model-path", build_model(folder / "target", ONE_LAYER)
        pools = "--nebula-target-kv-tokens", 131072, "--nebula-draft-kv-tokens", 131072
        ours = *plain, "--spec-mode", "nebula", *pools, "--speculative-draft-model-path"
        fixed = *ours, build_model(folder / "draft", ONE_LAYER, 0.7), "--nebula-depth", "fixed"
        fixed += "--nebula-target-batch", max(SIZES), "--nebula-draft-batch", max(SIZES)
        print_header("Batch", *(f"Of {size}, µs" for size in SIZES), "For a batch, µs", "For a request, µs")
        print_server(folder, {"scheduler": "A step of SGLang's own Scheduler"}, *plain)
        print_server(folder, {"target-0": "Our plain step"}, *ours, build_model(folder / "useless", ONE_LAYER, 0.0))
        print_server(
            folder, {"target-0": "Our verification", "draft-0": "A draft round"}, *fixed, "--nebula-draft-workers", 1
        )


if __name__ == "__main__":
    print_chosen({"batches": print_batches, "message": print_message}, __doc__)
