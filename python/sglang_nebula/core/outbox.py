"""Gathers commands, so that each batch gets one message of a kind however many members it concerns."""

from collections import defaultdict

from sglang_nebula.core.messages import Command, Drop, Input, Prepare, Release, Restore, Span, Work
from sglang_nebula.core.request import Batch, Ticket
from sglang_nebula.core.residency import WorkerView

Commands = list[tuple[str, Command]]  # with the worker's id, in the order in which to send them


class Outbox:
    def __init__(self) -> None:
        self.releases: defaultdict[WorkerView, list[int]] = defaultdict(list)
        self.prepares: dict[WorkerView, Prepare] = {}
        self.restores: defaultdict[Batch, list[Span]] = defaultdict(list)
        self.inputs: defaultdict[Batch, list[Work]] = defaultdict(list)
        self.drops: defaultdict[Batch, list[int]] = defaultdict(list)

    def drop(self, ticket: Ticket) -> None:
        """Take a request out of a prepared batch."""
        ticket.dropped = True
        ticket.lane.prepared = None
        self.drops[ticket.batch].append(ticket.request.epoch)

    def forget(self, worker: WorkerView) -> None:
        """Its successor, under the same id, must get none of its commands."""
        self.releases.pop(worker, None)
        self.prepares.pop(worker, None)
        for gathered in (self.restores, self.inputs, self.drops):
            for batch in [batch for batch in gathered if batch.worker is worker]:
                del gathered[batch]

    def take(self) -> Commands:
        """RELEASE frees the slots that PREPARE takes, and INPUT may start a batch, so the order matters."""
        commands: Commands = []
        if not (self.releases or self.prepares or self.restores or self.drops or self.inputs):
            return commands
        commands += [(worker.id, Release(epochs)) for worker, epochs in self.releases.items()]
        commands += [(worker.id, prepare) for worker, prepare in self.prepares.items()]
        commands += [(batch.worker.id, Restore(batch.id, spans)) for batch, spans in self.restores.items()]
        commands += [(batch.worker.id, Drop(batch.id, epochs)) for batch, epochs in self.drops.items()]
        commands += [(batch.worker.id, Input(batch.id, work)) for batch, work in self.inputs.items()]
        for gathered in (self.releases, self.prepares, self.restores, self.inputs, self.drops):
            gathered.clear()
        return commands
