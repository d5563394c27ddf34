"""The drafter inside a target. It differs from any other in where its passes run, and in sharing a mailbox."""

from collections.abc import Callable

import torch

from sglang_nebula.compat.loading import Scope
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.draft.drafter import Drafter, Pending
from sglang_nebula.draft.model_proposer import ModelProposer, PoolCopier
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.drafter import Job
from sglang_nebula.protocol.leases import Grant
from sglang_nebula.protocol.rounds import QueuedAsk
from sglang_nebula.protocol.routes import ToWorker
from sglang_nebula.protocol.workers import Call, Configure, Flush
from sglang_nebula.worker.model import Verdicts
from sglang_nebula.worker.services import Services


class InnerDrafter(Drafter):
    def __init__(
        self,
        name: str,
        policy: Policy,
        proposer: ModelProposer,
        services: Services,
        scheduler: TargetScheduler,
        scope: Scope,
    ) -> None:
        """`scope` is the draft model's. Its work goes on the stream of the `scheduler`, between the target's."""
        spec, _, mailbox, self._transfers, ranks, self.usage = services
        copier, self._scoped = _Copier(services, scheduler), _Proposer(proposer, scheduler, scope)
        super().__init__(name, policy, spec, self._scoped, copier, mailbox, ranks, self.usage)
        # Of the queued batch in flight: its proposals on the device, and each one's index there, by the ask's number.
        self.promised: tuple[torch.Tensor, dict[int, int]] | None = None

    def take(self, sender: str, message: ToWorker, now: float) -> None:
        """Mail that its target has read."""
        super().receive(sender, message, now)

    def run_batch(self, now: float) -> bool:
        """See to its copies, and run a batch to its end if one is ready. Returns whether one was."""
        self._transfers.collect(now)
        self.move_kv(now)
        if has_batch := self.launch(now):
            self.finish()
        return has_batch

    def launch_queued(self, asks: list[QueuedAsk], verdicts: Verdicts, now: float) -> None:
        """Put the drafts for these asks behind the verification in flight, and promise them."""
        self.move_kv(now)
        if batch := self.policy.queued_batch(asks, now):
            pending, proposals = self._scoped.launch_queued(batch.jobs, verdicts)
            self._running.append((batch, pending))
            numbers = [job.ask.number for job in batch.jobs if job.ask]
            self.promised = None if proposals is None else (proposals, {each: at for at, each in enumerate(numbers)})
            self._mailbox.send_all(self.policy.take())

    def finish(self) -> bool:
        """Wait for its batches, and send their drafts. Returns whether there were any."""
        had_batches, self.promised = bool(self._running), None
        while self._running:
            self.commit()
        return had_batches

    def serve_others(self) -> None:
        """Run as a separate drafter would, until it has no lease or there is mail for its target, which is idle."""
        while self.policy.holdings.by_lease and not self._mailbox.local:
            self.step()
        self.finish()

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        """Mail that it has read itself. From the first that is for the target too, all goes back to the mailbox."""
        is_for_target = isinstance(message, Configure | Flush | Call) or (isinstance(message, Grant) and message.leases)
        if is_for_target or self._mailbox.local:
            self._mailbox.local.append((sender, message))
        else:
            self.take(sender, message, now)


class _Proposer:
    def __init__(self, proposer: ModelProposer, scheduler: TargetScheduler, scope: Scope) -> None:
        self._proposer, self._computing, self._scope = proposer, scheduler.computing, scope

    def launch(self, jobs: list[Job]) -> Pending:
        with self._computing(), self._scope():
            return self._proposer.launch(jobs)

    def launch_queued(self, jobs: list[Job], verdicts: Verdicts) -> tuple[Pending, torch.Tensor | None]:
        with self._computing(), self._scope():
            return self._proposer.launch_queued(jobs, verdicts)


class _Copier(PoolCopier):
    """It changes streams only for a copy, so that a step without one costs nothing on a GPU."""

    def __init__(self, services: Services, scheduler: TargetScheduler) -> None:
        super().__init__(services.transfers, services.model.device, scheduler.compute_stream)
        self._computing = scheduler.computing

    def restore(self, pages: list[int], slots: list[int], on_end: Callable[[float], None]) -> None:
        with self._computing():
            super().restore(pages, slots, on_end)

    def write_back(self, slots: list[int], pages: list[int], on_end: Callable[[float], None]) -> None:
        with self._computing():
            super().write_back(slots, pages, on_end)
