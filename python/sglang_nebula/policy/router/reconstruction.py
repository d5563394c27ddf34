"""The requests that one worker takes from its stage's pool: NebulaSD's rule, with residency added to the ranking.

Predictions choose what to prepare, and facts later decide when it runs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from sglang_nebula.policy.router.records import Lane, Member, Request
from sglang_nebula.policy.settings import Policy

Candidate = tuple[Request, tuple[Lane, float]]  # with when its input is ready, or is predicted to be
Peers = Mapping[str, float]  # the workers that have yet to choose, with when each is free


@dataclass(slots=True)
class Group:
    """What is predicted of the requests that a worker will run next. More may join until they start."""

    prefill_budget: int
    inputs_at: float = 0.0  # when the last of their inputs is ready
    restored_at: float = 0.0  # Restores share one link, so the last of them ends after their sum.
    restore_s: float = 0.0
    deadline: float = math.inf  # the earliest of its members', if it has any


def select(
    member: Member,
    group: Group,
    candidates: Iterable[Candidate],
    limit: int,
    peers: Peers,
    policy: Policy,
    now: float,
) -> list[Candidate]:
    """Add at most `limit` of the candidates, which come by urgency, to the group. Returns those."""
    profile, latest_start = member.spec.profile, member.bound.latest_start
    token_s = profile.token_bytes / profile.restore_bytes_per_s
    free_at, link_at = max(member.free_at, now), now + profile.round_trip_s
    inputs_at, restored_at, deadline = max(group.inputs_at, free_at), max(group.restored_at, link_at), group.deadline
    chosen: list[Candidate] = []
    for candidate in islice(_ranked(member, candidates, peers, now), limit):
        if group.prefill_budget <= 0:
            break
        request, (lane, ready_at) = candidate
        num_uncached_tokens, copy_s = request.num_uncached_tokens, 0.0
        if lane.home != member.name:
            copy_s = max(len(lane.tokens) - num_uncached_tokens, 0) * token_s
        if copy_s and num_uncached_tokens and lane is request.lane:
            # A group is not worth splitting over a restore that is small beside the prefill that follows it.
            copy_s = max(copy_s - policy.slack * profile.prefill(num_uncached_tokens), 0.0)
        bound = min(latest_start(ready_at, max(free_at, link_at + copy_s)), deadline)
        # It joins if that delays no member past its deadline.
        if deadline < math.inf and max(inputs_at, ready_at, restored_at + copy_s) > bound:
            continue
        chosen.append(candidate)
        inputs_at, restored_at, deadline = max(inputs_at, ready_at), restored_at + copy_s, bound
        group.restore_s += copy_s
        group.prefill_budget -= num_uncached_tokens
    if chosen:
        # NebulaSD freezes a batch here. Those who join it later may delay it by no more than the slack.
        deadline = min(deadline, max(inputs_at, restored_at) + member.bound.slack_s)
        group.inputs_at, group.restored_at, group.deadline = inputs_at, restored_at, deadline
    return chosen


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
