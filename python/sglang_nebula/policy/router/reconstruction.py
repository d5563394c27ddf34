"""NebulaSD's Algorithm 1: the requests that one worker takes from its stage's pool, with residency in the ranking.

Nothing here changes state. Predictions choose what to prepare, and facts later decide when it runs.
"""

import math
from collections.abc import Container, Iterable, Iterator
from itertools import islice

from sglang_nebula.policy.router.records import Lane, Member, Request
from sglang_nebula.policy.settings import Policy

Candidate = tuple[Request, tuple[Lane, float]]  # with when its input is ready, or is predicted to be


def select(
    member: Member, candidates: Iterable[Candidate], limit: int, peers: Container[str], policy: Policy, now: float
) -> list[Candidate]:
    """At most `limit` of the candidates, which come by urgency. `peers` are workers that have yet to choose."""
    profile, latest_start = member.spec.profile, member.bound.latest_start
    token_s = profile.token_bytes / profile.restore_bytes_per_s
    free_at = max(member.free_at, now)
    chosen: list[Candidate] = []
    # Eq. 5 and 6, for those chosen so far. Restores share one link, so the last of them ends after their sum.
    inputs_at, restored_at, deadline = free_at, now + profile.round_trip_s, math.inf
    prefill_budget = policy.prefill_chunk
    keeps_kv = not policy.restore_full
    for candidate in islice(_ranked(member, candidates, peers, now) if keeps_kv else candidates, limit):
        request, (lane, ready_at) = candidate
        is_resident = keeps_kv and lane.home == member.name
        restore_s = 0.0 if is_resident else max(len(lane.tokens) - request.num_uncached_tokens, 0) * token_s
        bound = min(latest_start(ready_at, max(free_at, now + profile.round_trip_s + restore_s)), deadline)
        # It joins if that delays no member past its deadline (Eq. 8).
        if chosen and max(inputs_at, ready_at, restored_at + restore_s) > bound:
            continue
        chosen.append(candidate)
        inputs_at, restored_at, deadline = max(inputs_at, ready_at), restored_at + restore_s, bound
        if (prefill_budget := prefill_budget - request.num_uncached_tokens) <= 0:
            break
    return chosen


def _ranked(member: Member, candidates: Iterable[Candidate], peers: Container[str], now: float) -> Iterator[Candidate]:
    """A request whose KV is on a peer is left to it. One from a busy worker comes last, until its interval is up."""
    foreign = []
    for candidate in candidates:
        lane, ready_at = candidate[1]
        if lane.home is None or lane.home == member.name:
            yield candidate
        elif lane.home not in peers:
            if now < ready_at + member.bound.interval_s:
                foreign.append(candidate)
            else:
                yield candidate
    yield from foreign
