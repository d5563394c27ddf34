"""Totals for the status. Each process keeps its own, and the router adds them up."""

from operator import add

from msgspec import Struct
from msgspec.structs import astuple


class Counters(Struct, array_like=True):
    restored_bytes: int = 0
    written_back_bytes: int = 0
    migrations: int = 0  # leases to another worker than the one that last ran the request in that stage
    regrouped_batches: int = 0  # batches that merged requests from different earlier batches of the stage
    residency_hits: int = 0  # steps on a worker that held all of the KV that there was to have
    residency_misses: int = 0  # steps that needed a restore
    rounds: int = 0  # a target's steps after the prefill, plain ones included
    proposed: int = 0
    accepted: int = 0
    rejected: int = 0  # the first wrong proposal of each round that had one
    dropped_messages: int = 0  # malformed, oversized, or from a worker that has been fenced
    plain_steps: int = 0  # of requests that went to a target with no proposals
    probes: int = 0  # rounds that speculated only to measure acceptance
    reused_lookaheads: int = 0
    rolled_back_lookaheads: int = 0
    own_tokens: int = 0  # of replies that drafters gave themselves
    late_drafts: int = 0  # that a request went on without
    breaker_trips: int = 0
    dropped_proposals: int = 0  # drafted, but not worth verifying
    delayed_requests: int = 0  # that length-aware admission kept waiting
    retracted_requests: int = 0
    retracted_tokens: int = 0  # of KV, given up for lack of room
    prompt_tokens: int = 0  # of prefills
    cached_tokens: int = 0  # those of them that were not computed
    looked_up_rounds: int = 0  # whose proposals a target found in the request's own tokens
    feature_bytes: int = 0  # of hidden states, that heads on the drafters have read
    feature_read_s: float = 0.0
    # Of a pipeline.
    steps: int = 0
    step_rows: int = 0  # other than of prefills, void ones included
    accepted_guesses: int = 0
    rejected_guesses: int = 0
    dropped_guesses: int = 0  # made, but not started on

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*map(add, astuple(self), astuple(other)))
