"""The likely outcomes of a verification, for which a drafter works ahead (SSD, arXiv 2603.03251).

An outcome is how many proposals pass, and the target's own token after them. That token is named by its *rank* among
the draft's choices there. Rank 0 is the draft's own, so where a proposal has failed, the rank is at least 1.
"""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

MAX_RANK = 8
# Where the draft is wrong, the target's token is among its next n choices with the chance 1 - (1 + n) ** -this.
# It is fitted to SmolLM2-135M drafting for SmolLM2-1.7B. A target corrects what follows from it by the hits it counts.
_DECAY = 0.72
RANK_SHARES = [rank**-_DECAY - (rank + 1) ** -_DECAY for rank in range(1, MAX_RANK + 1)]


class Outcome(NamedTuple):
    chance: float
    accepted: int
    rank: int


def likeliest(chances: Sequence[float], count: int, least_accepted: int = 0) -> list[Outcome]:
    """`chances` has that of each proposal, if those before it pass, and then that of the draft's next token."""
    misses, reached = [], 1.0
    for chance in chances:
        misses.append(reached * (1 - chance))
        reached *= chance
    heap = [(-miss * RANK_SHARES[0], accepted, 1) for accepted, miss in enumerate(misses) if accepted >= least_accepted]
    heap.append((-reached, len(chances) - 1, 0))
    heapq.heapify(heap)
    outcomes: list[Outcome] = []
    while heap and len(outcomes) < count:
        chance, accepted, rank = heapq.heappop(heap)
        outcomes.append(Outcome(-chance, accepted, rank))
        if 0 < rank < MAX_RANK:
            heapq.heappush(heap, (-misses[accepted] * RANK_SHARES[rank], accepted, rank + 1))
    return outcomes


@lru_cache(maxsize=8192)
def hit_chance(acceptance: float, num_proposals: int, fan_out: int) -> float:
    """That a verification's outcome is one of the `fan_out` likeliest."""
    return sum(each.chance for each in likeliest([acceptance] * (num_proposals + 1), fan_out))
