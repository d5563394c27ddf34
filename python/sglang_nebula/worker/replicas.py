"""The mailbox of a target with data-parallel attention. To the rest of the server it is one worker.

Each request belongs to one replica, by its number. All replicas read the mail in every step, at the same time, and
hand what they have to send to the first rank.
"""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

from sglang_nebula.protocol.leases import Grant
from sglang_nebula.protocol.routes import Message, Outbox, ToWorker
from sglang_nebula.protocol.workers import Answer, Heartbeat
from sglang_nebula.worker.mailbox import Mail, Mailbox


class _Turn(NamedTuple):
    """What a replica brings to a step."""

    until: float
    outbox: Outbox
    usage: Heartbeat


class ReplicaMailbox(Mailbox):
    _outbox: Outbox | None = None
    _others: tuple[Heartbeat, ...] = ()

    def send(self, address: str, message: Message) -> None:
        if address == self._address.worker_id:
            super().send(address, message)
        elif not (isinstance(message, Answer) and self._ranks.index):  # a call is for all ranks, and has one answer
            self._outbox = [*(self._outbox or ()), (address, message)]

    def receive(self, until: float, is_done: Callable[[], bool] | None = None) -> tuple[float, Mail]:
        """The first rank can wait for neither another's device nor its copies, so nobody waits while those work."""
        is_busy = self._was_rung() or is_done or self.local or any(each() < math.inf for each in self.copying_since)
        outbox, self._outbox = self._outbox or [], None
        turns = self._ranks.gather(_Turn(0.0 if is_busy else until, outbox, self._totals()))
        self._others = tuple(each.usage for each in turns[1:])
        for address, message in (each for turn in turns for each in turn.outbox):
            super().send(address, message)
        now, mail = super().receive(min(each.until for each in turns))
        return now, [(sender, self._own_part(message, len(turns))) for sender, message in mail]

    def _own_part(self, message: ToWorker, replicas: int) -> ToWorker:
        """What else concerns another replica's lease finds none here, and is dropped."""
        if not isinstance(message, Grant):
            return message
        own = self._ranks.index // self._ranks.replica.count
        leases = [each for each in message.leases if each.request % replicas == own]
        return Grant(leases, [each for each in message.draft_leases if each.request % replicas == own])

    def _was_rung(self) -> bool:
        try:
            return os.eventfd_read(self.doorbell) > 0
        except BlockingIOError:
            return False

    def _totals(self) -> Heartbeat:
        usage, drafter = self._usage, self._draft_usage
        totals = Heartbeat(counters=usage.counters, num_used_slots=usage.num_used_slots, num_parked=usage.num_parked)
        if drafter:
            totals.counters, totals.num_draft_slots = usage.counters + drafter.counters, drafter.num_draft_slots
        return totals

    def _heartbeat(self, now: float, probe: int) -> Heartbeat:
        """Its pools are reported as full as the fullest replica's."""
        heartbeat = super()._heartbeat(now, probe)
        for other in () if self._ranks.index else self._others:
            heartbeat.counters += other.counters
            heartbeat.num_parked += other.num_parked
            heartbeat.num_used_slots = max(heartbeat.num_used_slots, other.num_used_slots)
            heartbeat.num_draft_slots = max(heartbeat.num_draft_slots, other.num_draft_slots)
        return heartbeat
