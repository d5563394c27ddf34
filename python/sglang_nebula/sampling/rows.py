"""Each request's sampling state. It is written once, when the request gets its row, and then only updated."""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from sgl_kernel_nebula.floors import Filters
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.sampling.adjustments import Adjustment, BatchBiases, BatchMasks, BatchPenalties
from sglang_nebula.sampling.grammar import allows_only
from sglang_nebula.sampling.logprobs import Question
from sglang_nebula.sampling.noise import BatchNoise, Shifts, StaticNoise, noise_keys
from sglang_nebula.sampling.pool import TablePool
from sglang_nebula.sampling.sampler import Sampler
from sglang_nebula.sampling.transfer import Column, upload_arrays

_GREEDY = Sampler()


class SamplingRows:
    """Rows 0 to `num_rows`, inclusive. A row that is not assigned decodes greedily. Unknown token ids are ignored.

    All calls, and those of the samplers, must be on one stream. A sampler is valid until one of its rows is released
    or assigned again. Work that it has queued by then is safe.
    """

    def __init__(self, num_rows: int, vocab_size: int, device: torch.device) -> None:
        size = num_rows + 1
        self._vocab_size = vocab_size
        self._mask_bytes = -(-vocab_size // 8)
        self._device = device
        self._params: dict[int, Sampling] = {}  # of the rows that need more than an argmax

        # The host decides what a batch needs from these, which are by row.
        self._is_noisy = np.zeros(size, np.bool_)
        self._is_filtered = np.zeros(size, np.bool_)
        self._max_kept = np.zeros(size, np.int64)  # as in `Filters`
        self._seeds = np.zeros(size, np.uint64)
        self._min_ends = np.zeros(size, np.int64)  # the first position at which a stop token is allowed

        # The extra last row has no temperature and no filter. Greedy requests read it,
        # so that assigning one writes nothing to the device.
        self._greedy_row = size
        with torch.inference_mode(False):
            self._settings = torch.zeros((size + 1, 7), dtype=torch.float32, device=device)
            self._limits, self._strengths = self._settings[:, :4], self._settings[:, 4:]
            self._limits[:, 1], self._limits[:, 2] = vocab_size, 1.0
        self._counts = TablePool(size, vocab_size, torch.float32, device)
        self._biases = TablePool(size, vocab_size, torch.float32, device)
        self._stop_masks = TablePool(size, self._mask_bytes, torch.uint8, device)

    @property
    def are_all_greedy(self) -> bool:
        return not self._params

    @property
    def has_penalties(self) -> bool:
        return bool(self._params) and self._counts.num_used > 0

    def assign(self, rows: list[int], params: list[Sampling], outputs: list[Sequence[int]]) -> None:
        """Give these distinct rows to new requests, which have `outputs` so far. They need not be released first."""
        if self._params:
            for row in rows:
                self.release(row)
        new = {row: each for row, each in zip(rows, params, strict=True) if not _is_plain(each)}
        if not new:
            return
        self._params |= new
        for row, each in new.items():
            self._describe(row, each)

        seen = {row: tokens for row, each, tokens in zip(rows, params, outputs, strict=True) if each.has_penalties}
        biases = {row: self._known_biases(each) for row, each in new.items() if each.logit_bias}
        stops = {row: each.stop_tokens for row, each in new.items() if each.min_new_tokens and each.stop_tokens}
        count_slots, bias_slots = self._counts.take(seen), self._biases.take(biases)
        new_rows, settings, counted, count_cells, biased, bias_cells, bias_values, masked, bitmasks = upload_arrays(
            self._device,
            np.fromiter(new, np.int64),
            np.array([self._settings_of(each) for each in new.values()], np.float32),
            count_slots,
            self._cells(count_slots, seen.values()),
            bias_slots,
            self._cells(bias_slots, biases.values()),
            np.array([value for each in biases.values() for value in each.values()], np.float32),
            self._stop_masks.take(stops),
            self._bitmasks_without(stops.values()),
        )
        self._settings.index_copy_(0, new_rows, settings)
        if seen:
            self._counts.table.index_fill_(0, counted, 0)
            self._count_cells(count_cells)
        if biases:
            self._biases.table.index_fill_(0, biased, 0).view(-1).index_copy_(0, bias_cells, bias_values)
        if stops:
            self._stop_masks.table.index_copy_(0, masked, bitmasks)

    def release(self, row: int) -> None:
        if self._params.pop(row, None) is not None:
            self._is_noisy[row] = self._is_filtered[row] = False
            for pool in (self._counts, self._biases, self._stop_masks):
                pool.release(row)

    def count(self, rows: list[int], tokens: list[Sequence[int]]) -> None:
        """Count newly committed tokens towards later penalties. `Sampler.commit` does the same on the device."""
        if not self.has_penalties:
            return
        indices, slots = self._counts.find(np.array(rows, np.int64))
        if len(cells := self._cells(slots, [tokens[index] for index in indices.tolist()])):
            self._count_cells(*upload_arrays(self._device, cells))

    def sampler(
        self,
        rows: list[int],
        positions: list[int],
        masks: dict[int, list[bytes]] | None = None,
        assumed: Sequence[Sequence[int]] | None = None,
        shifts: Shifts | None = None,
    ) -> Sampler:
        """For a batch of these rows.

        `positions` are those of the first tokens to be sampled, in the whole requests. `masks` has, by index in the
        batch, a grammar's bitmask for each of the first offsets. `assumed` are the uncommitted tokens just before
        `positions`, which count for penalties in this batch only. `shifts`, on the device, are added to `positions`,
        and then no request may be short of its minimum length.
        """
        edits: list[Adjustment] = []
        if masks and (masks := {index: each for index, each in masks.items() if each}):
            edits.append(BatchMasks.of_grammars(masks, self._mask_bytes, self._device))
        if not self._params or self._params.keys().isdisjoint(rows):
            return Sampler(edits=edits) if edits else _GREEDY
        batch, starts = np.array(rows, np.int64), np.array(positions, np.int64)
        edits = [*self._edits(batch, starts, masks or {}), *edits]
        return Sampler(
            self._penalties(batch, assumed), edits, self._noise(batch, starts, shifts), self._questions(rows)
        )

    def noise_columns(self, rows: list[int], positions: list[int], steps: int) -> tuple[Column, Column] | None:
        """For `static_sampler`, if that can sample these rows: it has noise and filters, but makes no adjustment."""
        batch, starts = np.array(rows, np.int64), np.array(positions, np.int64)
        tables = (self._counts, batch), (self._biases, batch), (self._stop_masks, batch[self._min_ends[batch] > starts])
        if any(len(table.find(own)[0]) for table, own in tables):
            return None
        keys = noise_keys(self._seeds[batch], starts[:, None] + np.arange(steps))
        return np.where(self._is_noisy[batch], batch, self._greedy_row), keys.T

    def static_sampler(self, samplings: torch.Tensor, keys: torch.Tensor) -> Sampler:
        """It reads those columns and the rows' settings when it runs, so it can be captured in a graph."""
        requests = torch.arange(len(samplings), device=self._device)
        filters = Filters(requests, self._limits.index_select(0, samplings), self._vocab_size)
        return Sampler(noise=StaticNoise(filters, keys))

    def _penalties(self, rows: NDArray[np.int64], assumed: Sequence[Sequence[int]] | None) -> BatchPenalties | None:
        requests, _ = self._counts.find(rows)
        if not len(requests):
            return None
        own_assumed = [assumed[index] for index in requests.tolist()] if assumed else []
        return BatchPenalties(self._counts, self._strengths, requests, rows[requests], own_assumed)

    def _edits(
        self, rows: NDArray[np.int64], positions: NDArray[np.int64], masks: dict[int, list[bytes]]
    ) -> list[Adjustment]:
        edits: list[Adjustment] = []
        requests, slots = self._biases.find(rows)
        if len(requests):
            edits.append(BatchBiases(self._biases, requests, slots))
        requests, slots = self._stop_masks.find(rows)
        lacking = (self._min_ends[rows] - positions)[requests]
        for place, index in enumerate(requests.tolist() if masks else ()):
            # A grammar that can only end wins over the minimum length.
            stops = self._params[int(rows[index])].stop_tokens
            for offset, mask in enumerate(masks.get(index, ())):
                if offset < lacking[place] and allows_only(mask, stops, self._vocab_size):
                    lacking[place] = offset
        if (short := lacking > 0).any():
            edits.append(BatchMasks.of_stop_tokens(self._stop_masks, requests[short], slots[short], lacking[short]))
        return edits

    def _noise(self, rows: Column, positions: Column, shifts: Shifts | None) -> BatchNoise | None:
        if not (is_noisy := self._is_noisy[rows]).any():
            return None
        filtered = np.flatnonzero(self._is_filtered[rows])
        sources, requests, filtered_rows = upload_arrays(
            self._device, np.where(is_noisy, rows, self._greedy_row), filtered, rows[filtered]
        )
        filters = None
        if len(filtered):
            max_kept = int(self._max_kept[rows[filtered]].max())
            filters = Filters(requests, self._limits.index_select(0, filtered_rows), max_kept)
        return BatchNoise(self._limits[:, 0].index_select(0, sources), filters, self._seeds[rows], positions, shifts)

    def _questions(self, rows: list[int]) -> list[Question]:
        return [
            Question(index, each.logprobs, each.temperature)
            for index, each in enumerate(map(self._params.get, rows))
            if each is not None and each.logprobs is not None
        ]

    def _describe(self, row: int, params: Sampling) -> None:
        top_k = self._top_k(params)
        is_ranked = top_k < self._vocab_size or params.top_p < 1
        self._is_noisy[row] = params.temperature > 0
        self._is_filtered[row] = params.temperature > 0 and (is_ranked or params.min_p > 0)
        self._max_kept[row] = top_k if is_ranked else 0
        self._seeds[row] = params.seed % 2**64
        self._min_ends[row] = min(params.prompt_length + params.min_new_tokens, 2**62)

    def _settings_of(self, params: Sampling) -> tuple[float, ...]:
        limits = (params.temperature, self._top_k(params), params.top_p, params.min_p)
        return (*limits, params.frequency_penalty, params.presence_penalty, params.repetition_penalty)

    def _top_k(self, params: Sampling) -> int:
        return min(params.top_k or self._vocab_size, self._vocab_size)

    def _known_biases(self, params: Sampling) -> dict[int, float]:
        return {token: value for token, value in params.logit_bias if 0 <= token < self._vocab_size}

    def _bitmasks_without(self, token_lists: Collection[Sequence[int]]) -> NDArray[np.uint8]:
        bitmasks = np.full((len(token_lists), self._mask_bytes), 0xFF, np.uint8)
        for bitmask, tokens in zip(bitmasks, token_lists, strict=True):
            for token in tokens:
                if 0 <= token < self._vocab_size:
                    bitmask[token // 8] &= 0xFF ^ (1 << token % 8)
        return bitmasks

    def _cells(self, slots: NDArray[np.int64], token_lists: Collection[Collection[int]]) -> NDArray[np.int64]:
        """Where each slot's tokens are in a flattened table of `[slots, vocab]`."""
        tokens = np.fromiter(chain.from_iterable(token_lists), np.int64)
        cells = np.repeat(slots * self._vocab_size, np.fromiter(map(len, token_lists), np.int64)) + tokens
        return cells[(tokens >= 0) & (tokens < self._vocab_size)]

    def _count_cells(self, cells: torch.Tensor) -> None:
        self._counts.table.view(-1).index_add_(0, cells, torch.ones_like(cells, dtype=torch.float32))


def _is_plain(params: Sampling) -> bool:
    return not (
        params.temperature
        or params.logit_bias
        or params.min_new_tokens
        or params.logprobs is not None
        or params.has_penalties
    )
