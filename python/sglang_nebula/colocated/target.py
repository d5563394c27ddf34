"""A target that holds a drafter. One step is a whole round: draft, commit the verdicts, and plan the verification."""

from collections.abc import Sequence

from sglang_nebula.colocated.drafter import InnerDrafter
from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.protocol.routes import ToWorker
from sglang_nebula.target.target import Target
from sglang_nebula.target.verifier import Verifier
from sglang_nebula.worker.model import Verdicts
from sglang_nebula.worker.services import Services


class DraftingTarget(Target):
    def __init__(
        self,
        scheduler: TargetScheduler,
        verifier: Verifier,
        services: Services,
        policy: Policy,
        precisions: Sequence[float],
        *,
        name: str,
        drafter: InnerDrafter,
    ) -> None:
        super().__init__(scheduler, verifier, services, policy, precisions)
        self._name, self._drafter = name, drafter
        self._was_idle = False  # in the last step, after which SGLang has done its housekeeping

    @property
    def wake_at(self) -> float:
        return min(super().wake_at, self._drafter.policy.wake_at)

    def step(self) -> bool:
        """Read the last queued drafts and queue the next. Then, in `plan`, commit, draft for the rest, and verify.

        With no request of its own, it keeps SGLang's loop out of the way of other targets' asks.
        """
        is_idle = not (self._replies or self._launches) and self.policy.holdings.is_idle
        if is_idle and self._was_idle and not self._scheduler.has_replicas:
            self._drafter.serve_others()
        self._was_idle = is_idle
        self._read_drafts()
        self._queue_drafts()
        return super().step()

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        super().receive(sender, message, now)
        self._drafter.take(sender, message, now)

    def plan(self, now: float, *, may_compute: bool = True) -> bool:
        """A batch of drafts goes first, whoever has asked, and runs to its end here."""
        drafter = self._drafter
        if self._launches and self._drafts_here(self._launches[0].batch.requests):
            # Their drafts cannot run beside it, and should all be in one batch. The mail has been read meanwhile.
            self._scheduler.commit_now()
        now = max(now, self._usage.free_at)  # the latest time that all ranks have
        self._mailbox.send_all(self.policy.drafts.take())
        self._deliver(now)
        if self._replies:
            # To wait for more asks would idle a device that has other work, or hold up the batch that brings them.
            drafter.policy.queue.expected.clear()
        if drafter.run_batch(now):
            now, self._has_progressed = drafter.usage.free_at, True
            self._deliver(now)
        self._now = now
        return super().plan(now, may_compute=may_compute)

    def _read_drafts(self) -> None:
        """A queued batch of drafts ends just as the verification behind it begins."""
        if self._drafter.finish():
            self._has_progressed = True
            self._deliver(self._drafter.usage.free_at)

    def _queue_drafts(self) -> None:
        now = max(self._now, self._usage.free_at, self._drafter.usage.free_at)
        if asks := self.policy.ask_queued(self._name, now):
            self._mailbox.send_all(self.policy.drafts.take())
            self._deliver(now)
            result = self._launches[0].result
            assert result
            self._drafter.launch_queued(asks, Verdicts(result.verdicts, result.read), now)
            self._deliver(now)

    def _constrained_chains(self, requests: list[TargetRequest]) -> dict[Reply, list[int]]:
        if self._drafter.promised and any(self._replies[each].has_grammar for each in requests):
            self._read_drafts()  # its masks follow the proposals
        return super()._constrained_chains(requests)

    def _plan_rounds(self, requests: list[TargetRequest], now: float, width: int) -> None:
        super()._plan_rounds(requests, now, width)
        if self._drafter.promised:
            (drafts, indices), launch = self._drafter.promised, self._launches[-1]
            sources = [indices.get(each.queued_number or 0, 0) for each in requests]
            launch.work = launch.work._replace(promised=(drafts, sources))

    def _drafts_here(self, requests: list[TargetRequest]) -> bool:
        name = self._name
        return any(each.depth and each.route and each.route.worker == name for each in requests)

    def _deliver(self, now: float) -> None:
        for sender, message in self._mailbox.take_local():
            self.receive(sender, message, now)
