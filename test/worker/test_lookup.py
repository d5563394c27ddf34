import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from sglang_nebula.draft.lookup import LookupProposer
from support.toy import draft_request, drafts_of, job, job_for


def propose(tokens, depth=4):
    return drafts_of(LookupProposer(), [job(tokens, depth=depth)])[0][0]


@pytest.mark.parametrize(
    ("tokens", "proposals"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 9, 1, 2, 4, 9, 9, 9, 1, 2], [4, 9, 9, 9]),
        ([0, 1, 2, 3, 8, 1, 2, 4, 9, 0, 1, 2], [3, 8, 1, 2]),
        ([5, 6, 5, 6], [5, 6, 5, 6]),
        ([0xD800, 200_000, 7, 0xD800, 200_000], [7, 0xD800, 200_000, 7]),
        ([1, 2, 3, 1], []),
        ([1], []),
    ],
    ids=["a repeat", "the latest", "the longest", "a loop", "any id", "one token is too few", "nothing"],
)
def test_it_proposes_what_followed_the_best_match(tokens, proposals):
    assert propose(tokens) == proposals


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_its_search_equals_a_plain_one(tokens):
    matches = [
        (length, end)
        for length in range(2, 9)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    assert propose(tokens, depth=1) == ([tokens[max(matches)[1]]] if matches else [])


def test_it_follows_a_growing_request_and_forgets_what_a_lookahead_assumed():
    proposer, request = LookupProposer(confidences=True), draft_request([1, 2, 3, 4, 5, 1])
    assert drafts_of(proposer, [job_for(request, depth=2, assumed=[2, 3])]) == [([4, 5], pytest.approx([2 / 3, 3 / 4]))]
    request.tokens.extend([3, 4])
    assert drafts_of(proposer, [job_for(request, depth=2)])[0][0] == [5, 1]


def test_a_batch_keeps_its_requests_apart_and_a_chunk_of_a_prompt_gets_no_proposals():
    jobs = [job([1, 2, 3, 1, 2], depth=1), replace(job([5, 6, 5, 6]), ask=None), job([1, 2, 4, 1, 2], depth=2)]
    assert drafts_of(LookupProposer(), jobs) == [([3], []), ([], []), ([4, 1], [])]
