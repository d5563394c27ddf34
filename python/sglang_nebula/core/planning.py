"""The planning path: decides when each worker gets its next batch, and freezes that batch."""

import math
from collections.abc import Container
from itertools import count

from sglang_nebula.core.admission import WorkingSet
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.core.messages import Member, Prepare
from sglang_nebula.core.outbox import Outbox
from sglang_nebula.core.pages import PageLedger
from sglang_nebula.core.pool import Pool
from sglang_nebula.core.reconstruction import Reconstruction
from sglang_nebula.core.request import SUSPECT_STRIKES, Batch, Lookahead, Request, Step, Ticket
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.core.sharing import serves_own
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.router.throttle import Throttle
from sglang_nebula.protocol.stage import TARGET, Stage


class StagePlanner:
    """One stage's pool and workers. A worker is *open* from the start of a batch until its next is prepared."""

    def __init__(self, stage: Stage, pages: PageLedger, policy: Policy, outbox: Outbox, counters: Counters) -> None:
        self.pool = Pool()
        self.own_pool = Pool()  # of requests that the draft model answers, which get batches of their own
        self.throttle = Throttle()
        self.changed = False  # whether the pool or some worker's capacity has, since the last plan
        self.wake_at = math.inf
        self.workers: list[WorkerView] = []
        self._stage = stage
        self._pages = pages
        self._policy = policy
        self._outbox = outbox
        self._counters = counters
        self._open: dict[WorkerView, None] = {}
        self._batch_ids = count(1)

    def pool_of(self, request: Request) -> Pool:
        return self.pool if request.author is TARGET else self.own_pool

    def waiting_since(self) -> float:
        return min(self.pool.waiting_since(), self.own_pool.waiting_since())

    def open(self, worker: WorkerView) -> None:
        if not worker.retired:
            self._open[worker] = None
            self.changed = True

    def retire(self, worker: WorkerView) -> None:
        if not worker.retired:
            self.workers.remove(worker)
        worker.retired, self.changed = True, True
        self._open.pop(worker, None)

    def plan(self, now: float, working_set: WorkingSet) -> list[Batch]:
        if not self.changed and now < self.wake_at:
            return []
        self.changed, self.wake_at = False, math.inf
        if not (self._open and (self.pool or self.own_pool)):
            return []
        batches: list[Batch] = []
        # In the first pass, workers leave requests to the peers that hold their KV. The second takes the rest.
        for leave_to_peers in (False,) if self._policy.restore_full else (True, False):
            workers = sorted(self._open, key=lambda worker: worker.free_at(now))
            peers = set(workers) if leave_to_peers else set()
            for worker in workers:
                if not (self.pool or self.own_pool):
                    return batches
                if self._must_wait(worker, now):
                    continue
                peers.discard(worker)
                if steps := self._select(worker, now, working_set, peers):
                    batches.append(self._prepare(worker, steps))
        return batches

    def _select(
        self, worker: WorkerView, now: float, working_set: WorkingSet, peers: Container[WorkerView]
    ) -> list[Step]:
        speculative = Reconstruction(worker, self._pages, self._policy, now)
        steps = speculative.select(self.pool, self._limit(worker, working_set.size), peers)
        if self.own_pool:
            own = Reconstruction(worker, self._pages, self._policy, now)
            own_steps = own.select(self.own_pool, self._limit(worker, working_set.num_own), peers)
            if serves_own(worker, self._policy.draft_priority or 0, speculative, own, own_steps):
                return own_steps
        return steps

    def _limit(self, worker: WorkerView, num_requests: int) -> int:
        # Under light load, one large batch would leave the stage's other workers idle.
        fair_share = -(-num_requests // len(self.workers))
        return min(worker.spec.batch_limit, fair_share, self.throttle.limit or fair_share)

    def _must_wait(self, worker: WorkerView, now: float) -> bool:
        # A device has one prepared batch, so workers that share it take turns.
        if worker.neighbours and any(each.prepared for each in worker.neighbours):
            return True
        if worker.running and worker.running.is_trial:
            return True
        # A batch frozen early would miss the requests that are still to come, and keep those in it from a worker
        # that is free sooner. So it waits for as long as is safe, unless it can be filled and takes no one's turn.
        ahead = worker.occupant()
        if ahead and now < ahead.plan_by and (worker.neighbours or len(self.pool) < worker.spec.batch_limit):
            self.wake_at = min(self.wake_at, ahead.plan_by)
            return True
        return False

    def _prepare(self, worker: WorkerView, steps: list[Step]) -> Batch:
        batch = worker.prepared = Batch(next(self._batch_ids), worker)
        batch.is_trial = steps[0].lane.strikes >= SUSPECT_STRIKES
        worker.batches[batch.id] = batch
        self._pages.pin(batch.pins)
        del self._open[worker]
        pool = self.pool_of(steps[0].request)
        worker.speculative_streak = worker.speculative_streak + 1 if pool is self.pool else 0
        members, origins = [], set()
        for step in steps:
            request, lane = step.request, step.lane
            sampling = None if worker in request.residents else lane.sampling
            resident = worker.pin(request, step.num_slots)
            resident.valid = step.restore_from
            members.append(Member(request.epoch, resident.num_slots, sampling))
            if lane.home is not worker and lane.last_batch is not None:
                self._counters.migrations += 1
                if lane.home in request.residents:
                    lane.home.outdate(request)
            if step.start > step.restore_from:
                self._counters.residency_misses += 1
            elif step.start:
                self._counters.residency_hits += 1
            origins.add(lane.last_batch)
            lane.home, lane.last_batch = worker, batch.id
            lane.prepared = Ticket(
                request, lane, step, batch, resident, step.chunk_end is None and not step.looks_ahead
            )
            if step.looks_ahead:
                request.lookahead = Lookahead(lane.prepared, len(request.proposals))
            batch.tickets.append(lane.prepared)
            pool.discard(request)
        self._counters.regrouped_batches += len(origins - {None}) > 1
        for request in worker.make_room():
            self._outbox.releases[worker].append(request.epoch)
        self._outbox.prepares[worker] = Prepare(batch.id, members)
        return batch
