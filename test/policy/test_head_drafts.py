"""What a target tells a head's drafter about its hidden states, and a lookup beside a model."""

import pytest

from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.drafter import DrafterPolicy
from sglang_nebula.policy.worker.features import SlotTeller
from sglang_nebula.policy.worker.target import TargetPolicy
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import DraftLease, DraftRoute, Grant, HostKv, Lease, Reroute
from sglang_nebula.protocol.rounds import Chain, Proposals
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.protocol.workers import Configure
from support.specs import ready

HEAD = Policy(depth=2, head="chain", prefill_chunk=8)
PROMPT = list(range(20))


def target_with(policy, tokens):
    target = TargetPolicy(policy, ready(TARGET), Usage("target", TARGET))
    target.receive(Configure({"drafter": ready(DRAFT)}, None, False, None), 0.0)
    lease = Lease(1, 1, pack(tokens), 99, Sampling(prompt_length=len(tokens)), HostKv([], 0), None, b"", "")
    lease.max_draft_length, lease.route = 99, DraftRoute("drafter", 2, len(tokens), 1)
    return target, target.add(lease, 0.0)


class Pair:
    """A target whose request has the slots from `first_slot` on, and its drafter."""

    def __init__(self):
        (self.target, self.request), self.first_slot = target_with(HEAD, PROMPT), 100
        self.target.drafts.slot_teller = SlotTeller("source", self.target.holdings.by_lease, self._slots)
        self.drafter = DrafterPolicy("drafter", HEAD, ready(DRAFT), Usage("drafter", DRAFT))
        self.lease(2)

    def _slots(self, requests):
        return [pack(range(self.first_slot, self.first_slot + 99))]

    def lease(self, number):
        lease = DraftLease(number, 1, pack(PROMPT[1:]), Sampling(prompt_length=20, skipped=1), HostKv([], 0), None)
        self.drafter.receive("router", Grant(draft_leases=[lease]), 0.0)

    def draft(self, is_void=False):
        """Returns the slots that each job reads."""
        for _, asks in self.target.drafts.take():
            self.drafter.receive("target", asks, 0.0)
        self.drafter.plan_restores(0.0)
        read = []
        while batch := self.drafter.next_batch(9.0):
            (job,) = batch.jobs
            job.is_void = is_void
            read.append(list(job.request.feature_slots[job.start : job.start + len(job.tokens)]))
            self.drafter.commit(batch, [([7, 7] if job.ask else [], [])], 0.0, 0.0)
        for _, proposals in self.drafter.take():
            self.target.receive(proposals, 0.0)
        return read

    def prefill(self):
        self.target.commit(self.target.launch_prefill([self.request], None, 20, 0.0), [[5]], (), 0.0, 0.0)

    def verify(self, run):
        self.target.commit(self.target.launch(self.target.next_batch(9.0), 9.0), [run], (), 0.0, 9.0)


@pytest.fixture
def pair():
    return Pair()


def slots(first, end):
    return list(range(first, end))


def test_a_prompts_features_are_read_chunk_by_chunk_and_at_the_slots_that_it_ends_up_with(pair):
    batch = pair.target.launch_prefill([], pair.request, 8, 0.0)
    assert pair.draft() == []
    pair.target.commit(batch, [], (), 0.0, 0.0)
    pair.target.prefilled(pair.request, 8)
    assert pair.draft() == [slots(100, 108)]
    pair.first_slot = 200
    pair.prefill()
    assert pair.draft() == [slots(208, 216), slots(216, 220)]


def test_accepted_proposals_are_computed_again_from_the_targets_features(pair):
    pair.prefill()
    pair.draft()
    pair.verify([7, 7, 9])
    assert pair.draft() == [slots(120, 123)]


def test_a_new_drafter_is_told_all_slots(pair):
    pair.prefill()
    pair.draft()
    pair.lease(3)
    pair.target.receive(Reroute({1: DraftRoute("drafter", 3, 20, 1)}), 0.0)
    pair.verify([9])
    assert sum(pair.draft(), []) == slots(100, 121)  # noqa: RUF017


def test_features_that_cannot_be_read_cost_one_plain_step_and_are_read_for_the_next(pair):
    pair.prefill()
    assert pair.draft(is_void=True) == [slots(100, 108)]
    assert (pair.target.next_batch(0.1), pair.request.proposals) == ([pair.request], [])
    pair.verify([9])
    assert sum(pair.draft(), []) == slots(100, 121)  # noqa: RUF017


@pytest.mark.parametrize(("repeated", "proposals"), [(6, [6, 7]), (5, [])])
def test_only_a_long_match_takes_the_place_of_the_models_draft(repeated, proposals):
    target, request = target_with(Policy(depth=2, looks_up=True), PROMPT + PROMPT[:repeated])
    target.join(request, 0.0)
    assert (request.proposals, bool(target.drafts.take())) == (proposals, not proposals)


@pytest.mark.parametrize(("guess", "proposals"), [(1, [8, 8]), (9, [2, 3])])
def test_a_short_match_fills_in_only_after_a_miss(guess, proposals):
    target, request = target_with(Policy(depth=2, looks_up=True), [*PROMPT, 0])
    target.join(request, 0.0)
    ((_, asks),) = target.drafts.take()
    target.receive(Proposals(asks.leases, asks.numbers, [[5, 5]], [[]]), 0.0)
    batch = target.launch(target.next_batch(9.0), 9.0)
    target.drafts.look_ahead(request, 9.0)
    ((_, asks),) = target.drafts.take()
    target.receive(Proposals(asks.leases, asks.numbers, [[]], [[]], tables={1: [Chain(0, guess, [8, 8], [])]}), 9.0)
    target.commit(batch, [[1]], (), 0.0, 9.0)
    assert request.proposals == proposals
