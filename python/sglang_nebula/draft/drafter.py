"""A drafter's step, whatever makes its proposals."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.drafter import Draft, DraftBatch, DrafterPolicy, Job
from sglang_nebula.policy.worker.holdings import pages_of
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import AddBlocks, Grant, Revoke
from sglang_nebula.protocol.rounds import Asks
from sglang_nebula.protocol.routes import ROUTER, ToWorker
from sglang_nebula.protocol.workers import Configure, Flush, Ready
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranges import marked
from sglang_nebula.worker.ranks import Ranks


class Pending(NamedTuple):
    """A batch that has been launched."""

    has_ended: Callable[[], bool]
    read: Callable[[], tuple[list[Draft], float]]  # as `DrafterPolicy.commit` takes them. It waits for the end.


class Proposer(Protocol):
    def launch(self, jobs: list[Job]) -> Pending: ...


class Copier(Protocol):
    """Moves the KV of a drafter's pool. Each copy calls `on_end` with the time, from `collect`."""

    @property
    def room(self) -> int:
        """For write-backs, in tokens."""

    def restore(self, pages: list[int], slots: list[int], on_end: Callable[[float], None]) -> None: ...
    def write_back(self, slots: list[int], pages: list[int], on_end: Callable[[float], None]) -> None: ...
    def collect(self, now: float) -> None: ...


class Drafter:
    def __init__(
        self,
        name: str,
        policy: Policy,
        spec: Ready,
        proposer: Proposer,
        copier: Copier,
        mailbox: Mailbox,
        ranks: Ranks,
        usage: Usage,
    ) -> None:
        self.policy = DrafterPolicy(name, policy, spec, usage)
        self._proposer, self._copier, self._mailbox, self._ranks = proposer, copier, mailbox, ranks
        self._running: deque[tuple[DraftBatch, Pending]] = deque()
        self._has_more = False  # requests are ready that the last step's batch had no place for

    def run(self) -> None:
        while True:
            self.step()

    @marked("nebula.draft_step")
    def step(self) -> None:
        """Mail and copies are seen to while the device computes, and the next batch is launched before it ends."""
        has_ended = self._running[0][1].has_ended if self._running else None
        now, mail = self._mailbox.receive(0.0 if self._has_more else self.policy.wake_at, has_ended)
        if has_ended and self._ranks.share(has_ended()):
            self.commit()
        for sender, message in mail:
            self.receive(sender, message, now)
        self._copier.collect(now)
        self.move_kv(now)
        has_launched = self.launch(now)
        if has_launched and self._ranks.share(self._running[0][1].has_ended()):
            self.commit()
            self.move_kv(now)
        self._has_more = has_launched and bool(self.policy.queue.ready)

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        if isinstance(message, Asks | Grant | Revoke | AddBlocks | Configure | Flush):
            self.policy.receive(sender, message, now)

    def move_kv(self, now: float) -> None:
        """Start the copies that are due. The caller collects those that have ended."""
        policy, copier = self.policy, self._copier
        if copies := policy.plan_write_back(now, copier.room):
            slots, pages = list(chain.from_iterable(own for _, own in copies)), pages_of(span for span, _ in copies)
            copier.write_back(slots, pages, policy.holdings.write_back_ended)
        if spans := policy.plan_restores(now):
            pages = [page for request, start, end in spans for page in request.pages_to_read(start, end)]
            slots = [slot for each, start, end in spans if each.copy for slot in each.copy.row.slots[start:end]]
            copier.restore(pages, slots, partial(policy.restored, spans))
        self._report()

    def launch(self, now: float) -> bool:
        if (batch := self.policy.next_batch(now)) is None:
            return False
        self._report()
        self._running.append((batch, self._proposer.launch(batch.jobs)))
        return True

    def commit(self) -> None:
        """It waits for the oldest batch to end."""
        batch, pending = self._running.popleft()
        drafts, seconds = pending.read()
        now, seconds, drafts = self._ranks.share((time.monotonic(), seconds, drafts))
        self.policy.commit(batch, drafts, seconds, now)
        self._mailbox.send_all(self.policy.take())

    def _report(self) -> None:
        if progress := self.policy.holdings.take_progress():
            self._mailbox.send(ROUTER, progress)
