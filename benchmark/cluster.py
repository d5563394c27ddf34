"""Print the tables of benchmark/README.md on pools that span machines.

    python benchmark/cluster.py [unequal] [network]

Both are simulated on the built-in profile.
"""

from dataclasses import dataclass, replace

import msgspec
from paper import POOLED, PROFILE
from tables import print_chosen, print_header, print_row

from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

# The profile's draft is so slow that it would hide what happens to the targets.
FAST_DRAFTS = replace(POOLED, draft_speeds=(10,))
ROUND_TRIP_S = 0.002


def closed_loop(clients):
    return Workload(requests=4 * clients, clients=clients)


@dataclass(frozen=True)
class PartlyRemote(Scenario):
    """The second worker of each stage reaches its KV over a slower link."""

    bytes_per_s: float = 1e9

    def costs(self, stage, index=0):
        costs, rate = super().costs(stage, index), self.bytes_per_s
        return msgspec.structs.replace(costs, restore_bytes_per_s=rate, write_back_bytes_per_s=rate) if index else costs


def print_unequal():
    def rounds_per_s(clients, *speeds):
        layout = replace(FAST_DRAFTS, target_workers=len(speeds), target_speeds=speeds)
        return simulate(Scenario(PROFILE, layout, closed_loop(clients)))[0].rounds_per_s

    slow, fast = rounds_per_s(128, 1), rounds_per_s(128, 2)
    print_header("Targets", "Clients", "Rounds/s", "Of the sum")
    print_row("1x alone", 128, f"{slow:,.0f}", "-")
    print_row("2x alone", 128, f"{fast:,.0f}", "-")
    for clients in (128, 256):
        both = rounds_per_s(clients, 1, 2)
        print_row("Both", clients, f"{both:,.0f}", f"{both / (slow + fast):.1%}")


def print_network():
    print_header("Load", "One machine, tokens/s", "1 ms each way", "And half the links at 3 GB/s", "At 1 GB/s")
    for name, layout, workload in [
        ("A burst of 512 requests", POOLED, Workload()),
        ("256 clients, 10x draft", FAST_DRAFTS, closed_loop(256)),
        ("8 clients, 10x draft", FAST_DRAFTS, closed_loop(8)),
    ]:
        scenarios = [
            Scenario(PROFILE, layout, workload),
            Scenario(PROFILE, layout, workload, round_trip_s=ROUND_TRIP_S),
            *(
                PartlyRemote(PROFILE, layout, workload, round_trip_s=ROUND_TRIP_S, bytes_per_s=each)
                for each in (3e9, 1e9)
            ),
        ]
        near, *remote = (simulate(each)[0].tokens_per_s for each in scenarios)
        print_row(name, f"{near:,.0f}", *(f"{each / near - 1:+.1%}" for each in remote))


if __name__ == "__main__":
    print_chosen({"unequal": print_unequal, "network": print_network}, __doc__)
