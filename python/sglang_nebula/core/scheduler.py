"""The core's entry point. The caller does all I/O, in a loop:

verdicts = scheduler.receive(worker_id, report, now)   # for each report
...commit them: `remove` requests that ended, give the others their `pages_needed`; `admit` new ones...
send(scheduler.progress())                             # cheap, and on the critical path
send(scheduler.plan(now))
"""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from sglang_nebula.core.messages import Done, Member, Outcome, Prepare, Ready, Report, Stage, Started, Written
from sglang_nebula.core.outbox import Commands, Outbox
from sglang_nebula.core.pages import VALID, PageLedger
from sglang_nebula.core.policy import Policy
from sglang_nebula.core.pool import Pool
from sglang_nebula.core.progress import Progress
from sglang_nebula.core.reconstruction import Reconstruction
from sglang_nebula.core.request import Batch, Request, Step, Ticket
from sglang_nebula.core.residency import WorkerView


class Verdict(NamedTuple):
    """A target's result for a live request. Its tokens, if any, are already in `request.tokens`."""

    request: Request
    outcome: Outcome
    proposed: int
    ends_prefill: bool


@dataclass
class Counters:
    restored_bytes: int = 0
    written_back_bytes: int = 0
    migrations: int = 0  # steps on another worker than the request's previous step of that stage
    regrouped_batches: int = 0  # batches that merged requests from different earlier batches of the stage
    stale_reports: int = 0


