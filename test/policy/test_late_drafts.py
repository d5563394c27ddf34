"""Asks and proposals that come late, early or not at all, and a drafter that is short of room."""

import pytest

from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.drafter import DrafterPolicy
from sglang_nebula.policy.worker.target import TargetPolicy
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import DraftLease, DraftRoute, Grant, HostKv, Lease, Reroute
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.protocol.workers import Configure
from support.specs import ready

SAMPLING = Sampling(prompt_length=2)


class Waiting:
    """A target with one request, which has just asked for proposals."""

    def __init__(self):
        self.usage = Usage("target", TARGET)
        self.policy = TargetPolicy(Policy(), ready(TARGET), self.usage)
        self.policy.receive(Configure({"near": ready(DRAFT), "far": ready(DRAFT)}, None, False, None), 0.0)
        lease = Lease(1, 1, pack([1, 2, 3]), 99, SAMPLING, HostKv([], 0), None, b"", "")
        lease.max_draft_length, lease.route = 99, DraftRoute("near", 2, 3, 3)
        self.request = self.policy.add(lease, 0.0)
        self.policy.join(self.request, 0.0)
        [(_, self.asks)] = self.policy.drafts.take()

    def reply(self, asks, now):
        self.policy.receive(Proposals(asks.leases, asks.numbers, [[5, 6]], [[]]), now)

    def step(self, now):
        """Returns the asks that follow."""
        batch = self.policy.launch(self.policy.next_batch(now), now)
        self.policy.commit(batch, [[4]], (), 0.01, now)
        return [asks for _, asks in self.policy.drafts.take()]


@pytest.fixture
def waiting():
    return Waiting()


def test_a_late_draft_costs_a_plain_step_and_is_ignored_when_it_comes(waiting):
    late_at = waiting.policy.drafts.late_at
    assert waiting.policy.next_batch(late_at - 0.01) == []
    [asks] = waiting.step(late_at)
    assert (waiting.usage.counters.late_drafts, waiting.usage.counters.plain_steps) == (1, 1)
    waiting.reply(waiting.asks, late_at)
    assert waiting.policy.next_batch(late_at) == []
    waiting.reply(asks, late_at)
    assert (waiting.policy.next_batch(late_at), waiting.request.proposals) == ([waiting.request], [5, 6])


def test_a_drafter_that_is_late_three_times_is_not_asked_for_a_while(waiting):
    assert [len(waiting.step(now)) for now in (1.0, 2.0, 3.0)] == [1, 1, 0]
    assert not any(waiting.step(3.0) for _ in range(20))
    assert any(waiting.step(60.0) for _ in range(20))
    assert waiting.usage.counters.breaker_trips == 1


def test_a_request_whose_drafter_is_lost_waits_for_no_deadline(waiting):
    waiting.policy.receive(Reroute({1: DraftRoute("far", 3, 2, 0)}), 0.0)
    [(drafter, asks)] = waiting.policy.drafts.take()
    assert (drafter, asks.draft_leases, list(asks.tokens)) == ("far", [3], [3])
    waiting.policy.receive(Reroute({1: None}), 0.0)
    assert waiting.policy.next_batch(0.0) == [waiting.request]


def test_a_drafter_keeps_an_ask_that_overtakes_its_lease_and_drops_that_of_an_earlier_target():
    drafter = DrafterPolicy("drafter", Policy(), ready(DRAFT), Usage("drafter", DRAFT))
    drafter.receive("new", Asks([2], [7], [1], [2], [1], [0], [4], pack([3])), 0.0)
    drafter.receive("router", Grant([], [DraftLease(2, 1, pack([1, 2]), SAMPLING, HostKv([], 0), None)]), 0.0)
    drafter.receive("fenced", Asks([2], [6], [9], [2], [2], [0], [4], pack([8, 8])), 0.0)
    assert drafter.plan_restores(0.0) == []
    [job] = drafter.next_batch(0.0).jobs
    assert (list(job.tokens), job.ask.sender) == ([1, 2, 3], "new")


def test_two_prompts_that_do_not_fit_together_are_both_drafted():
    spec, drafted = ready(DRAFT, num_slots=100), []
    drafter = DrafterPolicy("drafter", Policy(prefill_chunk=16), spec, Usage("drafter", DRAFT))
    leases = [
        DraftLease(lease, lease, pack(range(length)), SAMPLING, HostKv([], 0), None)
        for lease, length in ((1, 70), (2, 26))
    ]
    drafter.receive("router", Grant([], leases), 0.0)
    drafter.receive("target", Asks([1, 2], [3, 4], [1, 2], [70, 26], [0, 0], [0, 0], [4, 4]), 0.0)
    for _ in range(20):
        drafter.plan_restores(0.0)
        if batch := drafter.next_batch(0.0):
            drafter.plan_restores(0.0)
            drafter.commit(batch, [([5] if job.ask else [], []) for job in batch.jobs], 0.01, 0.0)
            drafted += [lease for _, proposals in drafter.take() for lease in proposals.leases]
    assert drafted == [3, 4]
