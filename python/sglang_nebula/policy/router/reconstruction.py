"""NebulaSD's Algorithm 1: the requests that one worker takes from its stage's pool, with residency in the ranking.

Nothing here changes state. Predictions choose what to prepare, and facts later decide when it runs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from sglang_nebula.policy.router.records import Lane, Member, Request
from sglang_nebula.policy.settings import Policy

Candidate = tuple[Request, tuple[Lane, float]]  # with when its input is ready, or is predicted to be
Peers = Mapping[str, float]  # the workers that have yet to choose, with when each is free


def select(
    member: Member, candidates: Iterable[Candidate], limit: int, peers: Peers, policy: Policy, now: float
) -> list[Candidate]:
    """At most `limit` of the candidates, which come by urgency."""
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
        copy_s = _num_missing_tokens(member, request, lane, keeps_kv) * token_s
        if copy_s and request.num_uncached_tokens and lane is request.lane:
            # A group is not worth splitting over a restore that is small beside the prefill that follows it.
            copy_s = max(copy_s - policy.slack * profile.prefill(request.num_uncached_tokens), 0.0)
        bound = min(latest_start(ready_at, max(free_at, now + profile.round_trip_s + copy_s)), deadline)
        # It joins if that delays no member past its deadline (Eq. 8).
        if chosen and max(inputs_at, ready_at, restored_at + copy_s) > bound:
            continue
        chosen.append(candidate)
        inputs_at, restored_at, deadline = max(inputs_at, ready_at), restored_at + copy_s, bound
        if (prefill_budget := prefill_budget - request.num_uncached_tokens) <= 0:
            break
    return chosen


def restore_s(member: Member, group: Iterable[Candidate], policy: Policy) -> float:
    """How long the group's KV takes to cross the worker's link (Eq. 9)."""
    profile, keeps_kv = member.spec.profile, not policy.restore_full
    num_tokens = sum(_num_missing_tokens(member, request, lane, keeps_kv) for request, (lane, _) in group)
    return num_tokens * profile.token_bytes / profile.restore_bytes_per_s


def _num_missing_tokens(member: Member, request: Request, lane: Lane, keeps_kv: bool) -> int:
    if keeps_kv and lane.home == member.name:
        return 0
    return max(len(lane.tokens) - request.num_uncached_tokens, 0)


def _ranked(member: Member, candidates: Iterable[Candidate], peers: Peers, now: float) -> Iterator[Candidate]:
    """A request is left to a peer that has its KV and is free in time. Otherwise it comes last, until it is due."""
    foreign = []
    for candidate in candidates:
        lane, ready_at = candidate[1]
        if lane.home is None or lane.home == member.name:
            yield candidate
        elif peers.get(lane.home, math.inf) > max(due_at := ready_at + member.bound.interval_s, now):
            if now < due_at:
                foreign.append(candidate)
            else:
                yield candidate
    yield from foreign
