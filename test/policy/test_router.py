"""Admission, followers and failover, as the router's messages show them."""

from http import HTTPStatus
from itertools import count

import pytest

from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.answering import CALL_SHARE_S
from sglang_nebula.policy.router.records import Request, State
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.leases import Abort, End, Grant, Progress, Resume, Revoke, Started, Update
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.streams import Fenced, Finished, Sent
from sglang_nebula.protocol.tokens import pack
from support.specs import ready

PROMPT = list(range(100))


class Driver:
    def __init__(self, **limits):
        self.router = Router(Policy(adapter_slots=2), 1 << 14, {TARGET: QueueLimits(**limits)})
        self.router.add_worker("first", 1, ready(TARGET))
        self.leases, self.revoked = {}, {}  # by request, and by lease
        self._ids = count(1)

    def submit(self, prompt=(7,), **options):
        request = Request(next(self._ids), pack(prompt), 500, Sampling(prompt_length=len(prompt)), **options)
        self.router.submit(request, 0.0)
        return request

    def granted(self):
        """The requests that have got a lease since the last call."""
        leases = []
        for _, message in self.router.plan(0.0):
            leases += message.leases if isinstance(message, Grant) else []
            self.revoked |= message.leases if isinstance(message, Revoke) else {}
        self.leases |= {lease.request: lease for lease in leases}
        return [lease.request for lease in leases]

    def report(self, request, tokens=(), num_host_tokens=0, end=None):
        lease = self.leases[request.id]
        update = Update(lease.id, len(lease.tokens), pack(tokens), num_host_tokens, end, end and Resume())
        self.router.receive(Progress([Started([lease.id], [0], 0.0)], [update]), 0.0)

    def finish(self, request):
        self.router.receive(Finished([request.id]), 0.0)
        self.report(request, end=End.FINISHED)

    def lose(self, request, sent):
        """Its worker dies, and comes back."""
        self.router.fence("first", 0.0)
        self.router.receive(Fenced({self.leases[request.id].id: Sent(pack(sent), None)}), 0.0)
        self.router.exited("first")
        self.router.add_worker("first", 2, ready(TARGET))


def test_requests_are_admitted_by_rank_then_order_then_arrival():
    driver = Driver(running=1)
    last, third, first, second = driver.submit(rank=1), driver.submit(order=1), driver.submit(), driver.submit()
    for request in (first, second, third, last):
        assert driver.granted() == [request.id]
        driver.finish(request)


def test_a_full_queue_refuses_the_newcomer_or_one_that_it_outranks():
    driver = Driver(running=1, queued=1)
    _, waiting, refused, urgent = (driver.submit(rank=rank) for rank in (2, 2, 2, 1))
    assert (list(driver.router.take_aborted()), urgent.state) == ([refused, waiting], State.QUEUED)
    assert {refused.abort.status, waiting.abort.status} == {HTTPStatus.SERVICE_UNAVAILABLE}


def test_beside_a_stream_one_call_runs_only_its_share_and_others_go_past_it():
    driver = Driver(running=1000, queued=2)
    share = driver.router.models[TARGET].pool.served_in(CALL_SHARE_S)
    stream, choices = driver.submit(is_streamed=True), [driver.submit(call="n") for _ in range(share + 5)]
    later = driver.submit(call="another")
    assert sorted(driver.granted()) == [each.id for each in (stream, *choices[:share], later)]
    assert not list(driver.router.take_aborted()), "those that wait for their call take no place in the queue"
    driver.finish(choices[0])
    driver.router.abort(choices[share], Abort(), 0.0)
    assert driver.granted() == [choices[share + 1].id]
    driver.finish(stream)
    assert driver.granted() == []
    driver.router.plan(61.0)
    assert {each.state for each in choices[share + 1 :]} == {State.LEASED}


def test_with_no_stream_all_of_a_call_runs_at_once():
    driver = Driver()
    choices = [driver.submit(call="n") for _ in range(driver.router.models[TARGET].pool.served_in(CALL_SHARE_S) + 5)]
    assert len(driver.granted()) == len(choices)


