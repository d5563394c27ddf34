"""A model small enough to reason about, whose logits depend on every KV slot of the context."""

from functools import partial
from itertools import accumulate, repeat

import numpy as np
import torch

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.kv.records import PoolRecords, Records, Rows
from sglang_nebula.policy.costs import verify_widths
from sglang_nebula.policy.worker.draft_request import Ask, DraftRequest
from sglang_nebula.policy.worker.drafter import Branch, Job
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.leases import HostKv
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.worker.model import Segments
from support import reference

STATES = 997


def logit_table(vocab_size, seed=0, scale=2.0):
    return torch.randn(STATES, vocab_size, generator=torch.Generator().manual_seed(seed)) * scale


def kv_of(token, position):
    return (token + 1) * (position * 7919 + 13) % 1_000_003


def logits_after(table, tokens):
    return table[sum(kv_of(token, position) for position, token in enumerate(tokens)) % STATES].clone()


def plain_text(table, tokens, params, count):
    """The tokens that follow, chosen one at a time."""
    text = list(tokens)
    for _ in range(count):
        text.append(int(reference.scores(logits_after(table, text), params, text).argmax()))
    return text[len(tokens) :]


class ToyModel:
    """Like a CUDA graph, each pass spoils the logits of the one before."""

    device, page_size, has_state = torch.device("cpu"), 1, False

    def __init__(self, table, num_slots=1024, decode_rows=256, depth=4):
        self.context_length, self.verify_width = 1 << 20, depth + 1
        self.table, self.vocab_size, self.decode_rows = table, table.shape[1], decode_rows
        buffers = [torch.zeros(num_slots, 2, dtype=torch.int64) for _ in range(2)]
        self._k, self._v = (buffer.numpy() for buffer in buffers)
        self._planes, self._slots, self._logits = KVPlanes(buffers), {}, torch.empty(0)
        self.passes, self.num_slots = [], num_slots

    def records(self):
        return PoolRecords(Records([Rows(self._planes)]))

    def describe_row(self, row, adapter, position_offset):
        assert (adapter, position_offset) == (None, 0)

    def map_slots(self, rows):
        self._slots |= {row.index: np.array(row.slots) for row in rows}

    def fork(self, forks, parents):
        for row, parent in zip(forks, parents, strict=True):
            self._slots[row.index] = np.concatenate([self._slots[parent][: row.start], row.slots])

    def prepare(self, decodes, *others):
        def run(rows, positions, tokens):
            return self.decode(Segments(rows.tolist(), positions.tolist(), [1] * len(rows), tokens))

        rows, positions = (np.split(each, np.cumsum(decodes.sizes[:-1], dtype=int)) for each in decodes[:2])
        return list(map(partial, repeat(run), rows, positions)), list(map(torch.from_numpy, others))

    def capture_rounds(self, program):
        return None

    def slots(self, rows, starts, widths):
        spans = zip(rows, starts, widths, strict=True)
        return torch.from_numpy(np.concatenate([self._slots[row][at : at + width] for row, at, width in spans]))

    def agree(self, values):
        return values

    def extend(self, segments):
        states = self._states(segments)
        return self._logits_of("extend", [states[end - 1] for end in accumulate(segments.widths)])

    def decode(self, segments):
        assert len(segments.tokens) <= self.decode_rows
        return self._logits_of("decode", self._states(segments))

    def verify(self, segments, shifts=None):
        if shifts is not None:
            segments = segments._replace(starts=np.add(segments.starts, shifts.tolist()).tolist())
        (width,) = set(segments.widths)
        assert width in verify_widths(self.verify_width)
        assert max(segments.starts) + width <= self.context_length
        return self._logits_of("verify", self._states(segments)).view(len(segments.rows), width, -1)

    def _states(self, segments):
        rows, starts, widths, tokens = segments
        cells = [
            (self._slots[row], position)
            for row, start, width in zip(rows, starts, widths, strict=True)
            for position in range(start, start + width)
        ]
        states = []
        for (slots, position), token in zip(cells, tokens.tolist(), strict=True):
            assert 0 <= token < self.vocab_size
            value, context = kv_of(token, position), slots[: position + 1]
            self._k[slots[position]], self._v[slots[position]] = 2 * value, value
            states.append(int((self._k[context, 0] - self._v[context, 1]).sum()) % STATES)
        return states

    def _logits_of(self, kind, states):
        self.passes.append(kind)
        self._logits.fill_(torch.nan)
        self._logits = self.table[states]
        return self._logits


def row_of(index, room=32):
    return Row(index, list(range(index * room, (index + 1) * room)))


def draft_request(tokens, sampling=None):
    return DraftRequest(0, 0, pack(tokens), HostKv([], 0), 1, sampling=sampling or Sampling())


def job_for(request, *, index=1, start=0, depth=4, assumed=(), room=32):
    """The row has `room` slots of its own, and the KV of `start` tokens."""
    ask = Ask("", 0, 0, pack(assumed), depth, 0.0)
    return Job(request, row_of(index, room), start, (request.tokens + ask.assumed)[start:], ask)


def lookahead_for(request, outcomes, *, index=1, page_size=1, room=32, **options):
    """Each outcome is a number of accepted tokens and a rank. Its fork takes one of the rows after `index`."""
    job, branches = job_for(request, index=index, room=room, **options), []
    for number, (accepted, rank) in enumerate(outcomes, index + 1):
        fork = row_of(number, room)
        fork.start = (len(request.tokens) + accepted) // page_size * page_size
        branches.append(Branch(accepted, rank, fork if rank else None))
    job.branches = branches
    return job


def job(tokens, sampling=None, **options):
    """Of a request that the drafter has not seen."""
    return job_for(draft_request(tokens, sampling), **options)


def drafts_of(proposer, jobs):
    return proposer.launch(jobs).read()[0]
