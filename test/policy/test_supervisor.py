"""When workers are started and killed."""

import math
from itertools import groupby, pairwise

import pytest

from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.supervisor import Kill, Limits, ResizeError, Start, Supervisor, WorkerState
from sglang_nebula.policy.router.throttle import Throttle
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Heartbeat
from support.specs import ready


class Watch:
    """One ready target, reviewed ten times a second."""

    def __init__(self):
        router = Router(Policy(), 0, {Stage.TARGET: QueueLimits()})
        self.supervisor = Supervisor(router, Limits(outage_s=20, start_s=100), [Stage.TARGET])
        self.now, self.batch_began = 0.0, math.inf
        self.supervisor.add(Stage.TARGET)
        assert self.next_order(1) == Start("target-0")
        self.load()

    def load(self, name="target-0"):
        self.supervisor.receive(name, 1, ready(Stage.TARGET))

    def die(self, name="target-0"):
        self.supervisor.exited(name, "died", self.now)

    def next_order(self, seconds, beating=True):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for name in filter(self.supervisor.is_serving, self.supervisor.workers) if beating else ():
                self.supervisor.receive(name, 1, Heartbeat(max(self.now - self.batch_began, 0.0)))
            if orders := self.supervisor.review(self.now):
                (order,) = orders
                return order
        return None


@pytest.fixture
def watch():
    return Watch()


def test_the_wait_before_a_restart_doubles_to_a_limit_and_is_forgiven_in_time(watch):
    def restart():
        watch.die()
        assert watch.next_order(60) == Start("target-0")
        watch.load()
        return watch.now

    times = [watch.now, *(restart() for _ in range(8))]
    assert [b - a for a, b in pairwise(times)] == pytest.approx([0.5, 1, 2, 4, 8, 16, 30, 30], abs=0.11)
    assert watch.next_order(61) is None
    died_at = watch.now
    assert restart() - died_at == pytest.approx(0.5, abs=0.11)


def test_a_silent_worker_is_not_replaced_until_it_is_dead(watch):
    assert watch.next_order(9.8, beating=False) is None
    assert watch.next_order(1, beating=False) == Kill("target-0", "was silent for 10 s")
    assert watch.next_order(100) is None
    watch.die()
    assert watch.next_order(1) == Start("target-0")


def test_a_stall_of_the_router_is_not_held_against_workers(watch):
    assert watch.supervisor.review(watch.now + 3600) == []


def test_a_batch_that_never_ends_gets_its_worker_killed_despite_heartbeats(watch):
    assert watch.next_order(400) is None
    watch.batch_began = watch.now
    assert (watch.next_order(9), watch.supervisor.is_responsive(Stage.TARGET)) == (None, True)
    assert (watch.next_order(290), watch.supervisor.is_responsive(Stage.TARGET)) == (None, False)
    assert watch.next_order(2) == Kill("target-0", "did not finish a batch within 300 s")


def test_a_worker_that_freezes_while_loading_is_tried_again_only_if_it_has_ever_loaded(watch):
    watch.die()
    assert watch.next_order(1) == Start("target-0")
    assert watch.next_order(101) == Kill("target-0", "did not load, and made no progress for 100 s")
    watch.die()
    assert watch.next_order(2) == Start("target-0")
    watch.load()

    name = watch.supervisor.add(Stage.DRAFT)
    assert [watch.next_order(101) for _ in range(2)] == [
        Start(name),
        Kill(name, "did not load, and made no progress for 100 s"),
    ]
    watch.die(name)
    assert (watch.next_order(100), watch.supervisor.workers[name].state) == (None, WorkerState.FAILED)
    watch.supervisor.drain(name, watch.now)
    assert list(watch.supervisor.workers) == ["target-0"]


def test_batches_that_kill_workers_shrink_and_grow_back_ever_more_slowly():
    def limits(batches):
        seen = []
        for _ in range(batches):
            throttle.survived(1, full_limit=8)
            seen.append(throttle.limit)
        return [(limit, len(list(run))) for limit, run in groupby(seen)]

    throttle = Throttle()
    throttle.died_again(8)
    assert limits(40) == [(4, 31), (8, 9)]
    throttle.died_again(5)
    assert limits(400) == [(2, 127), (4, 128), (8, 128), (None, 17)]


def test_an_outage_is_declared_after_its_limit_and_ends_with_the_first_ready_target(watch):
    watch.next_order(1)
    watch.die()
    watch.next_order(1)
    watch.next_order(19)
    assert (watch.supervisor.ready(Stage.TARGET), watch.supervisor.out_of_service) == ([], [])
    watch.next_order(1)
    assert watch.supervisor.out_of_service == [Stage.TARGET]
    watch.load()
    assert (len(watch.supervisor.ready(Stage.TARGET)), watch.supervisor.out_of_service) == (1, [])


def test_the_last_target_is_drained_only_once_another_is_ready(watch):
    assert watch.supervisor.add(Stage.TARGET) == "target-1"
    assert watch.next_order(1) == Start("target-1")
    with pytest.raises(ResizeError, match="no target but target-0"):
        watch.supervisor.drain("target-0", watch.now)
    watch.load("target-1")
    watch.supervisor.drain("target-0", watch.now)
    assert watch.next_order(1) == Kill("target-0", "is drained")
    watch.die()
    assert (watch.next_order(60), list(watch.supervisor.workers)) == (None, ["target-1"])


def test_a_worker_may_load_for_as_long_as_it_makes_progress(watch):
    name = watch.supervisor.add(Stage.DRAFT)
    assert watch.next_order(1) == Start(name)
    for _ in range(5):
        assert watch.next_order(90) is None
        watch.supervisor.progressed(name)
    assert watch.next_order(101) == Kill(name, "did not load, and made no progress for 100 s")
