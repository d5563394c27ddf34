"""What a head adds to the loops of a target and of a drafter."""

from itertools import accumulate, pairwise
from typing import Any

from sglang_nebula.draft.drafter import Drafter
from sglang_nebula.policy.worker.features import SlotTeller
from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.pooled_heads.features import FeatureReader
from sglang_nebula.protocol.routes import ToWorker
from sglang_nebula.protocol.tokens import Tokens, pack
from sglang_nebula.protocol.workers import Configure
from sglang_nebula.target.target import Target


class FeatureTarget(Target):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self._spec.features
        requests = self.policy.holdings.by_lease
        self.policy.drafts.slot_teller = SlotTeller(self._spec.features.name, requests, self._read_slots)

    def _read_slots(self, requests: list[TargetRequest]) -> list[Tokens]:
        replies = [self._replies[each] for each in requests]
        counts = [each.num_slots for each in replies]
        slots = pack(self._model.slots([each.row for each in replies], [0] * len(counts), counts).tolist())
        return [slots[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


class HeadDrafter(Drafter):
    reader: FeatureReader

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        if isinstance(message, Configure):
            self.reader.set_sources(each.features for each in message.workers.values() if each.features)
        super().receive(sender, message, now)
