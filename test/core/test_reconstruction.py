"""Algorithm 1, one rule at a time. A round takes 10 ms, so the service interval is 10 ms and the slack 1 ms."""

import pytest

from sglang_nebula.core.pages import CLAIMED, EMPTY, VALID, WRITING, PageLedger
from sglang_nebula.core.pool import Pool
from sglang_nebula.core.reconstruction import Reconstruction
from sglang_nebula.core.request import Batch, Request
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from support.frontend import ready

NOW = 1.0


class Scene:
    def __init__(self, **spec):
        self.pool, self.pages = Pool(), PageLedger(100_000)
        self.worker = WorkerView("here", ready(Stage.TARGET, **spec))
        self.peer = WorkerView("there", ready(Stage.TARGET))
        self._next_page = 1

    def add(self, name, ready_in_ms, *, length=10, home=None, host=VALID):
        """A request that is due for verification. It is ready already if `ready_in_ms` is not positive."""
        pages = list(range(self._next_page, self._next_page + length))
        self._next_page += length
        self.pages.mark(Stage.TARGET, pages, host)
        request = Request(name, [0] * length, pages, length + 100)
        if home:
            request.lanes[Stage.TARGET].home = home
            home.pin(request, length).valid = length - 1
            home.unpin(request)
        add = self.pool.add_pending if ready_in_ms > 0 else self.pool.add_finished
        add(request, NOW + ready_in_ms / 1000)
        return request

    def select(self, limit=8, peers=()):
        steps = Reconstruction(self.worker, self.pages, Policy(), NOW).select(self.pool, limit, peers)
        return [step.request.epoch for step in steps]

    def keep_busy(self, worker, ms):
        worker.running = Batch(0, worker, ends_at=NOW + ms / 1000)


def test_finished_requests_go_first_by_age_and_then_the_soonest_predicted():
    scene = Scene()
    for name, ms in [("later", 3), ("old", -5), ("sooner", 2), ("young", -1)]:
        scene.add(name, ms)
    assert scene.select() == ["old", "young", "sooner", "later"]
    assert scene.select(limit=2) == ["old", "young"]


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
    scene = Scene()
    scene.keep_busy(scene.worker, 50)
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
        request = scene.add(name, -100, length=551)
        scene.pages.mark(Stage.TARGET, request.pages[451:], EMPTY)
    assert scene.select() == ["a", "b", "c", "d"]


@pytest.mark.parametrize(("written_in_ms", "joins"), [(0.5, True), (5, False)])
def test_a_write_back_in_flight_counts_toward_the_start(written_in_ms, joins):
    scene = Scene()
    scene.add("overdue", -100)
    scene.add("writing", -90, host=WRITING).lanes[Stage.TARGET].written_at = NOW + written_in_ms / 1000
    assert ("writing" in scene.select()) is joins


def test_kv_that_another_batch_is_about_to_compute_is_waited_for():
    scene = Scene()
    scene.add("shares a prefix", -1, host=CLAIMED)
    assert scene.select() == []


@pytest.mark.parametrize(("waited_ms", "first"), [(9, "local"), (11, "foreign")])
def test_a_request_resident_elsewhere_ranks_last_until_its_interval_runs_out(waited_ms, first):
    scene = Scene()
    scene.add("foreign", -waited_ms, home=scene.peer)
    scene.add("local", -1, home=scene.worker)
    assert scene.select(limit=1) == [first]


@pytest.mark.parametrize(("busy_ms", "taken"), [(5, []), (50, ["foreign"])])
def test_a_request_is_left_to_its_home_only_if_that_can_serve_it_in_time(busy_ms, taken):
    scene = Scene()
    scene.keep_busy(scene.peer, busy_ms)
    scene.add("foreign", -1, home=scene.peer)
    assert scene.select(peers={scene.peer}) == taken


def test_a_batch_fits_the_slots_and_rows_that_are_not_pinned():
    scene = Scene(num_slots=100)
    for name, length in [("a", 40), ("too long", 60), ("b", 40)]:
        scene.add(name, -1, length=length)
    assert scene.select() == ["a", "b"]

    scene = Scene(num_rows=2)
    for name in "abc":
        scene.add(name, -1)
    assert scene.select() == ["a", "b"]


def test_small_requests_do_not_pass_a_large_one_that_is_waiting_for_memory():
    scene = Scene(num_slots=100)
    scene.worker.pin(Request("running", [], [], 0), 50)
    scene.add("large", -2, length=60)
    scene.add("small", -1)
    assert scene.select() == []


def test_outdated_copies_are_evicted_first_and_then_the_one_needed_last():
    scene = Scene(num_slots=30)
    moved, _, newest = (scene.add(name, -1, home=scene.worker) for name in ("moved", "next up", "newest"))
    scene.worker.outdate(moved)
    scene.worker.pin(scene.add("incoming", -1), 20)
    assert scene.worker.make_room() == [moved, newest]
