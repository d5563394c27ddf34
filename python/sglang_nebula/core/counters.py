"""Totals since the server started."""

from dataclasses import dataclass


@dataclass
class Counters:
    restored_bytes: int = 0
    written_back_bytes: int = 0
    migrations: int = 0  # steps on another worker than the request's previous step of that stage
    regrouped_batches: int = 0  # batches that merged requests from different earlier batches of the stage
    residency_hits: int = 0  # steps on a worker that held all of the KV that there was to have
    residency_misses: int = 0  # steps that needed a restore
    rounds: int = 0  # a target's steps after the prefill, plain ones included
    proposed: int = 0
    accepted: int = 0
    stale_reports: int = 0
    plain_steps: int = 0  # of requests that went to a target with no proposals
    probes: int = 0  # rounds that speculated only to measure acceptance
    reused_lookaheads: int = 0
    rolled_back_lookaheads: int = 0
    own_tokens: int = 0  # of the draft model's own requests
    late_drafts: int = 0  # that a request went on without
    breaker_trips: int = 0
    dropped_proposals: int = 0  # drafted, but not worth verifying
    delayed_requests: int = 0  # that length-aware admission kept waiting
    retracted_tokens: int = 0  # of KV, given up for lack of room
    # Of a pipeline.
    steps: int = 0
    step_rows: int = 0  # other than of prefills, void ones included
    accepted_guesses: int = 0
    rejected_guesses: int = 0
    dropped_guesses: int = 0  # made, but not started on
