"""What a worker writes back, and when it tells the router."""

import math

import pytest

from sglang_nebula.policy.worker.holdings import SWEEP_S, Holding, Holdings
from sglang_nebula.protocol.leases import AddBlocks, End, HostKv
from sglang_nebula.protocol.tokens import pack


@pytest.fixture
def holdings():
    return Holdings()


@pytest.fixture
def held(holdings):
    """A prompt of 10 tokens that has grown to 41, with blocks for 64."""
    holding = holdings.by_lease[1] = Holding(1, 1, pack(range(10)), HostKv([4, 2], 0), math.inf)
    grow(holding, 41)
    return holding


def grow(holding, length):
    holding.tokens.extend(range(len(holding.tokens), length))
    holding.num_kv_tokens = length - 1


def plan(holdings, now=0.0, room=1000):
    spans, released = holdings.plan_write_back(now, room)
    return [(start, end) for _, start, end in spans], bool(released)


def test_whole_blocks_are_written_at_intervals(holdings, held):
    assert plan(holdings) == ([(0, 32)], False)
    grow(held, 100)
    assert plan(holdings, SWEEP_S / 2) == ([], False)
    assert plan(holdings, SWEEP_S) == ([(32, 64)], False), "as far as it has blocks"
    holdings.add_blocks(AddBlocks({1: [7], 2: [8]}))
    assert plan(holdings, 2 * SWEEP_S) == ([(64, 96)], False)


def test_a_lease_is_returned_only_when_its_copy_has_ended(holdings, held):
    holdings.close(held, End.REVOKED)
    assert (plan(holdings), holdings.take_progress()) == (([(0, 40)], True), None)
    holdings.write_back_ended(0.0)
    [update] = holdings.take_progress().updates
    assert (update.start, list(update.tokens)) == (10, list(range(10, 41)))
    assert (update.num_host_tokens, update.end, holdings.is_idle) == (40, End.REVOKED, True)


@pytest.mark.parametrize("keeps_slots", [True, False])
def test_only_a_lease_that_keeps_its_slots_waits_for_room(holdings, held, keeps_slots):
    holdings.close(held, End.EXPIRED, keeps_slots=keeps_slots)
    assert plan(holdings, room=25) == ([(0, 25)], not keeps_slots)
    assert plan(holdings, room=25) == (([(25, 40)], True) if keeps_slots else ([], False))


def test_a_borrowed_block_is_read_after_the_own_ones_and_never_written():
    holding = Holding(1, 1, pack(range(50)), HostKv([4, 2], 32, 9, 3), math.inf)
    assert holding.pages_to_read(31, holding.num_restorable_tokens) == [1 + 4 * 32 + 31, *range(289, 292)]
    assert holding.pages_to_write(32, 35) == list(range(1 + 2 * 32, 1 + 2 * 32 + 3))
