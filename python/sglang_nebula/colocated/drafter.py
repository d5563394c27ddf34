"""The drafter inside a target. It differs from any other in where its passes run, and in sharing a mailbox."""

from collections.abc import Callable

from sglang_nebula.compat.loading import Scope
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.draft.drafter import Drafter, Pending, Proposer
from sglang_nebula.draft.model_proposer import PoolCopier
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.drafter import Job
from sglang_nebula.protocol.leases import Grant
from sglang_nebula.protocol.routes import ToWorker
from sglang_nebula.protocol.workers import Configure, Flush
from sglang_nebula.worker.services import Services


class InnerDrafter(Drafter):
    def __init__(
        self,
        name: str,
        policy: Policy,
        proposer: Proposer,
        services: Services,
        scheduler: TargetScheduler,
        scope: Scope,
    ) -> None:
        """`scope` is the draft model's. Its work goes on the stream of the `scheduler`, between the target's."""
        spec, _, mailbox, self._transfers, ranks, self.usage = services
        copier, proposer = _Copier(services, scheduler), _Proposer(proposer, scheduler, scope)
        super().__init__(name, policy, spec, proposer, copier, mailbox, ranks, self.usage)

    def take(self, sender: str, message: ToWorker, now: float) -> None:
        """Mail that its target has read."""
        super().receive(sender, message, now)

    def run_batch(self, now: float) -> bool:
        """See to its copies, and run a batch to its end if one is ready. Returns whether one was."""
        self._transfers.collect(now)
        self.move_kv(now)
        if has_batch := self.launch(now):
            self.commit()
        return has_batch

    def serve_others(self) -> None:
        """Run as a separate drafter would, until it has no lease or there is mail for its target, which is idle."""
        while self.policy.holdings.by_lease and not self._mailbox.local:
            self.step()
        while self._running:
            self.commit()

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        """Mail that it has read itself. From the first that is for the target too, all goes back to the mailbox."""
        is_for_target = isinstance(message, Configure | Flush) or (isinstance(message, Grant) and message.leases)
        if is_for_target or self._mailbox.local:
            self._mailbox.local.append((sender, message))
        else:
            self.take(sender, message, now)


class _Proposer:
    def __init__(self, proposer: Proposer, scheduler: TargetScheduler, scope: Scope) -> None:
        self._proposer, self._computing, self._scope = proposer, scheduler.computing, scope

    def launch(self, jobs: list[Job]) -> Pending:
        with self._computing(), self._scope():
            return self._proposer.launch(jobs)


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
