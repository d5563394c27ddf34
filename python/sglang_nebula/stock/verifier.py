"""Our sampler inside a round that SGLang runs.

SGLang takes every request for a greedy one, and so accepts a proposal when it is the argmax of the target's logits.
Between the target's pass and that test, we choose each token and raise its logit above all others. So the text is the
same as with plain steps, whatever the algorithm. A batch that is greedy anyway is left alone.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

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

# It changes a verification's logits, `[requests, nodes, vocab]`, in place.
Steer = Callable[[torch.Tensor, Proposed], None]
# It runs a round, and returns each request's new tokens, padded, and their number.
Round = Callable[[Steer | None], tuple[torch.Tensor, torch.Tensor]]
# By request: its grammar's masks, given its proposals.
Grammars = Mapping[int, Callable[[list[int]], list[bytes]]]


class _Choice(NamedTuple):
    tokens: torch.Tensor
    logits: torch.Tensor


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

        choices: list[_Choice] = []
        steers = bool(grammars) or not sampler.is_greedy
        tokens, counts = run(partial(self._steer, sampler_after, choices.append) if steers else None)
        verdicts, logprobs = torch.cat((tokens.long().clamp(min=0), counts.long()[:, None] - 1), 1), None
        if steers:
            ((chosen, logits),) = choices
            verdicts = torch.cat((_checked(chosen, tokens, counts), verdicts[:, -1:]), 1)
            sampler.commit(verdicts)
            if logprobs := sampler.logprobs(logits, verdicts):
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

    def _steer(
        self,
        sampler_after: Callable[[torch.Tensor], Sampler],
        keep: Callable[[_Choice], None],
        logits: torch.Tensor,
        proposed: Proposed,
    ) -> None:
        top = torch.finfo(logits.dtype).max
        if proposed.first_child is None:
            own, proposals = logits.to(torch.float32, copy=True), proposed.tokens[:, 1:].contiguous()
            tokens = self._model.agree(sampler_after(proposals).sample(own, proposals)[:, :-1])
            logits.scatter_(2, tokens[..., None], top)
        else:
            nodes, tokens, own, is_reached = walk(logits, proposed, sampler_after)
            # A column that is not reached repeats the root's.
            nodes, tokens = map(self._model.agree, (nodes * is_reached, torch.where(is_reached, tokens, tokens[:, :1])))
            logits.index_put_(
                (torch.arange(len(nodes), device=nodes.device)[:, None], nodes, tokens), logits.new_full((), top)
            )
        keep(_Choice(tokens, own))


def _checked(chosen: torch.Tensor, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """An algorithm that accepted by other logits would fail its worker here, and send no wrong token."""
    width = min(chosen.shape[1], tokens.shape[1])
    is_unused = torch.arange(width, device=counts.device) >= counts[:, None]
    agrees = ((chosen[:, :width] == tokens[:, :width]) | is_unused).all() & (counts <= width).all()
    torch._assert_async(agrees, "SGLang has accepted other tokens than the sampler chose")
    return chosen
