"""Print the scheduler's tables in docs/results.md. It needs no model, and a machine that is otherwise idle.

    python benchmark/scheduler.py [emulated] [adaptive] [planning] [growth]

All use the built-in profile, and the paper's 2D+2T with batch limits of 128 and 32 unless a row says otherwise.
"""

import contextlib
import statistics
import time
import tracemalloc
from dataclasses import replace
from unittest import mock

from paper import AS_BUILT, POOLED, PROFILE
from tables import print_chosen, print_header, print_row

from sglang_nebula.core.messages import Prepare
from sglang_nebula.core.scheduler import Scheduler
from sglang_nebula.tools.sim.emulate import emulate
from sglang_nebula.tools.sim.scenario import Scenario, Workload
from sglang_nebula.tools.sim.simulate import simulate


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
    compare("The paper's workload", "the ideal simulation", Workload(), ideal)
    # 128 long requests are four times what the targets hold. With `full`, 512 of them would take ten minutes.
    for requests, prompt_tokens, new_tokens in [(512, 16, 256), (512, 16, 512), (128, 2048, 256)]:
        workload = Workload(requests=requests, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
        full = emulate(Scenario(PROFILE, AS_BUILT, workload))[0]
        compare(f"{requests} requests of {prompt_tokens:,} + {new_tokens} tokens", "`full`, emulated", workload, full)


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


class AllLive(Scenario):
    """Every request is live from the start and fits, while KV moves and stays resident as it does in a server."""

    def costs(self, stage, index=0):
        return Scenario.costs(replace(self, ideal=False), stage, index)

    def core_policy(self):
        return replace(super().core_policy(), restore_full=False)


def planning_step_s(requests, batches=600):
    """The mean time in `Scheduler.plan`, calls that prepare nothing included, for each batch that it prepares.

    Timing starts once requests have had two rounds each, so that their KV is resident somewhere.
    """
    plan, seconds, prepared, untimed_steps = Scheduler.plan, 0.0, 0, 4 * requests

    def timed(core, now):
        nonlocal seconds, prepared, untimed_steps
        began = time.perf_counter()
        commands = plan(core, now)
        elapsed = time.perf_counter() - began
        sizes = [len(command.members) for _, command in commands if isinstance(command, Prepare)]
        if untimed_steps > 0:
            untimed_steps -= sum(sizes)
        else:
            seconds, prepared = seconds + elapsed, prepared + len(sizes)
        if prepared >= batches:
            assert len(core.requests) == requests
            raise StopIteration
        return commands

    with mock.patch.object(Scheduler, "plan", timed), contextlib.suppress(StopIteration):
        simulate(AllLive(PROFILE, POOLED, Workload(requests=requests, new_tokens=512), ideal=True))
    return seconds / prepared


def print_planning():
    runs = [(planning_step_s(512), planning_step_s(19_200)) for _ in range(5)]
    few, many = (1e6 * statistics.median(each) for each in zip(*runs, strict=True))
    print_header("Live requests", "One planning step, µs")
    print_row(512, f"{few:,.0f}")
    print_row("19,200", f"{many:,.0f} ({many / few:.2f}x)")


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
        "adaptive": print_adaptive,
        "planning": print_planning,
        "growth": print_growth,
    }
    print_chosen(tables, __doc__)
