"""Whose batch goes next on a drafter that also serves the draft model's own requests."""


class Priority:
    """Speculation goes first, but not more than `most_in_a_row` batches while own requests wait.

    With 0, whichever side has waited longest goes first.
    """

    def __init__(self, most_in_a_row: int) -> None:
        self._most_in_a_row = most_in_a_row
        self._in_a_row = 0

    def serves_own(
        self,
        own_since: float | None,
        own_s: float,
        draft_since: float | None,
        draft_expected_at: float | None,
        now: float,
    ) -> bool:
        """Whether a batch of own requests, which would take `own_s`, goes next.

        `own_since` and `draft_since` say since when each side has had work ready, and are None if it has none.
        `draft_expected_at` is when the next draft should become ready, and None if none is on its way.
        """
        if own_since is None:
            return False
        if not self._most_in_a_row:
            return draft_since is None or own_since <= draft_since
        if self._in_a_row >= self._most_in_a_row:
            return True
        if draft_since is not None:
            return False
        # A draft that is overdue may never come, so it holds nothing up.
        return draft_expected_at is None or not now < draft_expected_at < now + own_s

    def ran(self, *, own: bool) -> None:
        self._in_a_row = 0 if own else self._in_a_row + 1
