"""Tells drafters where a target keeps the hidden states that a head reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.protocol.rounds import Asks, FeatureSlots
from sglang_nebula.protocol.tokens import Tokens, pack

# All the slots that these requests have, by position. It may have to wait for the device.
ReadSlots = Callable[[list[TargetRequest]], list[Tokens]]


@dataclass(slots=True)
class _Known:
    slots: Tokens = field(default_factory=pack)
    num_prefilled: int = 0  # of a prompt whose prefill goes on
    draft_lease: int = 0
    num_told: int = 0  # to the drafter that has that lease


class SlotTeller:
    def __init__(self, source: str, requests: Mapping[int, TargetRequest], read_slots: ReadSlots) -> None:
        """`requests` are the target's, by lease."""
        self._source, self._requests, self._read_slots = source, requests, read_slots
        self._known: dict[TargetRequest, _Known] = {}

    def prefilled(self, request: TargetRequest, end: int) -> None:
        """A chunk that stops short of the prompt's end has been committed."""
        self._known.setdefault(request, _Known()).num_prefilled = end

    def forget(self, request: TargetRequest) -> None:
        """It has left, or its prefill has ended. The radix cache may then have swapped its slots for equal ones."""
        self._known.pop(request, None)

    def add_to(self, asks: Asks) -> None:
        rows = []
        for lease, draft_lease in zip(asks.leases, asks.draft_leases, strict=True):
            if request := self._requests.get(lease):
                known = self._known.setdefault(request, _Known())
                rows.append((request, known, draft_lease, max(request.num_kv_tokens, known.num_prefilled)))
        if any(len(known.slots) < end for _, known, _, end in rows):  # for all, so that it seldom happens
            having = list({request: None for request, _, _, end in rows if end})
            for request, slots in zip(having, self._read_slots(having), strict=True):
                self._known[request].slots = slots
        asks.source = self._source
        for _, known, draft_lease, end in rows:
            if draft_lease not in asks.features:
                start = known.num_told if known.draft_lease == draft_lease else 0
                asks.features[draft_lease] = FeatureSlots(start, known.slots[start:end])
                known.draft_lease, known.num_told = draft_lease, end
