"""Print the tables of benchmark/papers.md that compare the simulator with the NebulaSD paper (arXiv 2609.29364).

    python benchmark/paper.py

Every row uses the built-in profile and the default workload. `--ideal` and full restores both have leases of one round.
A row sets only what the paper states for it, but that fixed pairs shrink their batch to fit our estimate of device
memory.
"""

import resource
import time
from dataclasses import replace

from tables import print_header, print_row

from sglang_nebula.profiles.format import load_profile
from sglang_nebula.tools.plan.candidates import Space
from sglang_nebula.tools.plan.fleet import Cards, Fleet
from sglang_nebula.tools.plan.parallel import Question, search_all
from sglang_nebula.tools.plan.trials import Goal, Limits
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

PROFILE = load_profile("rtx4090-qwen3")
POOLED = Layout(draft_workers=2, target_workers=2, draft_batch=128, target_batch=32)
COLOCATED, PAIRED = replace(POOLED, policy="colocated"), replace(POOLED, policy="paired")
# The paper's runtime restores a request's whole context in every round.
AS_BUILT = replace(POOLED, restore_full=True)


def large(drafters, targets, target_batch):
    return Layout(draft_workers=drafters, target_workers=targets, draft_batch=512, target_batch=target_batch)


# Name, layout, requests, and the paper's rounds a second from its Tables 1 and 6.
RATES = [
    ("Co-located, 4 GPUs (32)", COLOCATED, 512, 1109),
    ("Fixed pairs, 2D+2T (128/32)", PAIRED, 512, 1273),
    ("Pooled, 2D+2T (128/32)", POOLED, 512, 2219),
    ("3D+16T (512/32)", large(3, 16, 32), 2048, 17_408),
    ("12D+64T (512/32)", large(12, 64, 32), 8192, 69_632),
    ("24D+128T (512/32)", large(24, 128, 32), 16_384, 139_264),
    ("8D+40T (512/24)", large(8, 40, 24), 4800, 39_680),
    ("16D+80T (512/24)", large(16, 80, 24), 9600, 79_360),
    ("32D+160T (512/24)", large(32, 160, 24), 19_200, 158_720),
]
# What varies, and the paper's co-located, paired and pooled rates on real GPUs. None is not printed there.
TRENDS = [
    ("Figure 10", "new_tokens", 128, (1119, 1262, 1813)),
    ("Figure 10", "new_tokens", 256, (1087, 1244, 1626)),
    ("Figure 10", "new_tokens", 512, (1070, 856, 1147)),
    ("Figure 11", "requests", 256, (None, None, 1178)),
    ("Figure 11", "requests", 384, (None, None, 1594)),
    ("Figure 11", "requests", 512, (None, None, 1875)),
    ("Table 4", "depth", 3, (1359, 1506, 1968)),
    ("Table 4", "depth", 4, (1117, 1269, 1884)),
    ("Table 4", "depth", 5, (976, 1153, 1682)),
]


def run(layout, *, ideal=False, depth=4, **workload):
    return simulate(Scenario(PROFILE, replace(layout, depth=depth), Workload(**workload), ideal))[0]


def print_rates():
    print_header(
        "Layout (batch limits)", "Requests", "Paper, rounds/s", "Simulated", "Difference", "Tokens/s", "ms/token"
    )
    for name, layout, requests, published in RATES:
        began = time.perf_counter()
        summary = run(layout, ideal=True, requests=requests)
        seconds = time.perf_counter() - began
        rate = summary.rounds_per_s
        figures = f"{rate:,.0f}", f"{rate / published - 1:+.1%}", f"{summary.tokens_per_s:,.0f}"
        print_row(name, f"{requests:,}", f"{published:,}", *figures, f"{summary.time_per_token_ms:.0f}")
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"\nThe last row took {seconds:.0f} s, and the process {peak_mb:.0f} MB at most.")


def print_trends():
    print_header(
        "Source", "Varied", "Co-located", "Fixed pairs", "Pooled", "Its exposed KV wait, ms", "Its target gap, ms"
    )
    for source, name, value, published in TRENDS:
        # The paper's baselines keep KV in place and leave prefill out, as --ideal does, but their memory is real.
        fits = Scenario(PROFILE, PAIRED, Workload(**{name: value} if name == "new_tokens" else {}))
        paired = replace(PAIRED, draft_batch=min(128, fits.requests_that_fit(PROFILE.target.kv_tokens)))
        summaries = [run(each, ideal=each is not AS_BUILT, **{name: value}) for each in (COLOCATED, paired, AS_BUILT)]
        rates = [
            f"{summary.rounds_per_s:,.0f}" + (f" ({paper:,})" if paper else "")
            for summary, paper in zip(summaries, published, strict=True)
        ]
        draft, target = summaries[-1].draft, summaries[-1].target
        waits = f"{draft.exposed_kv_wait_ms:.1f} / {target.exposed_kv_wait_ms:.1f}"
        print_row(source, f"{name.replace('_', ' ')} {value}", *rates, waits, f"{target.mean_gap_ms:.1f}")


def print_plan():
    print_header("Best on 4 GPUs at depth 4", "Workers", "Batch limits", "Rounds/s", "Tokens/s", "ms/token")
    space = Space(Fleet(PROFILE, (Cards(None, range(4)),)), [4])
    found = search_all(Question(space, Goal(Workload(), Limits())))
    for policy in ("pooled", "colocated", "plain", "auto"):
        layout, summary = found[policy].best.layout, found[policy].best.summary
        workers, batches = str(layout.target_workers), str(layout.target_batch or "-")
        if layout.draft_workers:
            workers = f"{layout.draft_workers}D+{workers}T"
        if policy == "pooled":
            batches = f"{layout.draft_batch}/{batches}"
        figures = (f"{each:,.0f}" for each in (summary.rounds_per_s, summary.tokens_per_s, summary.time_per_token_ms))
        print_row(policy, workers, batches, *figures)


if __name__ == "__main__":
    print(f"Simulated from the {PROFILE.describe()}.")
    print_rates()
    print_trends()
    print_plan()
