"""How many workers are set aside to draft: as many as give the most tokens a second, once a change has paid."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

from msgspec.structs import replace

from sglang_nebula.policy.costs import CostModel
from sglang_nebula.policy.router.admission import Admission
from sglang_nebula.policy.router.balance import move_s
from sglang_nebula.policy.router.records import Member
from sglang_nebula.policy.router.roles import Roles
from sglang_nebula.policy.router.traffic import Demand, Traffic
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.plans import Plan, Plans
from sglang_nebula.policy.worker.throughput import Peer, Throughput
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.workers import Ready

# Rates are worked out again after this long, or when the number of requests has grown by this share.
_REVIEW_S, _REVIEW_GROWTH = 0.25, 0.5
_MARGIN = 1.03  # by which other roles must win, unless the present drafters are of no use
_MOST_FED = 7  # targets for one drafter
# A change costs every request about this many rounds, in plain steps and in waiting for its draft KV.
_ROUNDS_LOST = 8


class RoleChoice:
    def __init__(self, policy: Policy, roles: Roles, admission: Admission) -> None:
        self.traffic = Traffic()
        self._policy = policy
        self._roles = roles
        self._admission = admission
        self._reviewed_at, self._reviewed_size = -math.inf, 0
        self._gain = 1.0  # of the best roles over the present ones, at the last review
        self._lost_s = 0.0  # that better roles would have saved, since they have been better

    def review(self, now: float) -> None:
        """Roles change once they have lost as much time as the change costs, so a load that wavers costs little."""
        running, queued = self._admission.running, self._admission.queued
        size, elapsed_s = min(len(running) + len(queued), self._admission.limits.running), now - self._reviewed_at
        if not size or (elapsed_s < _REVIEW_S and size <= (1 + _REVIEW_GROWTH) * self._reviewed_size):
            return
        self._reviewed_at, self._reviewed_size = now, size
        roles, workers = self._roles, self._roles.workers
        devices = [device for each in workers for device in each.spec.devices]
        if len(workers) < 2 or len(set(devices)) < len(devices):  # to set a worker aside would free no device
            roles.wanted = 0
            return
        rates = _Rates(self._policy, workers, self.traffic.demand(size, chain(running, queued)))
        present = len(roles.aside)
        # Among equals the most drafters, so that a device with no request is of some use.
        best = max(_counts(len(workers), size), key=lambda count: (rates.tokens_per_s(count), count))
        before, self._gain = self._gain, rates.tokens_per_s(best) / rates.tokens_per_s(present)
        if not any(each.leases for each in workers):
            self._change(best)
        elif (gain := min(before, self._gain)) <= (1.0 if rates.leaves_idle(present) else _MARGIN):
            self._lost_s = 0.0
        else:
            self._lost_s += (1 - 1 / gain) * min(elapsed_s, _REVIEW_S)
            if self._lost_s >= self._change_s(best, workers[0]):
                self._change(best)

    def _change(self, count: int) -> None:
        self._roles.wanted, self._gain, self._lost_s = count, 1.0, 0.0

    def _change_s(self, count: int, receiver: Member) -> float:
        """For which the mean request stands still. A worker's requests share its link, so they wait for each other."""
        waits_s = sum(
            len(member.leases) / 2 * sum(move_s(lease, receiver) for lease in member.leases.values())
            for member in self._roles.next_aside(count)
        )
        return waits_s / self._reviewed_size + _ROUNDS_LOST * receiver.bound.round_s


def _counts(num_workers: int, num_requests: int) -> set[int]:
    """The numbers of drafters that are worth a look: none, the fewest for each size of team, and all that are idle."""
    counts = {0, max(num_workers - num_requests, 0), *(-(-num_workers // (fed + 1)) for fed in range(1, _MOST_FED + 1))}
    return {min(count, num_workers // 2) for count in counts}


class _Rates:
    """Under one demand. One worker stands for all."""

    def __init__(self, policy: Policy, workers: Sequence[Member], demand: Demand) -> None:
        self._policy, self._demand = policy, demand
        self._spec, self._num_workers = workers[0].spec, len(workers)

    def tokens_per_s(self, num_aside: int) -> float:
        num_targets = self._num_workers - num_aside
        num_teams = num_aside or num_targets
        sizes, loads = Counter[int](), Counter[int]()
        share, rest = divmod(self._demand.requests, num_targets)
        for index in range(min(num_targets, self._demand.requests)):
            sizes[index % num_teams] += 1
            loads[index % num_teams] += share + (index < rest)
        teams = Counter((size, loads[team]) for team, size in sizes.items())
        return math.fsum(count * self._team(*team, is_fed=bool(num_aside)) for team, count in teams.items())

    def leaves_idle(self, num_aside: int) -> bool:
        """Whether there are drafters, and their targets would take plain steps."""
        if not num_aside:
            return False
        num_requests = -(-self._demand.requests // num_aside)
        return not self._plan(min(self._num_workers // num_aside - 1, num_requests), num_requests, is_fed=True).depth

    def _plan(self, num_targets: int, num_requests: int, *, is_fed: bool) -> Plan:
        demand, spec = self._demand, self._spec
        running = min(num_requests, max(int(num_targets * spec.num_slots / demand.context), 1))
        plans = _plans(self._policy, spec, num_targets, is_fed, _about(running), _about(demand.context))
        return plans.best(demand.acceptance)

    def _team(self, num_targets: int, num_requests: int, *, is_fed: bool) -> float:
        demand, spec, plan = self._demand, self._spec, self._plan(num_targets, num_requests, is_fed=is_fed)
        assert spec.drafter
        # A target's rounds stand still for each prefill on its device.
        prefill_s = spec.profile.prefill(demand.prefill_tokens)
        prefill_s += spec.drafter.profile.prefill(demand.prefill_tokens) if plan.depth and not is_fed else 0.0
        return 1 / (1 / plan.tokens_per_s + prefill_s / demand.reply_tokens / num_targets)


def _about(number: float) -> int:
    """To five binary digits, so that a steady load finds its plans in the cache."""
    unit = 1 << max(int(number).bit_length() - 5, 0)
    return round(number / unit) * unit


@lru_cache(maxsize=512)
def _plans(policy: Policy, spec: Ready, num_targets: int, is_fed: bool, requests: int, context: int) -> Plans:
    def peer(of: Ready, device: int) -> Peer:
        return Peer(replace(of, devices=(str(device),)), CostModel(of.profile))

    assert spec.drafter
    drafter, targets = peer(spec.drafter, -1 if is_fed else 0), [peer(spec, each) for each in range(num_targets)]
    return Plans(policy, Throughput({DRAFT: [drafter], TARGET: targets}), requests, context)
