"""Targets that hold drafters: who drafts for whom, and how that follows the load."""

import pytest

from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.records import Request
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.traffic import Traffic
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.plans import tokens_per_round
from sglang_nebula.policy.worker.speculation import Speculation
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.leases import End, Grant, Progress, Resume, Revoke, Update
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.streams import Fenced, Sent
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.protocol.workers import Configure
from support.specs import ready


def holder(device):
    return ready(TARGET, devices=(device,), drafter=ready(DRAFT, devices=(device,)))


def request(number):
    return Request(number, pack([number]), 500, Sampling(prompt_length=1))


class Workers:
    """They return what is revoked at once. The placement is `target`, so the roles are the test's to choose."""

    def __init__(self, names, num_requests):
        self.router = Router(Policy(draft_placement="target"), 1 << 14, {TARGET: QueueLimits()})
        self.requests = [request(number) for number in range(num_requests)]
        self.teams, self._leases = {}, {}
        for name in names:
            self.router.add_worker(name, 1, holder(name))
        for each in self.requests:
            self.router.submit(each, 0.0)

    def settle(self):
        """Returns each request's target and drafter."""
        while messages := self.router.plan(0.0):
            for name, message in messages:
                if isinstance(message, Configure):
                    self.teams[name] = message.workers
                elif isinstance(message, Grant):
                    self._leases |= {each.id: each for each in (*message.leases, *message.draft_leases)}
                elif isinstance(message, Revoke):
                    updates = [Update(each, 1, pack(), 0, End.REVOKED, Resume()) for each in message.leases]
                    self.router.receive(Progress([], updates), 0.0)
        lanes = [(each.lane.lease, each.draft_lane and each.draft_lane.lease) for each in self.requests]
        return [tuple(lease and lease.member.name for lease in pair) for pair in lanes]

    def set_aside(self, count):
        self.router.roles.wanted = count
        return self.settle()

    def kill(self, name):
        held = [each.lane.lease.id for each in self.requests if each.lane.lease.member.name == name]
        self.router.fence(name, 0.0)
        self.router.receive(Fenced(dict.fromkeys(held, Sent(pack(), None))), 0.0)
        self.router.exited(name)

    def rates_of(self, name):
        speculation = Speculation(Policy(), holder(name), Counters())
        speculation.set_workers(self.teams[name])
        return speculation.throughput


def test_a_request_is_drafted_on_its_own_target_and_its_draft_follows_it():
    workers = Workers("ab", 4)
    assert sorted(workers.settle()) == [("a", "a")] * 2 + [("b", "b")] * 2
    workers.router.retire("a", 0.0)
    assert (workers.settle(), workers.router.has_work("a")) == ([("b", "b")] * 4, False)


def test_workers_that_are_set_aside_share_the_others_out_and_come_back():
    workers = Workers("abcdef", 12)
    workers.settle()
    pairs = set(workers.set_aside(2))
    targets, drafters = ({pair[side] for pair in pairs} for side in (0, 1))
    assert (len(pairs), len(targets), len(drafters), targets & drafters) == (4, 4, 2, set())
    assert all(sum(drafter == each for _, drafter in pairs) == 2 for each in drafters)
    assert set(workers.set_aside(0)) == {(name, name) for name in targets}
    assert len(workers.router.models[TARGET].pool.members) == 6


def test_a_target_sees_its_stages_share_a_device_only_while_it_drafts_for_itself():
    workers = Workers("abcdef", 6)
    workers.settle()
    alone = workers.rates_of("a")
    fed = workers.rates_of(workers.set_aside(2)[0][0])
    assert [(each.stages_share, len(each.pools[DRAFT]), len(each.pools[TARGET])) for each in (alone, fed)] == [
        (True, 1, 1),
        (False, 1, 2),
    ]


@pytest.mark.parametrize("side", [0, 1], ids=["the last target", "its drafter"])
def test_the_survivor_of_a_pair_does_both_jobs(side):
    workers = Workers("ab", 2)
    pair = workers.set_aside(1)[0]
    workers.kill(pair[side])
    assert workers.settle() == [(pair[1 - side],) * 2] * 2


def test_a_suspect_is_tried_without_a_drafter_so_that_no_draft_fails_it():
    workers = Workers("a", 1)
    for generation in (2, 3):
        assert workers.settle() == [("a", "a")]
        workers.kill("a")
        workers.router.add_worker("a", generation, holder("a"))
    assert workers.settle() == [("a", None)]


@pytest.mark.parametrize(("acceptance", "depth"), [(0.1, 1), (0.6, 3), (0.9, 8)])
def test_the_counters_give_the_chance_of_one_proposal_at_any_depth(acceptance, depth):
    traffic, accepted = Traffic(), round(1000 * (tokens_per_round(acceptance, depth) - 1))
    traffic.joined("a")
    traffic.observe("a", Counters(rounds=1500, plain_steps=500, proposed=1000 * depth, accepted=accepted))
    assert traffic.demand(1, [request(1)]).acceptance == pytest.approx(acceptance, abs=0.01)
