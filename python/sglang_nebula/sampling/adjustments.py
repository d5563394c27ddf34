"""What one batch does to its logits before it draws: penalties, biases and masks.

Each covers only the batch's `requests` that need it, and reads the tables that outlive the batch by `slots`.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from sgl_kernel_nebula.masks import apply_masks
from sgl_kernel_nebula.penalties import Penalties, penalize
from sgl_kernel_nebula.sampling import NO_PROPOSAL
from sglang_nebula.sampling.pool import TablePool
from sglang_nebula.sampling.transfer import upload_arrays


class Adjustment(Protocol):
    def apply(self, logits: torch.Tensor, proposals: torch.Tensor) -> None:
        """Change `logits` in place. Their last column follows all of `proposals`."""


class BatchPenalties:
    def __init__(
        self,
        counts: TablePool,
        strengths: torch.Tensor,
        requests: NDArray[np.int64],
        rows: NDArray[np.int64],
        assumed: list[Sequence[int]],
    ) -> None:
        """`strengths` is by row. `rows` and `assumed`, unless it is empty, have an item for each of `requests`."""
        self._counts = counts
        indices, slots, own_rows, self._assumed = upload_arrays(
            strengths.device, requests, counts.slots[rows], rows, pad(assumed, NO_PROPOSAL)
        )
        self._penalties = Penalties(indices, slots, strengths.index_select(0, own_rows))

    def apply(self, logits: torch.Tensor, proposals: torch.Tensor) -> None:
        recent = proposals.index_select(0, self._penalties.requests).long()
        if self._assumed.numel():
            recent = torch.cat([self._assumed, recent], dim=1)
        penalize(logits, self._penalties, self._counts.table, recent)

    def commit(self, verdicts: torch.Tensor) -> None:
        table = self._counts.table
        verdicts = verdicts.index_select(0, self._penalties.requests)
        tokens, accepted = verdicts[:, :-1], verdicts[:, -1:]
        is_committed = torch.arange(tokens.shape[1], device=table.device) <= accepted
        cells = tokens.add(self._penalties.slots[:, None], alpha=table.shape[1])
        table.view(-1).index_add_(0, cells.flatten(), is_committed.flatten().float())


class BatchBiases:
    def __init__(self, biases: TablePool, requests: NDArray[np.int64], slots: NDArray[np.int64]) -> None:
        self._requests, own_slots = upload_arrays(biases.table.device, requests, slots)
        self._biases = biases.table.index_select(0, own_slots).unsqueeze(1)

    def apply(self, logits: torch.Tensor, proposals: torch.Tensor) -> None:
        _, width, vocab_size = logits.shape
        logits.index_add_(0, self._requests, self._biases[..., :vocab_size].expand(-1, width, -1))


class BatchMasks:
    def __init__(self, spans: torch.Tensor, bitmasks: torch.Tensor, num_offsets: int) -> None:
        """No span is longer than `num_offsets`."""
        self._spans = spans
        self._bitmasks = bitmasks
        self._num_offsets = num_offsets

    @classmethod
    def of_grammars(cls, masks: dict[int, list[bytes]], num_bytes: int, device: torch.device) -> "BatchMasks":
        """Each bitmask is cut to `num_bytes`. One that is shorter forbids the tokens that it does not reach."""
        lengths = np.fromiter(map(len, masks.values()), np.int64)
        spans = np.stack([np.fromiter(masks, np.int64), lengths.cumsum() - lengths, np.ones_like(lengths), lengths], 1)
        packed = b"".join(mask[:num_bytes].ljust(num_bytes, b"\0") for mask in chain.from_iterable(masks.values()))
        own_spans, bitmasks = upload_arrays(device, spans, np.frombuffer(packed, np.uint8).reshape(-1, num_bytes))
        return cls(own_spans, bitmasks, int(lengths.max()))

    @classmethod
    def of_stop_tokens(
        cls, bitmasks: TablePool, requests: NDArray[np.int64], slots: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> "BatchMasks":
        """`lengths` are the numbers of tokens that the requests lack of their minimum."""
        (spans,) = upload_arrays(bitmasks.table.device, np.stack([requests, slots, np.zeros_like(slots), lengths], 1))
        return cls(spans, bitmasks.table, int(lengths.max()))

    def apply(self, logits: torch.Tensor, proposals: torch.Tensor) -> None:
        first_offset = proposals.shape[1] + 1 - logits.shape[1]
        if first_offset < self._num_offsets:
            apply_masks(logits, self._spans, self._bitmasks, first_offset)


def pad(lists: Sequence[Sequence[int]], filler: int) -> NDArray[np.int64]:
    """`[len(lists), the longest one's length]`."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    padded = np.full((len(lists), lengths.max(initial=0)), filler, np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.fromiter(chain.from_iterable(lists), np.int64)
    return padded
