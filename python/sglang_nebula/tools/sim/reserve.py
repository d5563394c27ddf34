"""A model of SGLang's own rule of admission, which a server applies as well as the length-aware one."""

from collections.abc import Collection, Iterable

from sglang_nebula.policy.forecast import Outlook

_FIRST_RATIO, _LEAST_RATIO, _DECAY_STEPS = 0.7, 0.098, 600
_STEPS_AFTER_RETRACTION = 20


class Reserve:
    """It sets aside all that a newcomer may generate, and a falling share of what running requests still may."""

    def __init__(self, clip: int) -> None:
        """It counts on no request to generate more than `clip` further tokens."""
        self._clip = clip
        self._ratio = _FIRST_RATIO

    def count_admissible(self, waiting: Iterable[Outlook], running: Iterable[Outlook], free: int) -> int:
        room, count = free - self._ratio * sum(min(each.most_left, self._clip) for each in running), 0
        for newcomer in waiting:
            if (room := room - newcomer.length - min(newcomer.most_left, self._clip)) < 0:
                break
            count += 1
        return count

    def stepped(self) -> None:
        self._ratio = max(self._ratio - (_FIRST_RATIO - _LEAST_RATIO) / _DECAY_STEPS, _LEAST_RATIO)

    def retracted(self, running: Collection[Outlook]) -> None:
        output = sum(each.output for each in running)
        allowed = output + sum(each.most_left for each in running)
        self._ratio = min((output + _STEPS_AFTER_RETRACTION * len(running)) / (allowed + 1), 1.0)
