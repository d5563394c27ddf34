"""Predicted durations: a worker's profile, corrected by what the worker goes on to report."""

import math
from bisect import bisect_left
from functools import cache
from itertools import pairwise

from msgspec import Struct

# The weight of one observation, and how far from the prediction it may count. A single stall moves a
# prediction by a fifth at most, while a lasting change is learnt in a few dozen batches.
_LEARNING_RATE = 0.2
_MAX_SURPRISE = 2.0
# A smaller transfer measures launch latency more than the link.
_MIN_TRANSFER_BYTES = 1 << 20
# A batch is large enough when doubling it would multiply the rate by less than this.
_GAIN_PER_DOUBLING = 1.15
_SMALLEST_LIMIT = 8
# A GPU verifies at these widths, and at its largest. Each takes its own graphs.
_VERIFY_WIDTHS = (2, 3, 4, 6)


def verify_widths(largest: int) -> list[int]:
    return [*(each for each in _VERIFY_WIDTHS if each < largest), largest]


@cache
def padded_width(width: int, largest: int) -> int:
    """The least that holds a chain of that many tokens."""
    return next((each for each in verify_widths(largest) if each >= width), width)


class Curve(Struct, frozen=True):
    """Seconds by size: straight between the points, flat below the first, and proportional past the last."""

    sizes: tuple[float, ...]
    seconds: tuple[float, ...]

    def __call__(self, size: float) -> float:
        above = bisect_left(self.sizes, size)
        if above == 0:
            return self.seconds[0] if size else 0.0
        if above == len(self.sizes):
            return self.seconds[-1] * size / self.sizes[-1]
        share = (size - self.sizes[above - 1]) / (self.sizes[above] - self.sizes[above - 1])
        return self.seconds[above - 1] + share * (self.seconds[above] - self.seconds[above - 1])


class Load(Struct, frozen=True, gc=False):
    """What decides a batch's duration."""

    rounds: int
    context_tokens: int = 0
    prefill_tokens: int = 0
    proposals: int = 0  # that a target judges
    steps: int = 1  # that a drafter takes
    # Of lookaheads: the rows of the first step, and of each later one.
    first_rows: int = 0
    chains: int = 0
    longest: int = 0  # the most proposals of one request, if they differ


class Profile(Struct, frozen=True):
    """One worker's costs."""

    step: Curve  # one decode or verify pass, by its tokens
    prefill: Curve  # by tokens
    seconds_per_context_token: float  # what a step costs for each token past `base_context` a request
    token_bytes: int  # KV of one token
    restore_bytes_per_s: float
    write_back_bytes_per_s: float
    base_context: int = 0
    # On a GPU, the largest. Chains are either padded to a `padded_width`, or read their context once for each token.
    verify_width: int = 0
    round_trip_s: float = 0.0  # to the router's machine, for a message or a copy
    unguessed_step: Curve | None = None  # of a pipeline, when its first stage makes no guesses
    shares_contexts: bool = False  # a drafter reads a context once for all of a request's rows, and not once for each
    least_steps: int = 0  # a head that drafts a whole block takes as long for any depth

    def compute_s(self, load: Load) -> float:
        further_context = max(load.context_tokens - self.base_context * load.rounds, 0)
        context_s, tokens = self.seconds_per_context_token * further_context, load.rounds + load.proposals
        if load.chains:
            first_s, later_s = (
                self._lookahead_step_s(each, tokens, context_s) for each in (load.first_rows, load.chains)
            )
            return first_s + (load.steps - 1) * later_s + self.prefill(load.prefill_tokens)
        width = 1 + (load.longest or -(-load.proposals // load.rounds)) if load.proposals and self.verify_width else 0
        if width and tokens < (padded := load.rounds * padded_width(width, self.verify_width)):
            step_s = min(self.step(padded) + context_s, self.step(tokens) + context_s * tokens / load.rounds)
        else:
            step_s = self.step(tokens) + context_s
        return max(load.steps, self.least_steps) * step_s + self.prefill(load.prefill_tokens)

    def _lookahead_step_s(self, rows: int, requests: int, context_s: float) -> float:
        return self.step(rows) + context_s * (1 if self.shares_contexts else rows / requests)


def choose_batch_limit(step: Curve, width: int, max_batch: int) -> int:
    """The number of requests, of `width` tokens each, past which a batch would add latency and little throughput."""
    for smaller, larger in pairwise(step.sizes):
        gain = (larger / step(larger)) / (smaller / step(smaller))
        if smaller >= _SMALLEST_LIMIT * width and gain < _GAIN_PER_DOUBLING ** math.log2(larger / smaller):
            return min(int(smaller // width), max_batch)
    return min(max(int(step.sizes[-1] // width), _SMALLEST_LIMIT), max_batch)


class CostModel:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        # Observed over profiled time, for loads of about the same size.
        self._corrections: dict[tuple[int, int], float] = {}
        self._overall_correction = 1.0
        self._restore_s_per_byte = 1 / profile.restore_bytes_per_s
        self._write_back_s_per_byte = 1 / profile.write_back_bytes_per_s

    def compute_s(self, load: Load) -> float:
        """Corrected by the measured batches of about this size."""
        return self.profile.compute_s(load) * self._corrections.get(_bucket(load), 1.0)

    def typical_s(self, load: Load) -> float:
        """For comparing loads. A correction by size would go stale, for good, on a size that it makes us avoid."""
        return self.profile.compute_s(load) * self._overall_correction

    def restore_s(self, tokens: float) -> float:
        return tokens * self.profile.token_bytes * self._restore_s_per_byte

    def write_back_s(self, tokens: int) -> float:
        return tokens * self.profile.token_bytes * self._write_back_s_per_byte

    def observe_compute(self, load: Load, seconds: float) -> None:
        if predicted := self.compute_s(load):
            bucket = _bucket(load)
            self._corrections[bucket] = self._corrections.get(bucket, 1.0) * _step(seconds / predicted)
            if not load.prefill_tokens:
                self._overall_correction *= _step(seconds / self.typical_s(load))

    def observe_restore(self, num_bytes: int, seconds: float) -> None:
        if num_bytes >= _MIN_TRANSFER_BYTES and seconds > 0:
            self._restore_s_per_byte *= _step(seconds / num_bytes / self._restore_s_per_byte)

    def observe_write_back(self, num_bytes: int, seconds: float) -> None:
        if num_bytes >= _MIN_TRANSFER_BYTES and seconds > 0:
            self._write_back_s_per_byte *= _step(seconds / num_bytes / self._write_back_s_per_byte)


def _bucket(load: Load) -> tuple[int, int]:
    return (load.chains or load.rounds + load.proposals).bit_length(), load.prefill_tokens.bit_length()


def _step(observed_over_predicted: float) -> float:
    surprise = min(max(observed_over_predicted, 1 / _MAX_SURPRISE), _MAX_SURPRISE)
    return 1 + _LEARNING_RATE * (surprise - 1)
