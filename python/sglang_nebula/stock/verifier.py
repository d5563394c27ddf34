"""Our sampler inside a round that SGLang runs.

SGLang takes every request for a greedy one, and so accepts a proposal when it is the argmax of the target's logits.
Between the target's pass and that test, we choose each token and raise its logit above all others. So the text is the
same as with plain steps, whatever the algorithm. A batch that is greedy anyway is left alone.
"""

from collections.abc import Callable, Mapping

import torch

from sglang_nebula.kv.streams import Stopwatch, download, upload
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.sampling.noise import Shifts
from sglang_nebula.sampling.sampler import Sampler
from sglang_nebula.stock.trees import Proposed, walk
from sglang_nebula.target.verifier import Result, Rounds, Verifier
from sglang_nebula.worker.model import Segments
from sglang_nebula.worker.ranges import marked

# It changes a verification's logits, `[requests, nodes, vocab]`, in place. With no proposals they are of UNO's draft,
# a pass of the target whose first column gives the token at the root of the verification that follows.
Steer = Callable[[torch.Tensor, Proposed | None], None]
# It runs a round, and returns each request's new tokens, padded, and their number.
Round = Callable[[Steer | None], tuple[torch.Tensor, torch.Tensor]]
# By request: its grammar's masks, given its proposals.
Grammars = Mapping[int, Callable[[list[int]], list[bytes]]]


class _Steering:
    """The `Steer` of one round. It keeps the `tokens` that it has chosen, and the `logits` as it has adjusted them."""

    def __init__(
        self, sampler_after: Callable[[torch.Tensor], Sampler], agree: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self._sampler_after, self._agree = sampler_after, agree
        self._leading: list[torch.Tensor] = []

    def __call__(self, logits: torch.Tensor, proposed: Proposed | None) -> None:
        if proposed is None:
            self._leading = [logits[:, :1].clone()]
            self._raise(
                logits, *self._choose(logits[:, :1], Proposed(logits.new_zeros((len(logits), 1), dtype=torch.int64)))
            )
        elif self._leading:
            nodes, tokens = self._choose(torch.cat((*self._leading, logits), 1), proposed.under_new_root())
            self._raise(logits, nodes[:, 1:] - 1, tokens[:, 1:])
        else:
            self._raise(logits, *self._choose(logits, proposed))

    def _choose(self, logits: torch.Tensor, proposed: Proposed) -> tuple[torch.Tensor, torch.Tensor]:
        """The nodes along the path, and the token after each."""
        if proposed.first_child is None:
            self.logits, proposals = logits.to(torch.float32, copy=True), proposed.tokens[:, 1:].contiguous()
            self.tokens = self._agree(self._sampler_after(proposals).sample(self.logits, proposals)[:, :-1])
            return torch.arange(logits.shape[1], device=logits.device).expand_as(self.tokens), self.tokens
        nodes, tokens, self.logits, is_reached = walk(logits, proposed, self._sampler_after)
        root = len(self._leading)  # a column that is not reached repeats that one's
        nodes, self.tokens = (
            self._agree(torch.where(is_reached, each, each[:, root, None])) for each in (nodes, tokens)
        )
        return nodes, self.tokens

    def _raise(self, logits: torch.Tensor, nodes: torch.Tensor, tokens: torch.Tensor) -> None:
        requests = torch.arange(len(logits), device=logits.device)[:, None]
        logits.index_put_((requests, nodes, tokens), logits.new_full((), torch.finfo(logits.dtype).max))


class StockVerifier(Verifier):
    @marked("nebula.verify")
    def verify_with(self, run: Round, rounds: Rounds, grammars: Grammars, lengths: torch.Tensor | None) -> Result:
        """If the round before has not been read, `lengths` has each request's positions with KV, on the device."""
        stopwatch, shifts = Stopwatch(self._model.device), None
        sampler = self._sampler(rounds.rows, rounds.positions, {})
        if lengths is not None and not sampler.is_greedy:
            known = upload(rounds.positions, lengths.device)
            shifts = Shifts(lengths + 1 - known, self._latest_verdicts.shape[1] - 2)
            sampler = self._sampler(rounds.rows, rounds.positions, {}, shifts)

        def sampler_after(proposals: torch.Tensor) -> Sampler:
            if not grammars:
                return sampler
            chains = proposals.tolist()  # it waits for the device
            masks = {index: masks_of(chains[index]) for index, masks_of in grammars.items()}
            return self._sampler(rounds.rows, rounds.positions, masks)

        steering = _Steering(sampler_after, self._model.agree) if grammars or not sampler.is_greedy else None
        tokens, counts = run(steering)
        verdicts, logprobs = torch.cat((tokens.long().clamp(min=0), counts.long()[:, None] - 1), 1), None
        if steering:
            verdicts = torch.cat((_checked(steering.tokens, tokens, counts), verdicts[:, -1:]), 1)
            sampler.commit(verdicts)
            if logprobs := sampler.logprobs(steering.logits, verdicts):
                logprobs.to_host()
        self._latest_verdicts, on_host = verdicts, download(verdicts)
        stopwatch.stop()
        return Result(verdicts, on_host, logprobs, None, stopwatch)

    def rehearse_round(self, rows: list[Row], context: int, depth: int, sampling: Sampling) -> None:
        """Only SGLang can run a round, so a prefill of as many tokens stands in. Serving corrects the costs."""
        model, size = self._model, len(rows)
        model.map_slots(rows)
        tokens = upload([0] * size * (1 + depth), model.device)
        model.extend(Segments([row.index for row in rows], [context - 1] * size, [1 + depth] * size, tokens))


def _checked(chosen: torch.Tensor, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """An algorithm that accepted by other logits would fail its worker here, and send no wrong token."""
    width = min(chosen.shape[1], tokens.shape[1])
    is_unused = torch.arange(width, device=counts.device) >= counts[:, None]
    agrees = ((chosen[:, :width] == tokens[:, :width]) | is_unused).all() & (counts <= width).all()
    torch._assert_async(agrees, "SGLang has accepted other tokens than the sampler chose")
    return chosen
