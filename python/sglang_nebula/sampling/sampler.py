"""Chooses the tokens of one batch.

At each position: penalties, bias, minimum length and the grammar mask, all counting the proposals before it;
then a client's own processor; then temperature, top-k, top-p and min-p; then the argmax with noise that depends only
on the seed and the position. So a request's text does not depend on what was proposed, or on who proposed it.

Logits are `[requests, width, vocab]`. A column's *offset* is the number of proposals before it.
"""

from collections.abc import Callable, Sequence

import torch

from sgl_kernel_nebula.sampling import choose, sample_and_accept
from sglang_nebula.sampling.adjustments import Adjustment, BatchPenalties
from sglang_nebula.sampling.logprobs import LogprobTables, Question
from sglang_nebula.sampling.noise import NoiseSource

# By request, of those that have no proposals: a client's own function of its logits, `[1, vocab]`.
Processors = dict[int, Callable[[torch.Tensor], torch.Tensor]]


class Sampler:
    """Made by `SamplingRows.sampler`. With no arguments it is plain greedy decoding, for any batch."""

    def __init__(
        self,
        penalties: BatchPenalties | None = None,
        edits: Sequence[Adjustment] = (),
        noise: NoiseSource | None = None,
        questions: list[Question] | None = None,
    ) -> None:
        self._penalties = penalties
        self._adjustments = [penalties, *edits] if penalties else edits
        self._noise = noise
        self._questions = questions

    @property
    def is_greedy(self) -> bool:
        """Whether it only takes the argmax of the logits as they are."""
        return not (self._adjustments or self._noise or self._questions)

    def sample(
        self, logits: torch.Tensor, proposals: torch.Tensor, processors: Processors | None = None
    ) -> torch.Tensor:
        """Return the *verdicts*: each column's token, then the number of proposals accepted. Adjusts `logits` in place.

        The last column of `logits` follows all of `proposals`, `[requests, any]`, and the others lead up to it.
        Short chains are padded with NO_PROPOSAL.
        """
        first_offset = proposals.shape[1] + 1 - logits.shape[1]
        for adjustment in self._adjustments:
            adjustment.apply(logits, proposals)
        for index, process in processors.items() if processors else ():
            logits[index, :1] = process(logits[index, :1])
        noise = self._noise.at(logits, first_offset) if self._noise else None
        return sample_and_accept(logits, proposals[:, first_offset:] if first_offset else proposals, noise)

    def choose(self, logits: torch.Tensor, chain: list[torch.Tensor]) -> torch.Tensor:
        """A drafter's next token for each request, after those of `chain`. Adjusts `logits`, `[requests, vocab]`."""
        if not (self._adjustments or self._noise):
            return choose(logits, None)
        column = logits[:, None]
        if self._adjustments:
            proposals = torch.stack(chain, 1) if chain else logits.new_empty((len(logits), 0), dtype=torch.int64)
            for adjustment in self._adjustments:
                adjustment.apply(column, proposals)
        return choose(logits, self._noise.at(column, len(chain)) if self._noise else None)

    def commit(self, verdicts: torch.Tensor) -> None:
        """Count each request's accepted proposals, and the token after them, towards its later penalties."""
        if self._penalties:
            self._penalties.commit(verdicts)

    def logprobs(self, logits: torch.Tensor, verdicts: torch.Tensor) -> LogprobTables | None:
        """From the `logits` that `sample` has adjusted. None if no request asks for any."""
        return LogprobTables(self._questions, logits, verdicts[:, :-1]) if self._questions else None
