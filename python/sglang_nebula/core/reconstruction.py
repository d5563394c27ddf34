"""Worker-triggered batch reconstruction: NebulaSD's Algorithm 1, with residency in the ranking.

Nothing here changes state. Predictions choose what to prepare, and facts later decide when it runs.
"""

import math
from collections.abc import Container, Iterator
from itertools import chain

from sglang_nebula.core.pages import CLAIMED, WRITING, PageLedger
from sglang_nebula.core.pool import Candidate, Pool
from sglang_nebula.core.request import SUSPECT_STRIKES, Request, Step
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.policy.settings import Policy, round_load

# Candidates looked at for each place in the batch, so that a worker can find those resident on it.
_WINDOW = 4


class Reconstruction:
    """One planning opportunity of one worker."""

    def __init__(self, worker: WorkerView, pages: PageLedger, policy: Policy, now: float) -> None:
        self._worker = worker
        self._pages = pages
        self._policy = policy
        self._now = now
        self._free_at = worker.free_at(now)
        round_s = worker.costs.compute_s(round_load(worker.stage, 1, policy.depth))
        self._interval_s = policy.service_interval * round_s
        self._restore_token_s = worker.costs.restore_s(1)
        # News of the device comes late, and so will the RESTORE. The copy's own delay shows in its observed rate.
        self._restore_delay_s = worker.spec.profile.round_trip_s
        self._slack_s = policy.slack * round_s
        # After `select`: when its most urgent request is ready, even if that must wait for room, and when all are.
        self.ready_at, self.starts_at = math.inf, self._free_at

    def select(self, pool: Pool, limit: int, peers: Container[WorkerView] = ()) -> list[Step]:
        """Build a batch of at most `limit`. `peers` are workers still to plan, which may want their residents."""
        worker = self._worker
        steps: list[Step] = []
        considered, (slots_left, rows_left) = 0, worker.room()
        prefill_budget, token_budget = self._policy.prefill_chunk, worker.spec.token_limit
        # Eq. 5 and 6 for the members so far. Restores share one link, so the last of them ends after their sum.
        inputs_at, host_at, restore_s, deadline = self._free_at, self._now, 0.0, math.inf
        for candidate in self._ranked(pool, peers):
            request, ready_at = candidate.request, candidate.ready_at
            if considered == limit or token_budget <= request.depth:
                break
            step = self._step(request, prefill_budget)
            if step is None:
                continue
            if not considered:
                self.ready_at = ready_at
            considered += 1

            slots, rows = worker.demand(request, step.num_slots)
            is_suspect = step.lane.strikes >= SUSPECT_STRIKES
            if slots > slots_left or rows > rows_left or (is_suspect and (steps or worker.running)):
                if steps:
                    continue
                # The worker drains for the most urgent request. Others could pass it for ever.
                break
            if is_suspect:
                return [step]

            missing = step.start - step.restore_from
            own_restore_s, written_at = missing * self._restore_token_s, step.lane.written_at
            if missing and step.prefill_tokens:
                # A batch is not worth splitting over a restore that is small beside the prefill that follows it.
                prefill_s = worker.costs.compute_s(step.load)
                own_restore_s = max(own_restore_s - self._policy.slack * prefill_s, 0.0)
            if not missing or written_at < self._now:
                written_at = self._now
            if missing:
                written_at += self._restore_delay_s
            # Eq. 7. Here and below, `max` would cost several times as much.
            bound = ready_at + self._interval_s
            if bound < self._free_at:
                bound = self._free_at
            if bound < written_at + own_restore_s:
                bound = written_at + own_restore_s
            bound += self._slack_s
            if bound > deadline:
                bound = deadline
            all_written_at = written_at if written_at > host_at else host_at
            if inputs_at > bound or ready_at > bound or all_written_at + restore_s + own_restore_s > bound:  # Eq. 8
                continue

            steps.append(step)
            slots_left, rows_left = slots_left - slots, rows_left - rows
            inputs_at = ready_at if ready_at > inputs_at else inputs_at
            host_at, restore_s, deadline = all_written_at, restore_s + own_restore_s, bound
            prefill_budget -= step.prefill_tokens
            token_budget -= 1 + request.depth if step.chunk_end is None else 0
        self.starts_at = inputs_at
        return steps

    def _ranked(self, pool: Pool, peers: Container[WorkerView]) -> Iterator[Candidate]:
        """Finished predecessors first, the longest wait first; then those that idle this worker least.

        A request whose KV is on another worker comes last, until its service interval runs out.
        """
        worker, now, keeps_kv = self._worker, self._now, not self._policy.restore_full
        yielding = []
        for candidate in chain.from_iterable(pool.window(_WINDOW * worker.spec.batch_limit)):
            request, ready_at = candidate.request, candidate.ready_at
            lane = request.lanes[worker.stage]
            if worker.neighbours and ready_at > self._free_at + self._slack_s:
                continue  # waiting for another device would keep this one from its other workers
            if lane.running:
                # The KV that the next step needs is being computed, so only that device is sure to have it.
                if lane.home is not worker:
                    continue
            elif candidate.behind_prefill and ready_at > self._free_at + self._interval_s:
                continue  # it would hold this worker's one prepared batch, and so idle it for many rounds
            elif keeps_kv and (home := lane.home) is not worker and home in request.residents:
                due_at = ready_at + self._interval_s
                if home in peers and home.free_at(now) <= max(now, due_at):
                    continue
                if now < due_at:
                    yielding.append(candidate)
                    continue
            yield candidate
        yield from yielding

    def _step(self, request: Request, prefill_budget: int) -> Step | None:
        """The request's next step on this worker, or None if it must wait."""
        stage, policy = self._worker.stage, self._policy
        lane = request.lanes[stage]
        # The fewest and the most committed tokens once the step in flight has ended.
        shortest = longest = len(lane.tokens)
        if request.in_flight and request.turn is request.author:
            shortest, longest = shortest + 1, longest + 1 + len(request.proposals)
        resident = None if policy.restore_full else request.residents.get(self._worker)
        held = resident.valid if resident else 0
        # The last token is always computed, for its logits.
        last = shortest - 1
        start = lane.on_host if lane.on_host < last else last
        if held > start:
            start = held
        if start < last:
            start = self._pages.reach(stage, lane.pages, start, last, WRITING)
            if start < last and self._pages.state(stage, lane.pages[start]) == CLAIMED:
                return None  # another batch is about to compute this very KV

        behind = shortest - start
        if request.upcoming(policy) is stage:
            # A drafter is up to a whole verdict behind in every round; a target, only in a prefill.
            proposes = stage is not request.author
            slots, ahead = longest + policy.depth, request.overlaps and proposes
            if behind <= (policy.depth + 1 if proposes else 1):
                return Step(request, lane, held, start, None, slots, shortest, 0, ahead)
            if behind <= prefill_budget:
                context_tokens = shortest if proposes else 0
                return Step(request, lane, held, start, None, slots, context_tokens, behind, ahead)
        end = min(start + prefill_budget, len(lane.tokens) - 1)
        return Step(request, lane, held, start, end, end, 0, end - start) if end > start else None
