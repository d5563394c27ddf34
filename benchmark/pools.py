"""Print the simulated tables of docs/results.md that compare this project with SGLang's own modes on the same GPUs.

    python benchmark/pools.py [8b] [32b] [4090] [swing] [emulated] [--clients N,N]

Ours has a server's defaults. Plain decoding and stock co-located speculation each get their best depth and batch size.
The H100s' costs are estimates. On them each client sends prompts of 1,024 tokens for replies of 128, at acceptance
0.75. `emulated` checks the simulator against real processes. It runs only when named, and needs two idle cores.
"""

import argparse
from dataclasses import replace
from functools import cache

from tables import print_header, print_row

from sglang_nebula.profiles.estimate import Shape, estimate_profile
from sglang_nebula.profiles.format import Architecture, load_profile
from sglang_nebula.profiles.hardware import DATA_SHEETS
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.tools.cli.options import count
from sglang_nebula.tools.plan.candidates import DEPTHS, default_layout, launched_layout
from sglang_nebula.tools.sim.emulate import emulate
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

# As `sglang-nebula profile --estimate` reads them from the models' configs.
QWEN3_06B = Shape(
    "Qwen/Qwen3-0.6B", 1_191_968_768, 114_688, Architecture(layers=28, hidden=1024, parameters=595_984_384)
)
QWEN3_8B = Shape(
    "Qwen/Qwen3-8B", 16_380_854_272, 147_456, Architecture(layers=36, hidden=4096, parameters=8_190_427_136)
)
QWEN3_32B = Shape(
    "Qwen/Qwen3-32B", 65_522_892_800, 262_144, Architecture(layers=64, hidden=5120, parameters=32_761_446_400)
)
H100_8B = estimate_profile(QWEN3_06B, QWEN3_8B, DATA_SHEETS["h100"], 4, target_devices=1)
H100_32B = estimate_profile(QWEN3_06B, QWEN3_32B, DATA_SHEETS["h100"], 4, target_devices=2)
NUM_H100S = 8

WORKLOAD = Workload(prompt_tokens=1024, new_tokens=128, acceptance=0.75)
CLIENTS = (1, 8, 32, 128, 512, 1024)
HEADER = "Plain, tokens/s", "Stock speculation (depth)", "Ours", "Against the better", "Its drafting GPUs"


def counts(text):
    return tuple(map(count, text.split(",")))


def closed_loop(clients):
    """Enough requests for the luck of the draws, and the start and the end of the run, to matter little."""
    return replace(WORKLOAD, clients=clients, requests=max(4 * clients, min(32 * clients, 256)))


@cache
def run(profile_name, layout, workload):
    return simulate(Scenario(PROFILES[profile_name], layout, workload))[0]


def climb(rate, choices, start):
    """The best choice, where the rate has one peak. It looks two steps ahead, because of noise."""
    best = choices.index(start)
    while (top := max(range(max(best - 2, 0), min(best + 3, len(choices))), key=lambda at: rate(choices[at]))) != best:
        best = top
    return choices[best]


