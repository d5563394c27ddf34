"""How a target speculates under a load: the mode, the depth and the fan-out with the most tokens a second.

Let a verification take T, a draft of k proposals D, and the host's work on both H, all at the present batch sizes. At
acceptance a, a round commits L = 1 + a + ... + a^k tokens. It takes T + D + H if the target waits, T + D if it is
queued, and T in turns.

A lookahead has k + 1 passes. If it takes A with its messages, a step takes C = max(T, A). A drafter that feeds several
targets runs two batches in each step, so A is then the time of both. Let h be the chance that it has drafted for the
outcome of k proposals, and g for that of a plain step. The tokens a second depend on what follows a miss:

- A plain step. A share p = g / (g + 1 - h) of all steps then has proposals, which gives (1 + p (L - 1)) / C.
- A wait W, which is D for a request alone and C among batch-mates. That gives L / (C + (1 - h) W).

To queue a draft, the host lays it out as if no proposal had passed, and the device moves its positions on by the
verdict. The drafter promises its proposals: the target knows how many there will be, and the next verification takes
them from the device. So selection can cut nothing, and a batch with a grammar waits for its draft.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.outcomes import hit_chance
from sglang_nebula.policy.worker.throughput import Throughput

LEVELS = 32  # of acceptance, for each of which a plan is worked out once
_FAN_OUTS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
# What a mode must gain over the simpler ones, since the rates leave out its messages.
_SPECULATION_MARGIN, _MODE_MARGIN = 1.05, 1.02


class Mode(StrEnum):
    PLAIN = "plain"
    WAIT = "wait"  # for each draft
    QUEUED = "queued"  # on one device, each draft and each verification is launched while the one before it runs
    TURNS = "turns"  # half of the requests are verified while the others are drafted
    AHEAD = "ahead"  # drafts are made during the verification before them


class Plan(NamedTuple):
    mode: Mode
    depth: int
    tokens_per_s: float
    fan_out: int = 0  # the outcomes of each verification that are drafted for
    steps_plainly: bool = False  # after a miss, in place of waiting for a fresh draft


class _Ahead(NamedTuple):
    depth: int
    fan_out: int
    steps_per_s: float
    missed_steps: float  # if a request waits after a miss


def tokens_per_round(acceptance: float, depth: int) -> float:
    return depth + 1.0 if acceptance >= 1 else (1 - acceptance ** (depth + 1)) / (1 - acceptance)


def tokens_per_step(acceptance: float, depth: int, fan_out: int, hit_scale: float = 1.0) -> float:
    """With drafts made ahead, and a plain step after each miss."""
    hits, plain_hits = (min(hit_chance(acceptance, each, fan_out) * hit_scale, 1) for each in (depth, 0))
    return 1 + (tokens_per_round(acceptance, depth) - 1) * plain_hits / (plain_hits + 1 - hits or 1)


class Plans:
    """For one load.

    `hit_scale` is the hits that have been counted, over those that were predicted. `kept` is the share of its
    acceptance that a draft keeps when it is made ahead.
    """

    def __init__(
        self,
        policy: Policy,
        throughput: Throughput,
        requests: int,
        context: float,
        hit_scale: float = 1.0,
        kept: float = 1.0,
    ) -> None:
        self.plain_per_s = throughput.rounds_per_s(requests, context, 0, 0)
        self._policy, self._hit_scale, self._stages_share = policy, hit_scale, throughput.stages_share
        self._kept = kept
        self._best: dict[tuple[int, Mode | None, int], Plan] = {}
        depths = range(1, policy.depth + 1) if policy.adaptive else [policy.depth] * bool(policy.depth)
        self._rates = {Mode.WAIT: {each: throughput.waiting_per_s(requests, context, each) for each in depths}}
        self._aheads: list[_Ahead] = []
        if policy.may_queue and throughput.can_queue:
            self._rates[Mode.QUEUED] = {each: throughput.queued_per_s(requests, context, each) for each in depths}
        if throughput.stages_share or policy.regroups_every_round:
            return
        self._rates[Mode.TURNS] = {each: throughput.turns_per_s(requests, context, each) for each in depths}
        for depth in depths if policy.overlap != "off" else ():
            if policy.overlap == "auto" or throughput.drafters_keep_up(requests, context, depth):
                self._aheads += _fan_outs(throughput, requests, context, depth, depth + 1 + depth * bool(policy.head))

    def best(self, acceptance: float, within: Plan | None = None) -> Plan:
        """For requests like this one. `within` is their batch-mates' plan, whose mode they must share."""
        if within and self._stages_share and within.mode in (Mode.PLAIN, Mode.QUEUED):
            # The device runs a whole draft however few requests are in it, and a queued one is verified whole too.
            return within if self.best(acceptance).depth or not within.depth else self.best(acceptance)
        level, mode, most = round(acceptance * LEVELS), None, self._policy.depth
        if within:
            mode = Mode.WAIT if within.mode is Mode.PLAIN else within.mode
            most = within.depth or most  # a deeper draft would hold up all of them
        if (plan := self._best.get((level, mode, most))) is None:
            plan = self._best[level, mode, most] = self._search(level / LEVELS, mode, most)
        return plan

    def _search(self, acceptance: float, only: Mode | None, most: int) -> Plan:
        plain = best = Plan(Mode.PLAIN, 0, self.plain_per_s)
        for mode in [only] if only else (Mode.WAIT, Mode.QUEUED, Mode.TURNS, Mode.AHEAD):
            plans = [each for each in self._plans(mode, acceptance) if each.depth <= most]
            plan = max(plans, key=lambda each: each.tokens_per_s, default=plain)
            is_forced = best is plain or (plan.mode is Mode.AHEAD and self._policy.overlap == "on")
            if plans and (is_forced or plan.tokens_per_s > _MODE_MARGIN * best.tokens_per_s):
                best = plan
        pays = best.tokens_per_s > _SPECULATION_MARGIN * plain.tokens_per_s
        return best if pays or not self._policy.adaptive else plain

    def _plans(self, mode: Mode, acceptance: float) -> Iterator[Plan]:
        for depth, rate in self._rates.get(mode, {}).items():
            yield Plan(mode, depth, rate * tokens_per_round(acceptance, depth))
        acceptance *= self._kept
        for depth, fan_out, steps_per_s, missed_steps in self._aheads if mode is Mode.AHEAD else ():
            misses = max(1 - hit_chance(acceptance, depth, fan_out) * self._hit_scale, 0)
            if_plain = tokens_per_step(acceptance, depth, fan_out, self._hit_scale)
            if_waiting = tokens_per_round(acceptance, depth) / (1 + misses * missed_steps)
            yield Plan(mode, depth, steps_per_s * max(if_plain, if_waiting), fan_out, if_plain > if_waiting)


def _fan_outs(throughput: Throughput, requests: int, context: float, depth: int, steps: int) -> list[_Ahead]:
    """The widest that costs no time, and the next wider, for a lookahead of so many passes."""
    # Among batch-mates, a request that waits misses a whole step. One that is alone waits only for its draft.
    is_alone = requests <= min(map(len, throughput.pools.values()))
    draft_s = throughput.round_s(context, depth)
    found: list[_Ahead] = []
    for fan_out in _FAN_OUTS:
        if not (rate := throughput.ahead_per_s(requests, context, depth, fan_out, steps)):
            break
        option = _Ahead(depth, fan_out, rate, draft_s * rate / requests if is_alone else 1.0)
        if found and rate < found[0].steps_per_s:
            found.append(option)
            if rate * _SPECULATION_MARGIN < found[0].steps_per_s:
                break
        else:
            found = [option]
    return found


def best_plan(policy: Policy, throughput: Throughput, requests: int, context: float, acceptance: float) -> Plan:
    return Plans(policy, throughput, requests, context).best(acceptance)
