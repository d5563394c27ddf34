"""The core's entry point.

The caller does all I/O, in a loop. It passes each report to `receive` and commits the verdicts: it calls `remove`
for requests that ended, and gives the others their `pages_needed`. It sends what `progress` returns, which is cheap
and on the critical path. Then it admits requests, sends what `plan` returns, and sleeps no later than `wake_at`.
"""

import math

from msgspec import Struct

from sglang_nebula.protocol.counters import Counters
from sglang_nebula.core.failover import blame, recall
from sglang_nebula.core.governor import Governor
from sglang_nebula.core.lookahead import Lookaheads
from sglang_nebula.core.messages import Done, Outcome, Ready, Report, Started, Written
from sglang_nebula.core.outbox import Commands, Outbox
from sglang_nebula.core.pages import EMPTY, VALID, PageLedger
from sglang_nebula.core.planning import StagePlanner
from sglang_nebula.core.progress import Progress
from sglang_nebula.core.request import Batch, Request, Ticket
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.core.routing import Router
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

_OF_A_BATCH = (Started, Done, Written)


class Verdict(Struct, gc=False):
    """Its author's result for a live request. Its tokens, if any, are already in `request.tokens`."""

    request: Request
    outcome: Outcome
    proposed: int
    ends_prefill: bool
    goes_on: bool = False  # its token is a pipeline's guess, on which the next has been started


