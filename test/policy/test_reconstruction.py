"""Forming a batch, one rule at a time. A round takes 10 ms, so the service interval is 10 ms and the slack 1 ms."""

import pytest

from sglang_nebula.policy.delay_bound import DelayBound
from sglang_nebula.policy.router.host_cache import HostCache
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import Request
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.ready import ReadyQueue
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.tokens import pack
from support.modelled import ready

NOW = 1.0


class Scene:
    def __init__(self, limit=8, lease_rounds=1, **policy):
        self.pool = Pool(TARGET, HostCache(0), Policy(lease_rounds=lease_rounds, **policy), lease_rounds)
        self.worker = self.pool.join("here", 1, ready(TARGET, batch_limit=limit))

    def add(self, name, ready_in_ms, *, length=10, home=None, uncached=0):
        """A request that is due for verification. It is ready already if `ready_in_ms` is not positive."""
        request = Request(name, pack([0] * length), length + 100, Sampling(), num_uncached_tokens=uncached)
        request.lane.home = home
        self.pool.add(request, request.lane, NOW + ready_in_ms / 1000, NOW)

    def plan(self, now=NOW):
        groups = {}
        for member, group in self.pool.plan(now, 100):
            member.has_next_group, member.num_unstarted = True, member.num_unstarted + len(group)
            groups[member.name] = [request.id for request, _ in group]
        return groups

    def select(self):
        return self.plan().get("here", [])


def test_ready_requests_go_first_by_age_and_then_the_soonest_predicted():
    for limit, expected in [(8, ["old", "young", "sooner", "later"]), (2, ["old", "young"])]:
        scene = Scene(limit)
        for name, ms in [("later", 3), ("old", -5), ("sooner", 2), ("young", -1)]:
            scene.add(name, ms)
        assert scene.select() == expected


def test_the_first_candidate_stays_however_late_it_is():
    scene = Scene()
    scene.add("late", 500)
    assert scene.select() == ["late"]


@pytest.mark.parametrize(("ready_in_ms", "joins"), [(6.9, True), (7.1, False)])
def test_a_request_waits_for_batch_mates_for_its_interval_and_slack(ready_in_ms, joins):
    scene = Scene()
    scene.add("waiting", -4)
    scene.add("mate", ready_in_ms)
    assert ("mate" in scene.select()) is joins


@pytest.mark.parametrize(("ready_in_ms", "joins"), [(50.9, True), (51.1, False)])
def test_waiting_for_a_busy_worker_does_not_count_as_delay_from_batching(ready_in_ms, joins):
    scene = Scene(limit=2)
    scene.worker.free_at = NOW + 0.05
    scene.add("overdue", -100)
    scene.add("mate", ready_in_ms)
    assert ("mate" in scene.select()) is joins


def test_a_long_restore_is_left_out_but_later_candidates_still_join():
    scene = Scene()
    scene.add("overdue", -100)
    scene.add("long", -90, length=3000)  # 3 ms on the link
    scene.add("short", -80)
    assert scene.select() == ["overdue", "short"]


def test_restores_share_the_link():
    scene = Scene()
    for name in "abcd":
        scene.add(name, -100, length=451)
    assert scene.select() == ["a", "b", "c"]


def test_prefills_stay_together_when_their_cached_prefixes_are_cheap_beside_them():
    scene = Scene()
    for name in "abcd":
        scene.add(name, -100, length=551, uncached=100)
    assert scene.select() == ["a", "b", "c", "d"]


def test_a_group_holds_one_chunk_of_prompts():
    scene = Scene(prefill_chunk=200)
    for name in "abc":
        scene.add(name, -1, length=100, uncached=100)
    assert scene.select() == ["a", "b"]


@pytest.mark.parametrize(("waited_ms", "first"), [(9, "local"), (11, "foreign")])
def test_a_request_resident_elsewhere_ranks_last_until_its_interval_runs_out(waited_ms, first):
    scene = Scene(limit=1)
    scene.add("foreign", -waited_ms, home="there")
    scene.add("local", -1, home="here")
    assert scene.select() == [first]


@pytest.mark.parametrize(("busy_ms", "taker"), [(5, "there"), (50, "here")])
def test_a_request_is_left_to_its_home_only_if_that_can_serve_it_in_time(busy_ms, taker):
    scene = Scene(limit=1)
    scene.pool.join("there", 1, ready(TARGET, batch_limit=1)).free_at = NOW + busy_ms / 1000
    scene.add("request", -1, home="there")
    assert scene.plan() == {taker: ["request"]}


def test_a_long_lease_goes_to_the_worker_that_has_its_prefix_however_long_its_batch():
    scene = Scene(lease_rounds=None)
    scene.pool.join("there", 1, ready(TARGET)).free_at = NOW + 1
    scene.add("request", -1, home="there")
    assert scene.plan() == {"there": ["request"]}


def test_a_group_that_cannot_be_filled_is_formed_as_late_as_its_restore_allows():
    scene = Scene()
    scene.add("first", -1, length=20_000)  # 20 ms on the link
    assert scene.select() == ["first"]
    scene.worker.has_next_group, scene.worker.free_at = False, NOW + 0.1
    scene.add("second", -1)
    assert scene.select() == []
    assert scene.pool.wake_at == pytest.approx(NOW + 0.1 - 0.02 - 0.0025)
    assert scene.plan(scene.pool.wake_at) == {"here": ["second"]}


@pytest.mark.parametrize(("ready_in_ms", "joins"), [(0.9, True), (1.1, False)])
def test_a_request_joins_a_group_that_has_been_formed_if_it_delays_it_by_no_more_than_the_slack(ready_in_ms, joins):
    scene = Scene()
    scene.add("first", -1)
    assert scene.select() == ["first"]
    scene.add("second", ready_in_ms)
    assert scene.select() == (["second"] if joins else [])


@pytest.mark.parametrize(
    ("num_expected", "expected_in_ms", "waits"),
    [(4, 6.9, True), (4, 7.1, False), (4, -1.1, False), (1, 4.9, True), (1, 5.1, False)],
    ids=["within the bound", "past it", "overdue", "it would lose more", "it would lose less"],
)
def test_within_its_leases_a_worker_keeps_the_same_bound_and_waits_only_if_that_pays(
    num_expected, expected_in_ms, waits
):
    queue = ReadyQueue(DelayBound(Policy(), TARGET, ready(TARGET).profile))
    queue.add("waiting", NOW - 0.004)
    queue.expected.update(dict.fromkeys(range(num_expected), NOW + expected_in_ms / 1000))
    assert (queue.wait_until(NOW, free_at=0.0) is not None) is waits
