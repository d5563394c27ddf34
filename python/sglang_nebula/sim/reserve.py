"""A model of SGLang's own rule of admission, which a server applies as well as the length-aware one."""

from collections.abc import Collection, Iterable

from sglang_nebula.core.forecast import Outlook

_FIRST_RATIO, _LEAST_OF_IT, _DECAY_STEPS = 0.7, 0.14, 600
_CLIP, _STEPS_AFTER_RETRACTION = 4096, 20


class Reserve:
    """It sets aside all that a newcomer may generate, and a falling share of what running requests still may."""

    def __init__(self, conservativeness: float) -> None:
        self._ratio = min(_FIRST_RATIO * conservativeness, 1.0)
        self._least = _LEAST_OF_IT * self._ratio
        self._decay = (self._ratio - self._least) / _DECAY_STEPS

    def count_admissible(self, waiting: Iterable[Outlook], running: Iterable[Outlook], free: int) -> int:
        room, count = free - self._ratio * sum(min(each.most_left, _CLIP) for each in running), 0
        for newcomer in waiting:
            if (room := room - newcomer.length - min(newcomer.most_left, _CLIP)) < 0:
                break
            count += 1
        return count

    def stepped(self) -> None:
        self._ratio = max(self._ratio - self._decay, self._least)

    def retracted(self, running: Collection[Outlook]) -> None:
        output = sum(each.output for each in running)
        allowed = output + sum(each.most_left for each in running)
        self._ratio = min((output + _STEPS_AFTER_RETRACTION * len(running)) / (allowed + 1), 1.0)
