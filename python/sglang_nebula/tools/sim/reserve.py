"""A model of SGLang's own rule of admission, with a reserve for the tokens to come."""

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

    def admits(self, newcomer: Outlook, running: Iterable[Outlook], free: int) -> bool:
        reserved = self._ratio * sum(min(each.most_left, self._clip) for each in running)
        return newcomer.length + min(newcomer.most_left, self._clip) <= free - reserved

    def stepped(self) -> None:
        self._ratio = max(self._ratio - (_FIRST_RATIO - _LEAST_RATIO) / _DECAY_STEPS, _LEAST_RATIO)

    def retracted(self, running: Collection[Outlook]) -> None:
        output = sum(each.output for each in running)
        allowed = output + sum(each.most_left for each in running)
        self._ratio = min((output + _STEPS_AFTER_RETRACTION * len(running)) / (allowed + 1), 1.0)
