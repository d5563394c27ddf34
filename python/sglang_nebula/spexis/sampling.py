"""Turns logits into tokens, in the same way for a drafter and a target.

At each position: penalties, minimum length, the grammar mask and bias, all counting the proposals before it;
then temperature, top-k, top-p and min-p; then the argmax with noise that depends only on the seed and the
position. So a request's text does not depend on what was proposed, or on who proposed it.

Tensors are `[requests, width, vocab]`. A column's *offset* is the number of proposals before it.
Nothing here waits for the device.
"""

import torch

from sgl_kernel_nebula.sampling import Noise, noise_key, sample_and_accept
from sglang_nebula.kv.streams import upload
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.worker.sequences import Job


class Sampler:
    """The sampling state of one batch, for offsets below `width`."""

    def __init__(self, jobs: list[Job], width: int, vocab_size: int, device: torch.device) -> None:
        self._penalties = _Penalties(jobs, vocab_size, device)
        self._edits = _Edits(jobs, width, vocab_size, device)
        params = [job.sequence.sampling for job in jobs]
        self._filters = _Filters(params, vocab_size, device)
        self._noisy = any(each.temperature for each in params)
        if self._noisy:
            self._temperatures = upload([each.temperature for each in params], device, torch.float32)
            keys = [
                [noise_key(job.sequence.sampling.seed, job.position + offset) for offset in range(width)]
                for job in jobs
            ]
            self._keys = upload(keys, device)

    def sample(self, logits: torch.Tensor, proposals: torch.Tensor) -> torch.Tensor:
        """Return each column's token, then the number of proposals accepted. Adjusts `logits` in place.

        The last column of `logits` follows all of `proposals`, `[requests, any]`, and the others lead up to it.
        """
        offsets = range(proposals.shape[1] + 1 - logits.shape[1], proposals.shape[1] + 1)
        self._penalties.apply(logits, proposals, offsets)
        self._edits.apply(logits, offsets)
        noise = None
        if self._noisy:
            keys = self._keys[:, offsets.start : offsets.stop]
            noise = Noise(self._temperatures, keys, self._filters.floors(logits))
        return sample_and_accept(logits, proposals[:, offsets.start :], noise)


class _Penalties:
    """Frequency, presence and repetition penalties, over the output so far."""

    def __init__(self, jobs: list[Job], vocab_size: int, device: torch.device) -> None:
        strengths = [
            (params.frequency_penalty, params.presence_penalty, params.repetition_penalty)
            for params in (job.sequence.sampling for job in jobs)
        ]
        rows = [row for row, strength in enumerate(strengths) if strength != (0, 0, 1)]
        self._rows = upload(rows, device) if rows else None
        if not rows:
            return
        self._strengths = upload([strengths[row] for row in rows], device, torch.float32)
        seen = [
            index * vocab_size + token
            for index, job in enumerate(jobs[row] for row in rows)
            for token in job.output
            if token < vocab_size
        ]
        counts = torch.zeros(len(rows) * vocab_size, device=device)
        counts.index_add_(0, upload(seen, device), torch.ones(len(seen), device=device))
        self._counts = counts.view(len(rows), vocab_size)

    def apply(self, logits: torch.Tensor, proposals: torch.Tensor, offsets: range) -> None:
        if self._rows is None:
            return
        frequency, presence, repetition = self._strengths.unsqueeze(-1).unbind(1)
        # Padding counts as token 0, but only in columns whose tokens are thrown away.
        proposals = proposals[self._rows].clamp(min=0)
        for column, offset in enumerate(offsets):
            earlier = proposals[:, :offset]
            counts = self._counts.scatter_add(1, earlier, torch.ones_like(earlier, dtype=torch.float32))
            values = logits[self._rows, column] - frequency * counts - presence * (counts > 0)
            scaled = torch.where(values < 0, values * repetition, values / repetition)
            logits[self._rows, column] = torch.where(counts > 0, scaled, values)


