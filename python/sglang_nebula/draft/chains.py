"""One round of drafting on the device. It is the same code whether it runs at once or is captured in a graph.

The first pass catches up with each request's tokens. Every *chain* starts from one row of that pass's logits, and has
one row in each later pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sglang_nebula.policy.worker.outcomes import MAX_RANK
from sglang_nebula.sampling.sampler import Sampler
from sglang_nebula.worker.model import Pass


@dataclass(frozen=True)
class ChainDrafter:
    vocab_size: int  # of the tokens that may be proposed
    agree: Callable[[torch.Tensor], torch.Tensor]
    confidences: bool
    # For a head, whose later passes go on from its own hidden states in those rows of the first.
    carry: Callable[[torch.Tensor], None] | None = None

    def __call__(
        self,
        passes: Sequence[Pass],
        sampler: Sampler,
        tokens: torch.Tensor,
        sources: torch.Tensor,
        ranks: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """`[chains, passes]` each: the chains' tokens, and their probabilities if those are wanted.

        `tokens` are those of the first pass. With `ranks`, a chain begins with the draft's choice of that rank.
        """
        chain: list[torch.Tensor] = []
        confidences = []
        for run in passes:
            logits = run(chain[-1]) if chain else run(tokens).index_select(0, sources)
            if self.carry and not chain:
                self.carry(sources)
            if self.vocab_size < logits.shape[1]:
                logits = logits[:, : self.vocab_size]
            chosen = sampler.choose(logits, chain)
            if self.confidences:
                confidences.append(logits.softmax(-1).gather(1, chosen[:, None]))
            if ranks is not None and not chain:
                chosen = _of_rank(logits, chosen[:, None], ranks[:, None])
            chain.append(self.agree(chosen))
        proposals = torch.stack(chain, 1)
        return [proposals, torch.cat(confidences, 1).nan_to_num_()] if confidences else [proposals]


def _of_rank(logits: torch.Tensor, first: torch.Tensor, ranks: torch.Tensor) -> torch.Tensor:
    """After the first, choices are ranked without noise. With it, hits would rise by only a point or two."""
    count = min(MAX_RANK, logits.shape[1] - 1)
    others = logits.scatter_(1, first, -torch.inf).topk(count).indices
    return torch.cat((first, others), 1).gather(1, ranks.clamp(max=count))[:, 0]