class Scheduler:
    def __init__(self, policy: Policy, pages: PageLedger) -> None:
        self.policy = policy
        self.pages = pages
        self.workers: dict[str, WorkerView] = {}
        self.requests: dict[int, Request] = {}
        self.counters = Counters()
        self._fenced: dict[str, WorkerView] = {}
        self._outbox = Outbox()
        self._governor = Governor(policy, self._outbox, self.counters)
        self._working_set, self._deadlines = self._governor.working_set, self._governor.deadlines
        self._lookaheads = Lookaheads(policy, self._governor.overlap, self._outbox, self.counters)
        self._progress = Progress(pages, policy, self._outbox)
        self._planners = {stage: StagePlanner(stage, pages, policy, self._outbox, self.counters) for stage in Stage}
        self._router = Router(self._planners, self._working_set, policy)

    @property
    def has_batches(self) -> bool:
        return any(worker.batches for workers in (self.workers, self._fenced) for worker in workers.values())

    @property
    def pool_depths(self) -> dict[Stage, int]:
        return {stage: len(planner.pool) + len(planner.own_pool) for stage, planner in self._planners.items()}

    @property
    def wants_prefill(self) -> bool:
        """Whether the targets could run short of prompts. Further requests are better off in the caller's queue."""
        return self._router.prefill_backlog < self.policy.prefill_chunk * len(self._planners[TARGET].workers)

    @property
    def num_parked(self) -> int:
        """Requests that wait for device memory. While any does, only a request of a lower rank gains by admission."""
        return self._working_set.num_parked

    @property
    def wake_at(self) -> float | None:
        """When `plan` will have work, even if nothing has happened by then."""
        time = min(self._deadlines.wake_at, *(planner.wake_at for planner in self._planners.values()))
        return None if time == math.inf else time

    def admit(self, request: Request, now: float) -> None:
        """Start a request, before its prefill or after. The KV of a cached prefix is whatever its pages hold."""
        self.requests[request.epoch] = request
        for stage, lane in request.lanes.items():
            lane.computed = lane.on_host = self.pages.reach(stage, lane.pages, 0, len(lane.tokens) - 1, VALID)
        self._working_set.add(request)
        self._governor.choose_depths([request], now)
        if request.prefilled:
            request.commit([], self.policy)
        self._working_set.recount(request)
        self._router.count_prefill(request)
        self._router.route(request, now)
        self._balance(now)

    def remove(self, epoch: int) -> None:
        """End a request at any point. Its pages may be given to `PageLedger.free` at once."""
        request = self.requests.pop(epoch)
        request.removed = True
        self._working_set.remove(request)
        self._deadlines.forget(request)
        self._router.count_prefill(request)
        self.pages.num_lingering += request.pinned_pages
        for stage, lane in request.lanes.items():
            self._planners[stage].pool_of(request).discard(request)
            if lane.prepared:
                self._outbox.drop(lane.prepared)
        for worker in [worker for worker, resident in request.residents.items() if not resident.pins]:
            worker.evict(request)
            self._outbox.releases[worker].append(epoch)

    def receive(self, worker_id: str, report: Report, now: float) -> list[Verdict]:
        worker = self.workers.get(worker_id)
        batch = worker.batches.get(report.batch) if worker and isinstance(report, _OF_A_BATCH) else None
        match report:
            case Ready() if worker is None:
                self._add_worker(WorkerView(worker_id, report))
            case Started() if batch and batch is batch.worker.prepared and not batch.worker.running:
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
        self._balance(now)
        for request in self._deadlines.expire(now):
            if successor := request.lanes[TARGET].prepared:
                self._progress.revisit(successor)
            self._router.route(request, now)
        # A device that the stages share goes to the one with the longest wait.
        for planner in sorted(self._planners.values(), key=StagePlanner.waiting_since):
            for batch in planner.plan(now, self._working_set):
                self._progress.revisit(*batch.tickets)
        return self.progress()

    def retire(self, worker_id: str, now: float) -> None:
        """Give a worker no further batch."""
        worker = self.workers[worker_id]
        self._planners[worker.stage].retire(worker)
        self._governor.set_pools({stage: planner.workers for stage, planner in self._planners.items()})
        if not self._planners[DRAFT].workers:
            for request in self.requests.values():
                self._router.route(request, now)

    def fence(self, worker_id: str, now: float) -> list[Request]:
        """Go on without a worker, whatever it is doing. Returns the requests that crashed it, to be removed."""
        worker = self.workers[worker_id]
        culprits = blame(worker, self._planners[worker.stage].throttle)
        recalled = recall(worker, self._progress, self._outbox)
        self._free_device(worker)
        for neighbour in worker.neighbours:
            neighbour.neighbours.remove(worker)
        self.retire(worker_id, now)
        self._fenced[worker_id] = self.workers.pop(worker_id)
        for request in recalled:
            self._working_set.recount(request)
            self._router.count_prefill(request)
            self._router.route(request, now)
        return culprits

    def bury(self, worker_id: str) -> None:
        """A fenced worker's process is gone, so the host pages of its batches are safe to use again."""
        worker = self._fenced.pop(worker_id, None)
        for batch in worker.batches.values() if worker else ():
            self.pages.unpin(batch.pins)
            for ticket in batch.tickets:
                self._progress.written(ticket, EMPTY)
                # Whoever holds the missing KV now offers it with its next write-back.
                ticket.lane.offered = 0

    def _free_device(self, worker: WorkerView) -> None:
        self._planners[worker.stage].changed = True
        for neighbour in worker.neighbours:
            self._planners[neighbour.stage].changed = True
            self._progress.revisit(*neighbour.prepared.tickets if neighbour.prepared else ())

    def _add_worker(self, worker: WorkerView) -> None:
        for other in self.workers.values():
            if not set(worker.spec.devices).isdisjoint(other.spec.devices):
                worker.neighbours.append(other)
                other.neighbours.append(worker)
        self.workers[worker.id] = worker
        self._planners[worker.stage].workers.append(worker)
        self._planners[worker.stage].open(worker)
        self._governor.set_pools({stage: planner.workers for stage, planner in self._planners.items()})

    def _balance(self, now: float) -> None:
        for request in self._governor.balance(now):
            for worker in request.residents if request.parked else ():
                worker.outdate(request)
            self._router.count_prefill(request)
            self._router.route(request, now)

    def _started(self, batch: Batch, now: float) -> None:
        worker = batch.worker
        worker.prepared, worker.running = None, batch
        batch.start(now, self.policy)
        self._planners[worker.stage].open(worker)
        for neighbour in worker.neighbours:
            self._planners[neighbour.stage].changed = True
        tickets = [ticket for ticket in batch.tickets if not ticket.dropped]
        if worker.stage is TARGET:
            # Now, because the depth decides which pool plans the request's next step.
            requests = [ticket.request for ticket in tickets if ticket.ends_turn]
            self._governor.choose_depths(requests, now)
            if self.policy.overlap != "off":
                self._governor.choose_overlaps(requests, now)
        for ticket in tickets:
            ticket.lane.prepared, ticket.lane.running = None, ticket
            if ticket.ends_turn:
                ticket.request.in_flight = ticket
            self._router.route(ticket.request, now)

    def _done(self, batch: Batch, report: Done, now: float) -> list[Verdict]:
        worker = batch.worker
        worker.running = None
        self._free_device(worker)
        self._planners[worker.stage].throttle.survived(worker.spec.batch_limit)
        worker.costs.observe_compute(batch.load, report.seconds)
        outcomes = {outcome.epoch: outcome for outcome in report.outcomes}
        verdicts, drafted, writing, is_shared = [], [], [], self.policy.draft_priority is not None
        for ticket in batch.tickets:
            request, ends_turn, prefilled = ticket.request, ticket.ends_turn, ticket.request.prefilled
            outcome = outcomes.get(request.epoch)
            if ticket.write_back and ticket.write_back.pages:
                self._progress.computed(ticket, ticket.write_back, ticket.end + outcome.accepted if outcome else 0)
                writing.append(ticket)
            if outcome is None or request.removed:
                continue
            ticket.lane.running = None
            if worker.stage is request.author:
                verdicts.append(Verdict(request, outcome, len(request.proposals), ends_turn and not prefilled))
            if ends_turn or (request.lookahead and request.lookahead.ticket is ticket):
                self._end_step(ticket, outcome)
                if is_shared:
                    self._deadlines.step_ended(request, worker.stage, now)
                if request.confidences and not request.lookahead:
                    drafted.append(request)
                if (
                    ends_turn
                    and prefilled
                    and (successor := request.lanes[request.turn].prepared)
                    and successor.ends_turn
                ):
                    continue  # the usual case, in which it is in no pool and belongs in none
            if request.prefill_backlog:
                self._router.count_prefill(request)
            self._router.route(request, now)
        self._governor.drafted(drafted)
        written_at = now + worker.costs.write_back_s(sum(len(ticket.written) for ticket in writing))
        for ticket in writing:
            if ticket.written:
                ticket.lane.written_at = written_at
        return verdicts

    def _end_step(self, ticket: Ticket, outcome: Outcome) -> None:
        """A turn or a lookahead has ended."""
        request, accepted, ahead = ticket.request, outcome.accepted, ticket.request.lookahead
        ticket.lane.strikes = 0
        if ahead and ahead.ticket is ticket:
            self._lookaheads.drafted(request, ahead, outcome)
        elif request.turn is not request.author:
            request.in_flight = None
            request.propose(outcome.tokens, outcome.confidences, ticket.resident)
        else:
            request.in_flight = None
            self._governor.judged(request, accepted)
            if not self.policy.restore_full:
                ticket.resident.valid = ticket.end + accepted
                if request.proposer:
                    # A drafter does not compute KV for its last proposal.
                    drafted = min(accepted, max(len(request.proposals) - 1, 0))
                    request.proposer.valid = ticket.end - request.skipped + drafted
            request.commit(outcome.tokens, self.policy)
            request.ends_within = outcome.ends_within
            self._working_set.recount(request)
            if ahead:
                self._lookaheads.judged(request, ahead, accepted)
        if request.lookahead:
            return  # the other of the two is still to come
        if successor := request.lanes[request.turn].prepared:
            self._progress.revisit(successor)
        if (mistaken := request.lanes[TARGET if request.turn is DRAFT else DRAFT].prepared) and mistaken.ends_turn:
            self._outbox.drop(mistaken)

    def _written(self, batch: Batch, report: Written) -> None:
        worker = batch.worker
        del worker.batches[batch.id]
        self.pages.unpin(batch.pins)
        worker.costs.observe_restore(report.restored.num_bytes, report.restored.seconds)
        worker.costs.observe_write_back(report.written_back.num_bytes, report.written_back.seconds)
        self.counters.restored_bytes += report.restored.num_bytes
        self.counters.written_back_bytes += report.written_back.num_bytes
        keeps_kv, released = not self.policy.restore_full, []
        for ticket in batch.tickets:
            self._progress.written(ticket)
            if worker.unpin(ticket.request, keeps_kv and not ticket.request.removed):
                released.append(ticket.request.epoch)
        if released:
            self._outbox.releases[worker] += released
        batch.tickets.clear()  # they refer back to it, and would wait for the garbage collector
        self._planners[worker.stage].changed = True
