"""Whose batch goes next on a drafter that also serves the draft model's own requests."""

# Own requests that have had more than their share are ahead by at most this many of their batches.
_MOST_AHEAD = 16


class Priority:
    """Own requests get `share` of the time if they want it, and the gaps between drafts.

    Otherwise speculation goes first, but not more than `most_in_a_row` batches while own requests wait. With 0,
    whichever side has waited longest goes first.
    """

    def __init__(self, most_in_a_row: int, share: float) -> None:
        self._most_in_a_row, self._share = most_in_a_row, share
        self._in_a_row = 0
        self._owed_s = 0.0  # to own requests
        self._wanted_at: float | None = None  # when they last had work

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
        if self._wanted_at is not None:
            self._owed_s += self._share * (now - self._wanted_at)
        self._wanted_at = None if own_since is None else now
        if own_since is None:
            self._owed_s = min(self._owed_s, 0.0)
            return False
        if self._owed_s > 0:
            return True
        if not self._most_in_a_row:
            return draft_since is None or own_since <= draft_since
        if self._in_a_row >= self._most_in_a_row:
            return True
        if draft_since is not None:
            return False
        # A draft that is overdue may never come, so it holds nothing up.
        return draft_expected_at is None or not now < draft_expected_at < now + own_s

    def ran_own(self, seconds: float) -> None:
        self._in_a_row = 0
        self._owed_s = min(self._owed_s, max(self._owed_s - seconds, -_MOST_AHEAD * seconds))

    def ran_drafts(self) -> None:
        """If own requests were owed time, they could not use it."""
        self._in_a_row += 1
        self._owed_s = min(self._owed_s, 0.0)
