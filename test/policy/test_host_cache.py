"""The router's index of a host arena."""

import pytest

from sglang_nebula.policy.router.host_cache import HostCache, PrefixHashes
from sglang_nebula.protocol.leases import BLOCK_TOKENS
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.protocol.workers import Needs

TEXT = list(range(1, 200))


def match(cache, tokens, namespace=""):
    return cache.match(PrefixHashes(namespace), pack(tokens))


def write(cache, tokens, *, releases=True):
    """As a lease does that computes all but the last of these tokens."""
    reservation = cache.reserve(match(cache, tokens))
    cache.grow(reservation, len(tokens) - 1)
    cache.publish(reservation, PrefixHashes(""), pack(tokens), len(tokens) - 1, "writer")
    kv = reservation.describe()
    if releases:
        cache.release(reservation)
    return kv


@pytest.fixture
def cache():
    return HostCache(4 * BLOCK_TOKENS)


@pytest.mark.parametrize("common", [0, 1, 31, 32, 33, 64, 69, 70])
def test_a_match_is_exact_to_the_token(cache, common):
    write(cache, TEXT[:71])
    assert match(cache, [*TEXT[:common], 0, 0]).num_tokens == common


def test_a_match_leaves_out_the_last_token_and_other_namespaces(cache):
    write(cache, TEXT[:71])
    assert (match(cache, TEXT[:64]).num_tokens, match(cache, TEXT[:64]).worker) == (63, "writer")
    assert match(cache, TEXT[:64], "salt").num_tokens == 0


def test_the_closest_of_several_continuations_is_found(cache):
    for last in (3, 9, 6):
        write(cache, [1, 2, last, last, 0])
    assert [match(cache, [1, 2, last, last, 0]).num_tokens for last in (3, 6, 9, 5)] == [4, 4, 4, 2]


def test_a_block_that_ends_where_the_match_does_is_adopted(cache):
    first = write(cache, TEXT[:41])
    second = cache.reserve(match(cache, TEXT[:50])).describe()
    assert (second.blocks, second.num_host_tokens, second.num_borrowed_tokens) == (first.blocks, 40, 0)


@pytest.mark.parametrize(("tokens", "has_writer", "borrowed"), [([*TEXT[:36], 0, 0], False, 4), (TEXT[:50], True, 8)])
def test_a_block_that_goes_on_differently_or_has_a_writer_is_only_borrowed(cache, tokens, has_writer, borrowed):
    whole, partial = write(cache, TEXT[:41], releases=not has_writer).blocks
    kv = cache.reserve(match(cache, tokens)).describe()
    assert (kv.blocks, kv.num_host_tokens, kv.borrowed_block, kv.num_borrowed_tokens) == (
        [whole],
        32,
        partial,
        borrowed,
    )


def test_the_end_of_the_least_recently_used_text_is_evicted_first(cache):
    used, unused, new = TEXT[:65], TEXT[1:66], TEXT[2:35]
    for tokens in (used, unused, used, new):
        write(cache, tokens)
    assert [match(cache, tokens).num_tokens for tokens in (used, unused, new)] == [64, 32, 32]
    assert cache.num_used_tokens == 0


def test_no_block_in_use_is_evicted_so_a_full_arena_gives_none(cache):
    write(cache, TEXT[:105])
    borrower = cache.reserve(match(cache, TEXT[:100]))
    assert (cache.grow(borrower, 200), write(cache, TEXT[1:]).blocks) == ([], [])
    cache.release(borrower)
    assert len(write(cache, TEXT[1:]).blocks) == 4


def test_clearing_forgets_all_texts_but_frees_no_block_that_may_be_written(cache):
    kept = write(cache, TEXT[:33], releases=False).blocks
    write(cache, TEXT[1:34])
    cache.clear()
    assert [match(cache, tokens).num_tokens for tokens in (TEXT, TEXT[1:])] == [0, 0]
    assert sorted(write(cache, TEXT[2:]).blocks + kept) == [0, 1, 2, 3]


@pytest.mark.parametrize(("length", "usable"), [(100, 100), (60, 60), (59, 0), (30, 0)])
def test_a_prefix_is_of_use_only_if_its_last_window_was_written_whole(cache, length, usable):
    cache.needs = Needs(window=20)
    reservation = cache.reserve(match(cache, TEXT))
    cache.grow(reservation, 100)
    cache.publish(reservation, PrefixHashes(""), pack(TEXT), 100, "writer", window_gap=40)
    assert match(cache, [*TEXT[:length], 0]).num_tokens == usable


def test_a_snapshot_serves_only_the_same_tokens_and_only_one_lease():
    cache, tokens = HostCache(8 * BLOCK_TOKENS), TEXT[:41]
    cache.needs = Needs(state_pages=BLOCK_TOKENS + 1)
    reservation = cache.reserve(match(cache, tokens))
    cache.grow(reservation, 40)
    cache.publish(reservation, PrefixHashes(""), pack(tokens), 40, "writer")
    cache.publish_state(reservation, PrefixHashes(""), pack(tokens))
    blocks = reservation.state[:]
    cache.release(reservation)
    assert (len(blocks), match(cache, tokens[:-1]).state, match(cache, TEXT[:42]).state) == (2, [], [])
    taken = cache.reserve(match(cache, tokens))
    assert (taken.state, taken.num_state_tokens, match(cache, tokens).state) == (blocks, 40, [])


def test_a_lease_from_before_a_weight_update_publishes_nothing(cache):
    reservation = cache.reserve(match(cache, TEXT))
    cache.grow(reservation, 64)
    cache.clear()
    cache.publish(reservation, PrefixHashes(""), pack(TEXT), 64, "writer")
    assert match(cache, TEXT).num_tokens == 0