class _Edits:
    """Changes that the host knows in advance: bias, stop tokens held back, and grammar masks."""

    def __init__(self, jobs: list[Job], width: int, vocab_size: int, device: torch.device) -> None:
        self._additions: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self._masks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        mask_bytes = -(-vocab_size // 8)
        for offset in range(width):
            additions = [
                (row, token, value)
                for row, job in enumerate(jobs)
                for token, value in _additions_at(job.sequence.sampling, job.position + offset).items()
                if 0 <= token < vocab_size
            ]
            if additions:
                rows, tokens, values = zip(*additions, strict=True)
                self._additions[offset] = (
                    upload(rows, device),
                    upload(tokens, device),
                    upload(values, device, torch.float32),
                )
            if masks := {row: job.work.masks[offset] for row, job in enumerate(jobs) if job.work.masks[offset:]}:
                packed = bytearray().join(mask[:mask_bytes].ljust(mask_bytes, b"\0") for mask in masks.values())
                bits = torch.frombuffer(packed, dtype=torch.uint8).view(len(masks), mask_bytes)
                bits = bits.pin_memory() if device.type == "cuda" else bits
                self._masks[offset] = upload(list(masks), device), bits.to(device, non_blocking=True)

    def apply(self, logits: torch.Tensor, offsets: range) -> None:
        for column, offset in enumerate(offsets):
            if offset in self._additions:
                rows, tokens, values = self._additions[offset]
                logits[rows, column, tokens] += values
            if offset in self._masks:
                rows, bits = self._masks[offset]
                shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
                allowed = ((bits.unsqueeze(-1) >> shifts) & 1).flatten(1)[:, : logits.shape[-1]]
                logits[rows, column] = logits[rows, column].masked_fill_(allowed == 0, -torch.inf)


def _additions_at(params: Sampling, position: int) -> dict[int, float]:
    additions = dict(params.logit_bias)
    if position - params.prompt_length < params.min_new_tokens:
        additions |= dict.fromkeys(params.stop_tokens, -torch.inf)
    return additions


class _Filters:
    """Top-k, top-p and min-p. Each keeps the logits above some floor, so together they keep the highest one.

    As in SGLang, all three look at the unfiltered distribution. Tokens tied with the last one kept are kept too.
    """

    def __init__(self, params: list[Sampling], vocab_size: int, device: torch.device) -> None:
        rows = [
            row
            for row, each in enumerate(params)
            if each.temperature and (each.top_k is not None or each.top_p < 1 or each.min_p > 0)
        ]
        self._rows = upload(rows, device) if rows else None
        if not rows:
            return
        chosen = [params[row] for row in rows]
        top_ks = [min(each.top_k or vocab_size, vocab_size) for each in chosen]
        # Min-p alone needs only the maximum.
        self._num_ranked = max(
            top_k if each.top_k is not None or each.top_p < 1 else 1 for top_k, each in zip(top_ks, chosen, strict=True)
        )
        # Rounding can take a cumulative sum past 1, which must not cut the tail when top-p is off.
        limits = [
            (each.temperature, top_k, each.top_p if each.top_p < 1 else torch.inf, each.min_p)
            for top_k, each in zip(top_ks, chosen, strict=True)
        ]
        self._limits = upload(limits, device, torch.float32)

    def floors(self, logits: torch.Tensor) -> torch.Tensor:
        floors = torch.full(logits.shape[:2], -torch.inf, device=logits.device)
        if self._rows is None:
            return floors
        temperature, top_k, top_p, min_p = self._limits[:, :, None, None].unbind(1)
        logits = logits[self._rows]
        ranked = logits.topk(self._num_ranked).values
        probs = (ranked / temperature - (logits / temperature).logsumexp(-1, keepdim=True)).exp()
        ranks = torch.arange(self._num_ranked, device=logits.device)
        kept = (ranks < top_k) & ((probs.cumsum(-1) - probs <= top_p) | (ranks == 0))
        by_rank = ranked.masked_fill(~kept, torch.inf).amin(-1, keepdim=True)
        by_rank = torch.where((top_k < logits.shape[-1]) | (top_p < 1), by_rank, -torch.inf)
        by_min_p = ranked[..., :1] + temperature * min_p.log()
        floors[self._rows] = torch.maximum(by_rank, by_min_p).squeeze(-1)
        return floors