def best_stock(name, policy, replicas, workload, rate=lambda summary: summary.tokens_per_s):
    """The rate, and the depth, with the best depth for each limit on a replica's batch."""

    def rate_of(batch, depth):
        layout = Layout(policy=policy, draft_workers=0, target_workers=replicas, target_batch=batch, depth=depth)
        return rate(run(name, layout, workload))

    options, share = [], -(-workload.most_at_once // replicas)
    for batch in sorted({-(-share // parts) for parts in (1, 2, 4)}):
        depth = 0 if policy == "plain" else climb(lambda each, batch=batch: rate_of(batch, each), DEPTHS, 3)
        options.append((rate_of(batch, depth), depth))
    return max(options)


def compare(name, devices, workload):
    workers = devices // PROFILES[name].target.devices
    (plain, _), (stock, depth) = (best_stock(name, policy, workers, workload) for policy in ("plain", "colocated"))
    summary, records = simulate(Scenario(PROFILES[name], launched_layout(PROFILES[name], devices), workload))
    ours = summary.tokens_per_s
    cells = f"{plain:,.0f}", f"{stock:,.0f} ({depth})", f"{ours:,.0f}", f"{ours / max(plain, stock):.2f}x"
    return *cells, count_drafters(records) * PROFILES[name].target.devices


def count_drafters(records):
    """The workers that only drafted in the middle of the run."""
    middle = records.passes[len(records.passes) * 2 // 5 : len(records.passes) * 3 // 5]
    return len({each.worker for each in middle} - {each.worker for each in middle if each.stage is not DRAFT})


def print_loads(name, clients):
    print(f"\n{NUM_H100S} GPUs, from the {PROFILES[name].describe()}.")
    print_header("Clients", *HEADER)
    for each in clients or CLIENTS:
        print_row(f"{each:,}", *compare(name, NUM_H100S, closed_loop(each)))


def print_burst(name, _):
    print(f"\n4 GPUs, from the {PROFILES[name].describe()}.")
    print_header("Load", *HEADER)
    print_row("A burst of 512", *compare(name, 4, Workload()))


def print_swing(_, clients):
    """Every fixed layout gets the same swinging load, and each phase is held against the best of them in it."""
    low, high = clients or (8, 512)
    workload, ours = replace(WORKLOAD, phases=(low, high, low)), default_layout(NUM_H100S)
    fixed = {"Drafters inside": replace(ours, draft_placement="target")}
    for drafters in (1, 2, 3, 4):
        sizes = {"draft_workers": drafters, "target_workers": NUM_H100S - drafters}
        fixed[f"{drafters}D+{NUM_H100S - drafters}T"] = replace(ours, draft_placement="pool", **sizes)
    print(f"\n{NUM_H100S} GPUs, from the {H100_8B.describe()}, in phases of {workload.phase_seconds:g} s.")
    print_header("Clients", "The best fixed layout", "Its tokens/s", "Ours", "Against it")
    for index, phase in enumerate(run("8b", ours, workload).phases):

        def rate(summary, index=index):
            return summary.phases[index].tokens_per_s

        rates = {label: rate(run("8b", layout, workload)) for label, layout in fixed.items()}
        for label, policy in (("Plain", "plain"), ("Stock speculation", "colocated")):
            rates[label] = best_stock("8b", policy, NUM_H100S, workload, rate)[0]
        label, best = max(rates.items(), key=lambda each: each[1])
        cells = f"{best:,.0f}", f"{phase.tokens_per_s:,.0f}", f"{phase.tokens_per_s / best:.2f}x"
        print_row(phase.clients, label, *cells)


def print_emulated(_, clients):
    print(f"\nTwo workers, from the {H100_8B.describe()}.")
    print_header("Clients", "Placement", "Simulated tokens/s", "Emulated", "Difference")
    for each in clients or (1, 8, 64):
        workload = replace(WORKLOAD, clients=each, requests=max(3 * each, 24))
        for placement, targets in (("auto", 2), ("pool", 1)):
            scenario = Scenario(
                H100_8B, replace(default_layout(targets), draft_placement=placement, draft_workers=1), workload
            )
            simulated, emulated = (method(scenario)[0].tokens_per_s for method in (simulate, emulate))
            print_row(each, placement, f"{simulated:,.0f}", f"{emulated:,.0f}", f"{simulated / emulated - 1:+.1%}")


PROFILES = {"8b": H100_8B, "32b": H100_32B, "4090": load_profile("rtx4090-qwen3")}
TABLES = {"8b": print_loads, "32b": print_loads, "4090": print_burst, "swing": print_swing, "emulated": print_emulated}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE")
    parser.add_argument("--clients", type=counts, help="the rows of a table, or the low and the high load of `swing`")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"no table {unknown.pop()!r}")
    if args.clients and len(args.clients) != 2 and "swing" in (args.tables or TABLES):
        parser.error("`swing` needs two numbers of clients")
    for table in args.tables or [each for each in TABLES if each != "emulated"]:
        TABLES[table](table, args.clients)
