"""Worker-triggered batch reconstruction: NebulaSD's Algorithm 1, with residency in the ranking.

Nothing here changes state. Predictions choose what to prepare, and facts later decide when it runs.
"""

import math
from collections.abc import Container

from sglang_nebula.core.costs import Load
from sglang_nebula.core.messages import DRAFT
from sglang_nebula.core.pages import CLAIMED, WRITING, PageLedger
from sglang_nebula.core.policy import Policy, round_load
from sglang_nebula.core.pool import Candidate, Pool
from sglang_nebula.core.request import Request, Step
from sglang_nebula.core.residency import WorkerView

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
        self._slack_s = policy.slack * round_s

    def select(self, pool: Pool, limit: int, peers: Container[WorkerView] = ()) -> list[Step]:
        """Build a batch of at most `limit`. `peers` are workers still to plan, which may want their residents."""
        window = pool.window(_WINDOW * self._worker.spec.batch_limit)
        ranked = sorted((each for each in window if self._is_eligible(each, peers)), key=self._rank)
        steps: list[Step] = []
        considered = slots = rows = restore_tokens = 0
        prefill_budget, token_budget = self._policy.prefill_chunk, self._worker.spec.token_limit
        inputs_at = host_at = self._now
        deadline = math.inf
        for candidate in ranked:
            request, ready_at = candidate.request, candidate.ready_at
            if considered == limit or token_budget <= request.depth:
                break
            step = self._step(request, prefill_budget)
            if step is None:
                continue
            considered += 1

            more_slots, more_rows = self._worker.demand(request, step.num_slots)
            if not self._worker.fits(slots + more_slots, rows + more_rows):
                if steps:
                    continue
                # Memory drains for the most urgent request. Smaller ones could pass it for ever.
                break

            missing = step.start - step.restore_from
            written_at = max(request.lanes[self._worker.stage].written_at, self._now) if missing else self._now
            alone = self._start_at(ready_at, written_at, missing)
            bound = max(ready_at + self._interval_s, alone) + self._slack_s  # Eq. 7
            together = self._start_at(max(inputs_at, ready_at), max(host_at, written_at), restore_tokens + missing)
            if together > min(deadline, bound):  # Eq. 8
                continue

            steps.append(step)
            slots, rows = slots + more_slots, rows + more_rows
            inputs_at, host_at = max(inputs_at, ready_at), max(host_at, written_at)
            restore_tokens += missing
            prefill_budget -= step.load.prefill_tokens
            token_budget -= 1 + request.depth if step.chunk_end is None else 0
            deadline = min(deadline, bound)
        return steps

    def _start_at(self, inputs_at: float, host_at: float, restore_tokens: int) -> float:
        """Eq. 5 and 6. Restores share one link, so the last of them ends after their sum."""
        return max(self._free_at, inputs_at, host_at + restore_tokens * self._restore_token_s)

    def _home_elsewhere(self, request: Request) -> WorkerView | None:
        home = request.lanes[self._worker.stage].home
        if self._policy.restore_full or home is self._worker or home not in request.residents:
            return None
        return home

    def _is_eligible(self, candidate: Candidate, peers: Container[WorkerView]) -> bool:
        if running := candidate.request.lanes[self._worker.stage].running:
            # The KV that the next step needs is being computed, so only that device is sure to have it.
            return running.batch.worker is self._worker and not self._policy.restore_full
        if candidate.behind_prefill and candidate.ready_at > self._free_at + self._interval_s:
            return False  # it would hold this worker's one prepared batch, and so idle it for many rounds
        home = self._home_elsewhere(candidate.request)
        if home is None or home not in peers:
            return True
        return home.free_at(self._now) > max(self._now, candidate.ready_at + self._interval_s)

    def _rank(self, candidate: Candidate) -> tuple[bool, bool, float]:
        """Finished predecessors first, the longest wait first; then those that idle this worker least."""
        can_wait = self._now < candidate.ready_at + self._interval_s
        yields = can_wait and self._home_elsewhere(candidate.request) is not None
        return yields, not candidate.finished, candidate.ready_at

    def _step(self, request: Request, prefill_budget: int) -> Step | None:
        """The request's next step on this worker, or None if it must wait."""
        stage, policy = self._worker.stage, self._policy
        shortest, longest = request.length_bounds()
        resident = request.residents.get(self._worker)
        held = resident.valid if resident and not policy.restore_full else 0
        # The last token is always computed, for its logits.
        last = shortest - 1
        start = self._pages.reach(
            stage, request.pages, max(held, min(request.lanes[stage].on_host, last)), last, WRITING
        )
        if start < last and self._pages.state(stage, request.pages[start]) == CLAIMED:
            return None  # another batch is about to compute this very KV

        behind = shortest - start
        if request.upcoming(policy) is stage:
            # A drafter is up to a whole verdict behind in every round; a target, only in a prefill.
            is_round = behind <= (policy.depth + 1 if stage is DRAFT else 1)
            if is_round:
                return Step(request, held, start, None, longest + policy.depth, Load(1, shortest))
            if behind <= prefill_budget:
                load = Load(1, shortest, behind) if stage is DRAFT else Load(0, 0, behind)
                return Step(request, held, start, None, longest + policy.depth, load)
        end = min(start + prefill_budget, len(request.tokens) - 1)
        return Step(request, held, start, end, end, Load(0, 0, end - start)) if end > start else None
