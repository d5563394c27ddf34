"""Print the simulated tables of benchmark/papers.md on overlap and shared drafters.

    python benchmark/spectre.py [overlap] [auto] [sharing]

All use 1D+1T on the built-in profile at depth 4, with the draft sped up until its round takes 0.8 of a verification.
"""

from dataclasses import replace

from paper import PROFILE
from tables import print_chosen, print_header, print_row

from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

SPEED = PROFILE.draft.round_ms[0][1] / (0.8 * PROFILE.target.round_ms[0][1])
LAYOUT = Layout(draft_speeds=(SPEED,))


def tokens_per_s(overlap, workload):
    return simulate(Scenario(PROFILE, replace(LAYOUT, overlap=overlap), workload))[0].tokens_per_s


def print_overlap():
    print_header("Requests", "Ordinary, tokens/s", "Overlapped", "Gain")
    for requests in (1, 2, 4, 8):
        workload = Workload(requests=requests, new_tokens=2048, acceptance=0.9)
        off, on = (tokens_per_s(mode, workload) for mode in ("off", "on"))
        print_row(requests, f"{off:,.0f}", f"{on:,.0f}", f"{on / off:.2f}x")


def print_auto():
    """Each cell is `off` in tokens/s, then `on` and `auto` against it."""
    acceptances, worst = (0.3, 0.6, 0.8, 0.95), 1.0
    print_header("Requests", *(f"Acceptance {each}" for each in acceptances))
    for requests, new_tokens in [(1, 384), (8, 384), (128, 128), (512, 64)]:
        cells = []
        for acceptance in acceptances:
            workload = Workload(requests=requests, new_tokens=new_tokens, acceptance=acceptance)
            off, on, auto = (tokens_per_s(mode, workload) for mode in ("off", "on", "auto"))
            cells.append(f"{off:,.0f}, {on / off:.2f}x, {auto / off:.2f}x")
            worst = min(worst, auto / max(off, on))
        print_row(requests, *cells)
    print(f"\nAt worst, auto has {worst:.1%} of the better mode's rate.")


def print_sharing():
    header = "Target's tokens/s", "p99 ms/token", "Draft's own tokens/s (asked)", "p99 ms/token", "Longest wait, ms"
    print_header("Clients", "Draft round / verification", "Draft share", "Draft priority", *header)
    for clients, ratio in ((8, 0.8), (128, 0.8), (8, 3.8), (128, 3.8)):
        workload = Workload(requests=6 * clients, clients=clients, acceptance=0.8)
        for load, share, priority in [(0, 0, 10), (0.3, 0, 10), (0.3, 0.3, 10), (0.3, 0.5, 10), (0.3, 0, 0)]:
            sharing = {"draft_priority": priority, "draft_share": share}
            layout = Layout(draft_speeds=(SPEED * 0.8 / ratio,), draft_batch=128, **sharing)
            names = clients, ratio, *((share, priority) if load else ("No own requests", "-"))
            summary = simulate(Scenario(PROFILE, layout, replace(workload, draft_load=load)))[0]
            cells = ["-"] * 3
            if own := summary.own:
                rates = f"{own.tokens_per_s:,.0f} ({own.asked_tokens_per_s:,.0f})"
                cells = [rates, f"{own.p99_time_per_token_ms:.1f}", f"{own.longest_wait_ms:,.0f}"]
            print_row(*names, f"{summary.tokens_per_s:,.0f}", f"{summary.p99_time_per_token_ms:.1f}", *cells)


if __name__ == "__main__":
    print_chosen({"overlap": print_overlap, "auto": print_auto, "sharing": print_sharing}, __doc__)
