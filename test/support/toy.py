"""A model small enough to reason about, whose logits depend on every KV slot of the context."""

import torch

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.core.messages import Span, Work
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.worker.sequences import Job, Sequence

STATES = 997


def logit_table(vocab_size, seed=0, scale=2.0):
    return torch.randn(STATES, vocab_size, generator=torch.Generator().manual_seed(seed)) * scale


def kv_of(token, position):
    return (token + 1) * (position * 7919 + 13) % 1_000_003


def logits_after(table, tokens):
    return table[sum(kv_of(token, position) for position, token in enumerate(tokens)) % STATES].clone()


class ToyModel:
    device = torch.device("cpu")

    def __init__(self, table, num_slots=1024, decode_rows=1 << 20, depth=4):
        self.context_length, self.verify_width = 1 << 20, depth + 1
        self.table, self.vocab_size, self.decode_rows = table, table.shape[1], decode_rows
        self._buffers = [torch.zeros(num_slots, 2, dtype=torch.int64) for _ in range(2)]
        self._k, self._v = (buffer.numpy() for buffer in self._buffers)
        self.planes = KVPlanes(self._buffers)
        self.passes = []

    def _state(self, sequence, position, token):
        value = kv_of(token, position)
        self._k[sequence.slots[position]], self._v[sequence.slots[position]] = 2 * value, value
        slots = sequence.slots[: position + 1]
        return int((self._k[slots, 0] - self._v[slots, 1]).sum()) % STATES

    def _states(self, segment):
        return [self._state(segment.sequence, segment.start + i, token) for i, token in enumerate(segment.tokens)]

    def agree(self, values):
        return values

    def extend(self, segments, *, score):
        self.passes.append("extend")
        return self.table[[self._states(each)[-1] for each in segments]], [{} for _ in segments]

    def decode(self, sequences, positions, tokens):
        self.passes.append("decode")
        assert len(sequences) <= self.decode_rows
        with torch._C.DisableTorchFunction():
            tokens = tokens.tolist()
        return self.table[[self._state(*row) for row in zip(sequences, positions, tokens, strict=True)]]

    def verify(self, segments):
        self.passes.append("verify")
        rows = [self._states(each) for each in segments]
        width = self.verify_width
        return self.table[torch.tensor([row + [0] * (width - len(row)) for row in rows])]


def job(tokens, sampling=None, *, index=0, trusted=0, depth=0, proposals=(), masks=(), room=32):
    """The job that ends a turn of a request with `room` slots of its own."""
    sequence = Sequence(index, sampling or Sampling(), list(tokens), list(range(index * room, (index + 1) * room)))
    work = Work(index, [], trusted, len(tokens), depth, list(proposals), Span(index, 0, []), list(masks))
    return Job(sequence, work, ends_turn=True)