def test_a_request_is_preempted_only_past_the_threshold_and_goes_on_later():
    driver = Driver(running=1, preemption_threshold=1)
    low = driver.submit(rank=2)
    assert driver.granted() == [low.id]
    middle = driver.submit(rank=1)
    assert (driver.granted(), driver.revoked) == ([], {})
    high = driver.submit(rank=0)
    assert (driver.granted(), driver.revoked) == ([high.id], {driver.leases[low.id].id: None})
    driver.report(low, [8], end=End.REVOKED)
    for request, successor in ((high, middle), (middle, low)):
        driver.finish(request)
        assert driver.granted() == [successor.id]
    assert (list(driver.leases[low.id].tokens), driver.leases[low.id].resume.retractions) == ([7, 8], 1)


def test_an_aborted_request_is_ended_by_its_worker_and_keeps_its_blocks_until_its_lease_is_back():
    driver = Driver()
    request = driver.submit()
    driver.granted()
    driver.router.abort(request, Abort("gone"), 0.0)
    driver.granted()
    assert (list(driver.revoked.values()), list(driver.router.take_aborted())) == ([Abort("gone")], [])
    driver.router.receive(Finished([request.id]), 0.0)
    assert driver.router.caches[TARGET].num_used_tokens > 0
    driver.report(request, end=End.FINISHED)
    assert driver.router.caches[TARGET].num_used_tokens == 0


def test_a_follower_waits_until_the_shared_prompt_is_on_the_host():
    driver = Driver()
    leader, follower = driver.submit([*PROMPT, 1]), driver.submit([*PROMPT, 2])
    assert driver.granted() == [leader.id]
    driver.report(leader, [5], num_host_tokens=101)
    assert driver.granted() == [follower.id]
    kv = driver.leases[follower.id].kv
    assert kv.num_host_tokens + kv.num_borrowed_tokens == 100


@pytest.mark.parametrize(
    "other", [{"prompt": PROMPT[:10] * 10}, {"namespace": "salt"}, {"reuses_prompt": False}, {"rank": -1}]
)
def test_a_request_that_would_gain_little_or_is_more_urgent_does_not_follow(other):
    driver = Driver()
    driver.submit(PROMPT)
    driver.submit(**{"prompt": PROMPT} | other)
    assert len(driver.granted()) == 2


def test_followers_go_on_when_their_leaders_worker_dies():
    driver = Driver()
    leader, follower = driver.submit(PROMPT), driver.submit(PROMPT)
    driver.granted()
    driver.lose(leader, [])
    assert sorted(driver.granted()) == [leader.id, follower.id]


def test_after_a_failover_a_request_has_what_its_client_has_and_its_old_lease_is_not_heard():
    driver = Driver()
    request = driver.submit()
    driver.granted()
    driver.report(request, [1, 2, 3])
    driver.lose(request, [1])
    driver.report(request, [1, 2, 3, 4], end=End.EXPIRED)
    assert (driver.granted(), list(driver.leases[request.id].tokens)) == ([request.id], [7, 1])


def test_leaving_a_worker_counts_as_a_migration_only_once_it_has_run_there():
    driver = Driver()
    ran, _ = driver.submit(), driver.submit()
    driver.granted()
    driver.report(ran)
    driver.router.add_worker("heir", 1, ready(TARGET))
    driver.router.fence("first", 0.0)
    driver.router.receive(Fenced({each.id: Sent(pack(), None) for each in driver.leases.values()}), 0.0)
    assert (len(driver.granted()), driver.router.counters.migrations) == (2, 1)


def test_a_suspect_that_is_retracted_while_it_waits_has_one_trial():
    driver = Driver()
    request = driver.submit()
    for _ in range(2):
        driver.granted()
        driver.lose(request, [])
    driver.router.pause(0.0, retract=True)
    driver.router.resume()
    assert (driver.granted(), driver.leases[request.id].rounds) == ([request.id], 8)
    driver.report(request, [1], end=End.EXPIRED)
    assert (driver.granted(), driver.granted(), driver.leases[request.id].rounds) == ([request.id], [], None)


def test_a_request_goes_to_the_target_that_has_its_adapter():
    driver, homes = Driver(), {}
    driver.router.add_worker("second", 1, ready(TARGET))
    for adapter in "abbaabba":
        request = driver.submit(adapter=adapter, namespace=adapter)
        (home,) = (name for name, message in driver.router.plan(0.0) if isinstance(message, Grant))
        assert homes.setdefault(request.adapter, home) == home
    assert homes["a"] != homes["b"]
