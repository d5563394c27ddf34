"""Print the scheduling policy's tables in benchmark/papers.md. It needs no model, and an otherwise idle machine.

    python benchmark/scheduler.py [emulated] [leases] [adaptive] [router] [growth]

All use the built-in profile, and NebulaSD's 2D+2T with batch limits of 128 and 32 unless a row says otherwise.
"""

import time
import tracemalloc
from dataclasses import replace
from unittest import mock

from paper import AS_BUILT, POOLED, PROFILE
from tables import print_chosen, print_header, print_row

from sglang_nebula.policy.router.router import Router
from sglang_nebula.tools.sim.emulate import emulate
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload


def beside(ours, theirs):
    return f"{ours:,.0f} / {theirs:,.0f} = {ours / theirs:.2f}x"


def print_emulated():
    print_header("Emulated", "Against", "Rounds/s", "Tokens/s", "KV restored, GB")

    def compare(name, against, workload, theirs):
        ours = emulate(Scenario(PROFILE, POOLED, workload))[0]
        rates = [beside(getattr(ours, field), getattr(theirs, field)) for field in ("rounds_per_s", "tokens_per_s")]
        restored = "-" if theirs.method == "simulated" else f"{theirs.restored_bytes / 1e9:,.0f}"
        print_row(name, against, *rates, f"{ours.restored_bytes / 1e9:,.0f} / {restored}")

    ideal = simulate(Scenario(PROFILE, POOLED, Workload(), ideal=True))[0]
    compare("NebulaSD's workload", "the ideal simulation", Workload(), ideal)
    # 128 long requests are four times what the targets hold. With `full`, 512 of them would take ten minutes.
    for requests, prompt_tokens, new_tokens in [(512, 16, 256), (512, 16, 512), (128, 2048, 256)]:
        workload = Workload(requests=requests, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
        full = emulate(Scenario(PROFILE, AS_BUILT, workload))[0]
        compare(f"{requests} requests of {prompt_tokens:,} + {new_tokens} tokens", "`full`, emulated", workload, full)


def print_leases():
    """Each cell has tokens a second, milliseconds per token, and the GB of KV restored."""
    layouts = {f"`{each}`": replace(POOLED, lease_rounds=each) for each in ("auto", 16, 4, 1)} | {"`full`": AS_BUILT}
    print_header("Requests", "Tokens", *layouts)
    for requests, prompt_tokens, new_tokens in [(512, 16, 128), (512, 16, 256), (512, 16, 512), (128, 2048, 256)]:
        workload = Workload(requests=requests, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
        runs = [simulate(Scenario(PROFILE, each, workload))[0] for each in layouts.values()]
        cells = [f"{s.tokens_per_s:,.0f}; {s.time_per_token_ms:.0f}; {s.restored_bytes / 1e9:,.0f}" for s in runs]
        print_row(requests, f"{prompt_tokens:,} + {new_tokens}", *cells)


def print_adaptive():
    """Batch limits come from the profile here. Plain decoding gets all four GPUs, and then only the targets' two."""
    pooled = replace(POOLED, draft_batch=None, target_batch=None)
    layouts = {
        "Depth 4": pooled,
        "Selective": replace(pooled, selective=True),
        "Adaptive and selective": replace(pooled, adaptive_depth=True, selective=True),
        "Plain, 2 GPUs": replace(pooled, policy="plain", draft_workers=0),
        "Plain, 4 GPUs": replace(pooled, policy="plain"),
    }
    print_header("Clients", "Draft speed", "Acceptance", *layouts)
    for clients, speed, acceptance in [(8, 1, 0.7), (8, 10, 0.7), (8, 10, 0.1), (128, 10, 0.7), (512, 10, 0.7)]:
        workload = Workload(requests=4 * clients, clients=clients, acceptance=acceptance)
        scenarios = [Scenario(PROFILE, replace(each, draft_speeds=(speed,)), workload) for each in layouts.values()]
        print_row(clients, f"{speed}x", acceptance, *(f"{simulate(each)[0].tokens_per_s:,.0f}" for each in scenarios))


def router_s(scenario):
    """The router's CPU time in a simulated run, and the run's records."""
    seconds = 0.0

    def timed(method):
        def call(*args):
            nonlocal seconds
            began = time.thread_time()
            result = method(*args)
            seconds += time.thread_time() - began
            return result

        return call

    with mock.patch.multiple(Router, **{name: timed(getattr(Router, name)) for name in ("submit", "receive", "plan")}):
        records = simulate(scenario)[1]
    return seconds, records


def print_router():
    """The policy alone, without sockets. The larger layout has ten times the workers, so all requests fit in both."""
    print_header("Leases", "Layout", "Requests", "µs a request", "µs a round")
    for lease_rounds, scale in [("auto", 1), ("auto", 10), (1, 1)]:
        layout = replace(POOLED, draft_workers=2 * scale, target_workers=2 * scale, lease_rounds=lease_rounds)
        requests = 128 * scale
        seconds, records = router_s(Scenario(PROFILE, layout, Workload(requests=requests, new_tokens=512)))
        costs = f"{1e6 * seconds / requests:,.0f}", f"{1e6 * seconds / records.totals.rounds:.1f}"
        print_row(lease_rounds, f"{2 * scale}D+{2 * scale}T", f"{requests:,}", *costs)


def print_growth():
    print_header("Simulating", "CPU seconds", "Peak memory, MB")
    base = Workload(requests=256, prompt_tokens=100, new_tokens=64)
    # The small one is repeated, so that every row averages the machine's noise over about as long.
    for name, workload, repeats in [
        ("256 requests of 100 + 64 tokens", base, 20),
        ("10x the requests", replace(base, requests=2560), 2),
        ("10x the prompt and the output", replace(base, prompt_tokens=1000, new_tokens=640), 2),
    ]:
        began = time.process_time()
        for _ in range(repeats):
            simulate(Scenario(PROFILE, POOLED, workload))
        seconds = (time.process_time() - began) / repeats
        tracemalloc.start()
        simulate(Scenario(PROFILE, POOLED, workload))
        print_row(name, f"{seconds:.2f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f}")
        tracemalloc.stop()


if __name__ == "__main__":
    tables = {
        "emulated": print_emulated,
        "leases": print_leases,
        "adaptive": print_adaptive,
        "router": print_router,
        "growth": print_growth,
    }
    print_chosen(tables, __doc__)
