"""A request as the pipeline's scheduler knows it."""

from collections.abc import MutableSequence
from dataclasses import dataclass

from sglang_nebula.policy.forecast import Outlook
from sglang_nebula.protocol.sampling import Sampling


@dataclass(eq=False, slots=True)
class Request:
    """One admission of a request."""

    epoch: int
    tokens: MutableSequence[int]  # committed: the prompt, then the output
    # By position, and the same on every stage. The owner keeps `num_slots_needed` of them. It appends to the list,
    # or replaces the list when the prefix cache has swapped slots.
    slots: list[int]
    max_length: int
    sampling: Sampling
    speculate: bool = True
    rank: int = 0  # a lower one may take the place of a higher

    depth: int = 0  # the most guesses that it may have in flight
    ends_within: int = 0  # the latest predicted bound on the tokens that remain, or 0
    prefilled: bool = False
    removed: bool = False

    @property
    def num_slots_needed(self) -> int:
        """Enough for the committed tokens and the guesses that may follow them."""
        length = len(self.tokens)
        return length + max(min(self.depth, self.max_length - length - 1), 0)

    @property
    def outlook(self) -> Outlook:
        length = len(self.tokens)
        return Outlook(length, length - self.sampling.prompt_length, self.max_length - length, self.ends_within)