class Scheduler:
    def __init__(self, policy: Policy, pages: PageLedger) -> None:
        self.policy = policy
        self.pages = pages
        self.workers: dict[str, WorkerView] = {}
        self.requests: dict[int, Request] = {}
        self.counters = Counters()
        self._pools = {stage: Pool() for stage in Stage}
        self._num_workers = dict.fromkeys(Stage, 0)
        self._unprepared: dict[Stage, dict[WorkerView, None]] = {stage: {} for stage in Stage}
        self._changed: set[Stage] = set()  # stages whose pool or capacity changed since they last planned
        self._batch_ids = count(1)
        self._outbox = Outbox()
        self._progress = Progress(pages, policy, self._outbox)

    @property
    def has_batches(self) -> bool:
        return any(worker.batches for worker in self.workers.values())

    def admit(self, request: Request, now: float) -> None:
        """Start a request. The KV of a cached prefix is whatever its pages hold."""
        self.requests[request.epoch] = request
        for stage, lane in request.lanes.items():
            lane.computed = self.pages.reach(stage, request.pages, 0, len(request.tokens) - 1, VALID)
        self._update_pools(request, now)

    def remove(self, epoch: int) -> None:
        """End a request at any point. Its pages may be given to `PageLedger.free` at once."""
        request = self.requests.pop(epoch)
        request.removed = True
        for stage, lane in request.lanes.items():
            self._pools[stage].discard(request)
            if lane.prepared:
                self._drop(lane.prepared)
        for worker in list(request.residents):
            self._release_if_unused(worker, request)

    def receive(self, worker_id: str, report: Report, now: float) -> list[Verdict]:
        worker = self.workers.get(worker_id)
        batch = None if worker is None or isinstance(report, Ready) else worker.batches.get(report.batch)
        match report:
            case Ready() if worker is None:
                self._add_worker(WorkerView(worker_id, report))
            case Started() if batch and batch is batch.worker.prepared:
                self._started(batch, now)
            case Done() if batch and batch is batch.worker.running:
                return self._done(batch, report, now)
            case Written() if batch and batch not in (batch.worker.prepared, batch.worker.running):
                self._written(batch, report)
            case _:
                self.counters.stale_reports += 1
        return []

    def progress(self) -> Commands:
        """The progress path: forward what prepared batches have been waiting for."""
        self._progress.advance()
        return self._outbox.take()

    def plan(self, now: float) -> Commands:
        """The planning path: give a batch to each worker that has none prepared, if anything has changed."""
        for stage in Stage:
            if stage in self._changed:
                self._plan_stage(stage, now)
        self._changed.clear()
        return self.progress()

    def _plan_stage(self, stage: Stage, now: float) -> None:
        pool = self._pools[stage]
        if not pool or not self._unprepared[stage]:
            return
        # Under light load, one large batch would leave the stage's other workers idle.
        fair_share = -(-len(self.requests) // self._num_workers[stage])
        # In the first pass, workers leave requests to the peers that hold their KV. The second takes the rest.
        for leave_to_peers in (True, False):
            workers = sorted(self._unprepared[stage], key=lambda worker: worker.free_at(now))
            peers = set(workers) if leave_to_peers else set()
            for worker in workers:
                if not pool:
                    return
                peers.discard(worker)
                limit = min(worker.spec.batch_limit, fair_share)
                if steps := Reconstruction(worker, self.pages, self.policy, now).select(pool, limit, peers):
                    self._prepare(worker, steps)

    def _prepare(self, worker: WorkerView, steps: list[Step]) -> None:
        batch = worker.prepared = Batch(next(self._batch_ids), worker)
        worker.batches[batch.id] = batch
        del self._unprepared[worker.stage][worker]
        origins = {step.request.lanes[worker.stage].last_batch for step in steps} - {None}
        self.counters.regrouped_batches += len(origins) > 1

        members = []
        for step in steps:
            request, lane = step.request, step.request.lanes[worker.stage]
            sampling = None if worker in request.residents else request.sampling
            resident = worker.pin(request, step.num_slots)
            resident.valid = step.restore_from
            members.append(Member(request.epoch, resident.num_slots, sampling))
            if lane.home not in (None, worker):
                self.counters.migrations += 1
                lane.home.outdate(request)
            lane.home, lane.last_batch, lane.prepared = worker, batch.id, Ticket(step, batch, resident)
            batch.tickets.append(lane.prepared)
            self._pools[worker.stage].discard(request)
            self._progress.revisit(lane.prepared)
        for request in worker.make_room():
            self._outbox.releases[worker].append(request.epoch)
        self._outbox.prepares[worker] = Prepare(batch.id, members)

    def _add_worker(self, worker: WorkerView) -> None:
        self.workers[worker.id] = worker
        self._num_workers[worker.stage] += 1
        self._open(worker)

    def _open(self, worker: WorkerView) -> None:
        self._unprepared[worker.stage][worker] = None
        self._changed.add(worker.stage)

    def _started(self, batch: Batch, now: float) -> None:
        worker = batch.worker
        worker.prepared, worker.running = None, batch
        batch.ends_at = now + worker.costs.compute_s(batch.load())
        self._open(worker)
        for ticket in batch.tickets:
            if not ticket.dropped:
                lane = ticket.step.request.lanes[worker.stage]
                lane.prepared, lane.running = None, ticket
                self._update_pools(ticket.step.request, now)

    def _done(self, batch: Batch, report: Done, now: float) -> list[Verdict]:
        worker = batch.worker
        worker.running = None
        worker.batches_run += bool(report.outcomes)
        worker.costs.observe_compute(batch.load(), report.seconds)
        outcomes = {outcome.epoch: outcome for outcome in report.outcomes}
        verdicts = []
        for ticket in batch.tickets:
            request, outcome = ticket.step.request, outcomes.get(ticket.step.request.epoch)
            self._progress.computed(ticket, ticket.end + outcome.accepted if outcome else 0)
            if outcome is None or request.removed:
                continue
            request.lanes[worker.stage].running = None
            if worker.stage is Stage.TARGET:
                ends_prefill = ticket.ends_turn and not request.prefilled
                verdicts.append(Verdict(request, outcome, len(request.proposals), ends_prefill))
            if ticket.ends_turn:
                self._end_turn(ticket, outcome)
            self._update_pools(request, now)
        written_at = now + worker.costs.write_back_s(sum(len(ticket.written) for ticket in batch.tickets))
        for ticket in batch.tickets:
            if ticket.written:
                ticket.step.request.lanes[worker.stage].written_at = written_at
        return verdicts

    def _end_turn(self, ticket: Ticket, outcome: Outcome) -> None:
        request, tokens, accepted = ticket.step.request, outcome.tokens, outcome.accepted
        if request.turn is Stage.DRAFT:
            request.proposals, request.proposer, request.turn = tokens, ticket.resident, Stage.TARGET
        else:
            if not self.policy.restore_full:
                ticket.resident.valid = ticket.end + accepted
                if request.proposer:
                    # A drafter does not compute KV for its last proposal.
                    request.proposer.valid = ticket.end + min(accepted, len(request.proposals) - 1)
            request.tokens += tokens
            request.proposals, request.proposer, request.prefilled = [], None, True
            request.turn = Stage.DRAFT if request.depth_at(len(request.tokens), self.policy) else Stage.TARGET
        for stage, lane in request.lanes.items():
            if lane.prepared and stage is request.turn:
                self._progress.revisit(lane.prepared)
            elif lane.prepared and lane.prepared.ends_turn:
                self._drop(lane.prepared)

    def _written(self, batch: Batch, report: Written) -> None:
        worker = batch.worker
        del worker.batches[batch.id]
        worker.costs.observe_restore(report.restored.num_bytes, report.restored.seconds)
        worker.costs.observe_write_back(report.written_back.num_bytes, report.written_back.seconds)
        self.counters.restored_bytes += report.restored.num_bytes
        self.counters.written_back_bytes += report.written_back.num_bytes
        for ticket in batch.tickets:
            self._progress.written(ticket)
            worker.unpin(ticket.step.request)
            self._release_if_unused(worker, ticket.step.request)
        self._changed.add(worker.stage)

    def _drop(self, ticket: Ticket) -> None:
        ticket.dropped = True
        ticket.step.request.lanes[ticket.batch.worker.stage].prepared = None
        self._outbox.drops[ticket.batch].append(ticket.step.request.epoch)

    def _release_if_unused(self, worker: WorkerView, request: Request) -> None:
        if (request.removed or self.policy.restore_full) and request.residents[worker].pins == 0:
            worker.evict(request)
            self._outbox.releases[worker].append(request.epoch)

    def _update_pools(self, request: Request, now: float) -> None:
        """A request is in the pool of its upcoming stage, and in the draft pool while both models prefill."""
        upcoming, length = request.upcoming(self.policy), len(request.tokens)
        for stage, lane in request.lanes.items():
            prefills_draft = (
                stage is Stage.DRAFT
                and not request.prefilled
                and lane.computed < length - 1
                and request.depth_at(length + 1, self.policy) > 0
            )
            if lane.prepared or not (stage is upcoming or prefills_draft):
                self._pools[stage].discard(request)
                continue
            awaited = (lane.running, request.turn_in_flight() if stage is upcoming else None)
            if ends := [ticket.batch.ends_at for ticket in awaited if ticket]:
                self._pools[stage].add_pending(request, max(ends))
            else:
                self._pools[stage].add_finished(request, now)
            self._changed.add(stage)
