"""A target's work on the device: its passes, and our sampler after them. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch

from sgl_kernel_nebula.sampling import NO_PROPOSAL
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.kv.streams import Stopwatch, download, upload
from sglang_nebula.policy.costs import Load, Profile
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.rounds import PROMISED, Chain
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.sampling.logprobs import LogprobTables
from sglang_nebula.sampling.noise import Shifts
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.sampling.sampler import Processors, Sampler
from sglang_nebula.sampling.transfer import upload_array, upload_arrays
from sglang_nebula.worker.model import Model, Segments, width_for
from sglang_nebula.worker.ranges import marked

# In place of a request's last token, while that is still on the device in the latest verdicts.
UNREAD = -1


class Extras(NamedTuple):
    """What some requests of a batch ask for, by their indices. None of them has proposals."""

    processors: Processors
    hidden: list[int]  # those that return their hidden states


class Rounds(NamedTuple):
    """A batch, by request. A plain step is a round with no proposals."""

    rows: list[int]
    positions: list[int]  # of the first token to be chosen
    last_tokens: list[int]  # the one before it, which has no KV yet
    proposals: list[list[int]]
    masks: dict[int, list[bytes]]  # of grammars, by index
    # If any proposal is `PROMISED`: the drafts on the device, and which of them is each request's.
    promised: tuple[torch.Tensor, list[int]] | None = None
    extras: Extras | None = None
    width: int = 0  # to which all chains are padded, if that is not for the verifier to choose


@dataclass(slots=True)
class Result:
    """Its host tensors are valid once its stopwatch has ended."""

    verdicts: torch.Tensor  # on the device: each column's token, then the number of proposals accepted
    host_verdicts: torch.Tensor
    logprobs: LogprobTables | None
    hints: torch.Tensor | None  # a length predictor's, by request
    stopwatch: Stopwatch
    hidden_states: torch.Tensor | None = None  # for `Extras.hidden`

    def read(self) -> list[list[int]]:
        """It waits for the verdicts."""
        self.stopwatch.seconds()
        return self.host_verdicts.tolist()


class Verifier:
    def __init__(self, model: Model, num_rows: int, hints: LengthHints | None = None) -> None:
        """The model's passes write the `hints`."""
        self._model, self._hints = model, hints
        self._sampling = SamplingRows(num_rows, model.vocab_size, model.device)
        self._newcomers: dict[int, tuple[Sampling, Sequence[int]]] = {}
        self._latest_rows: list[int] = []
        self._latest_verdicts = self._no_proposals = torch.empty((num_rows, 0), dtype=torch.int64, device=model.device)
        self._costs: Profile | None = None
        self._max_padded = 0

    def pad_when_cheaper(self, costs: Profile, max_padded: int) -> None:
        """From now on, chains are padded if `costs` say that it pays, up to the tokens of `max_padded` full ones."""
        self._costs, self._max_padded = costs, max_padded

    def assign(self, row: int, sampling: Sampling, output: Sequence[int]) -> None:
        """It takes effect with the next launch, on that one's stream."""
        self._newcomers[row] = sampling, output

    def release(self, row: int) -> None:
        self._newcomers.pop(row, None)
        self._sampling.release(row)

    @marked("nebula.verify")
    def verify(self, rounds: Rounds) -> Result:
        stopwatch = Stopwatch(self._model.device)
        rows, positions, _, proposals, masks, _, extras, width = rounds
        sampler, starts = self._sampler(rows, positions, masks), [position - 1 for position in positions]
        if width < 2 and not any(proposals):
            slots = self._slots_for_hints(rows, starts, 1)
            logits = self._model.decode(Segments(rows, starts, [1] * len(rows), self._last_tokens(rounds)))[:, None]
            padded = self._no_proposals[: len(rows)]
        else:
            slots = self._slots_for_hints(rows, starts, width or 1 + max(map(len, proposals)))
            logits, padded = self._chain_logits(rounds, starts)
        hidden_states = (
            self._hidden_states(rounds, extras.hidden, logits.shape[1]) if extras and extras.hidden else None
        )
        result = self._judge(sampler, logits, padded, slots, stopwatch, extras)
        result.hidden_states = hidden_states
        self._latest_rows, self._latest_verdicts = rows, result.verdicts
        return result

    @marked("nebula.verify")
    def verify_successor(self, last_positions: list[int], tables: list[list[Chain]]) -> Result:
        """The next round of the latest batch, whose verdicts have not been read. `last_positions` are that batch's.

        Each request's proposals are picked from its table on the device. One that finds none there has only padding.
        """
        model, rows = self._model, self._latest_rows
        depth = max((len(each.tokens) for table in tables for each in table), default=1)
        width = width_for(model, 1 + depth)
        stopwatch = Stopwatch(model.device)
        # Each line is an outcome and its chain. The last of each table is padding, and every outcome matches it.
        lines = np.full((len(rows), 1 + max(map(len, tables)), 1 + width), NO_PROPOSAL, np.int64)
        for own, table in zip(lines, tables, strict=True):
            for line, each in zip(own, table, strict=False):
                line[: 2 + len(each.tokens)] = each.accepted, each.guess, *each.tokens
        options, accepted = upload_array(model.device, lines), self._latest_verdicts[:, -1:]
        last_tokens = self._latest_verdicts.gather(1, accepted)
        matches = ((options[..., 0] == accepted) & (options[..., 1] == last_tokens)) | (options[..., 0] == NO_PROPOSAL)
        picks = matches.int().argmax(1)[:, None, None].expand(-1, 1, width - 1)
        proposals = options[..., 2:].gather(1, picks)[:, 0]
        shifts = Shifts(accepted[:, 0], self._latest_verdicts.shape[1] - 2)

        sampler = self._sampler(rows, [position + 1 for position in last_positions], {}, shifts)
        if (slots := self._slots_for_hints(rows, last_positions, width + shifts.most)) is not None:
            slots = slots.gather(1, accepted + torch.arange(width, device=model.device))
        tokens = torch.cat((last_tokens, proposals.clamp(min=0)), dim=1).view(-1)
        logits = model.verify(Segments(rows, last_positions, [width] * len(rows), tokens), shifts.by_request)
        result = self._judge(sampler, logits, proposals, slots, stopwatch)
        self._latest_verdicts = result.verdicts
        return result

    @marked("nebula.prefill")
    def sample(self, prefill: Callable[[], torch.Tensor], work: Rounds) -> Result:
        """The first token after each segment of a prefill."""
        stopwatch, rows = Stopwatch(self._model.device), work.rows
        sampler = self._sampler(rows, work.positions, work.masks)
        slots = self._slots_for_hints(rows, [position - 1 for position in work.positions], 1)
        return self._judge(sampler, prefill()[:, None], self._no_proposals[: len(rows)], slots, stopwatch, work.extras)

    def rehearse_round(self, rows: list[Row], context: int, depth: int, sampling: Sampling) -> None:
        self._model.map_slots(rows)
        indices, size = [row.index for row in rows], len(rows)
        self._newcomers = dict.fromkeys(indices, (sampling, ()))
        self.verify(Rounds(indices, [context] * size, [0] * size, [[0] * depth] * size, {}))
        for index in indices:
            self.release(index)

    def rehearse_prefill(self, row: Row, num_tokens: int) -> None:
        self._model.map_slots([row])
        self._model.extend(Segments([row.index], [0], [num_tokens], upload([0] * num_tokens, self._model.device)))

    def _sampler(
        self, rows: list[int], positions: list[int], masks: dict[int, list[bytes]], shifts: Shifts | None = None
    ) -> Sampler:
        if self._newcomers:
            params, outputs = zip(*self._newcomers.values(), strict=True)
            self._sampling.assign(list(self._newcomers), list(params), list(outputs))
            self._newcomers.clear()
        return self._sampling.sampler(rows, positions, masks, shifts=shifts)

    def _last_tokens(self, rounds: Rounds) -> torch.Tensor:
        tokens, device = rounds.last_tokens, self._model.device
        if UNREAD not in tokens:
            return upload_array(device, np.array(tokens))
        latest = self._latest_verdicts[:, 0]  # an unread token is always that of a plain step
        if rounds.rows == self._latest_rows and max(tokens) == UNREAD:
            return latest.contiguous()
        index_of = {row: index for index, row in enumerate(self._latest_rows)}
        sources = [index_of[row] if token == UNREAD else 0 for row, token in zip(rounds.rows, tokens, strict=True)]
        known, places = upload([tokens, sources], device)
        return torch.where(known == UNREAD, latest.index_select(0, places), known)

    def _chain_logits(self, rounds: Rounds, starts: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """`[requests, width, vocab]`, and the proposals, padded to one column less."""
        model, rows, widths = self._model, rounds.rows, [1 + len(each) for each in rounds.proposals]
        width = rounds.width or width_for(model, max(widths))
        if not (is_whole := bool(rounds.width) or self._suits_verify_pass(starts, widths, width)):
            width = max(widths)
        is_padded = sum(widths) < width * len(rows)
        padding = [NO_PROPOSAL] * width
        proposals = [each + padding[1 + len(each) :] for each in rounds.proposals] if is_padded else rounds.proposals
        columns = np.empty((len(rows), width), np.int64)
        columns[:, 0] = rounds.last_tokens
        columns[:, 1:] = np.fromiter(chain.from_iterable(proposals), np.int64).reshape(len(rows), -1)
        table = upload_array(model.device, columns)
        if UNREAD in rounds.last_tokens:
            table[:, 0] = self._last_tokens(rounds)
        padded = table[:, 1:]
        if rounds.promised:
            drafts, sources = rounds.promised
            drafts = model.agree(drafts).index_select(0, upload(sources, model.device))[:, : width - 1]
            own = padded[:, : drafts.shape[1]]
            own.copy_(torch.where(own == PROMISED, drafts, own))
        if is_whole:
            tokens = (table.clamp(min=0) if is_padded else table).view(-1)
            return model.verify(Segments(rows, starts, [width] * len(rows), tokens)), padded
        # The pass has only the real tokens. Each padding column repeats its request's last logits.
        counts, firsts = np.array(widths)[:, None], np.array([0, *accumulate(widths[:-1])])[:, None]
        offsets = np.arange(width)
        real, spread = upload_arrays(
            model.device, np.flatnonzero(offsets < counts), firsts + np.minimum(offsets, counts - 1)
        )
        logits = model.decode(Segments(rows, starts, widths, table.take(real)))
        if len(logits) < width * len(rows):
            logits = logits.index_select(0, spread.view(-1))
        return logits.view(len(rows), width, -1), padded

    def _suits_verify_pass(self, starts: list[int], widths: list[int], width: int) -> bool:
        """A verify pass pays for padding, and a decode pass for reading a context once for each token."""
        model, size, num_tokens = self._model, len(widths), sum(widths)
        if num_tokens == width * size or model.has_state:
            return True
        is_captured = size * width <= self._max_padded * model.verify_width
        if self._costs is None or not is_captured or max(starts) + width > model.context_length:
            return False
        padded = Load(size, sum(starts), proposals=(width - 1) * size)
        by_tokens = Load(num_tokens, sum(map(int.__mul__, starts, widths)))
        return self._costs.compute_s(padded) < self._costs.compute_s(by_tokens)

    def _hidden_states(self, rounds: Rounds, indices: list[int], width: int) -> torch.Tensor:
        """Of these requests' first tokens in the latest pass, whether that was padded or not."""
        states = self._model.hidden_states
        assert states is not None
        widths = [1 + len(each) for each in rounds.proposals]
        firsts = [0, *accumulate([width] * len(widths) if len(states) == width * len(widths) else widths)]
        return download(states.index_select(0, upload([firsts[each] for each in indices], states.device)))

    def _slots_for_hints(self, rows: list[int], starts: list[int], width: int) -> torch.Tensor | None:
        """Before the pass, since SGLang may change the table as soon as that has read it."""
        return self._model.slots(rows, starts, [width] * len(rows)).view(-1, width) if self._hints else None

    def _judge(
        self,
        sampler: Sampler,
        logits: torch.Tensor,
        proposals: torch.Tensor,
        slots: torch.Tensor | None,
        stopwatch: Stopwatch,
        extras: Extras | None = None,
    ) -> Result:
        # Ranks that broke a near-tie differently would go different ways.
        verdicts = self._model.agree(sampler.sample(logits, proposals, extras.processors if extras else None))
        if self._model.has_state and proposals.shape[1]:
            self._model.keep_accepted(verdicts[:, -1])
        sampler.commit(verdicts)
        if logprobs := sampler.logprobs(logits, verdicts):
            logprobs.to_host()
        hints = None
        if self._hints and slots is not None:
            hints = download(self._model.agree(self._hints.at(slots.gather(1, verdicts[:, -1:])[:, 0])))
        on_host = download(verdicts)
        stopwatch.stop()
        return Result(verdicts, on_host, logprobs, hints, stopwatch)
