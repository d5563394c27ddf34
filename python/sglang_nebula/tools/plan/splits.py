"""Spexis's cost model: the steady decoding rate of one target on all devices, in each way to split it."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Literal

from msgspec import Struct

from sglang_nebula.policy.costs import Load, Profile
from sglang_nebula.profiles.format import PairProfile
from sglang_nebula.profiles.splitting import Split
from sglang_nebula.spexis.selector import Choice, choices, tokens_per_s
from sglang_nebula.tools.sim.workload import Workload, draw_chance

Method = Literal["TP", "PP", "SP", "selective SP"]
# What is left of the accuracy when the exit comes twice as early: 0.63 of 0.79, as Spexis measured.
_PER_DOUBLING = 0.8
_BINS, _DRAWS_PER_BIN = 32, 128
_PLAIN = Choice(1.0, 0.0)


class Estimate(Struct, frozen=True):
    method: Method
    stages: int
    tp_size: int
    running: int  # requests
    drop_share: float
    tokens_per_s: float
    time_per_token_ms: float


def compare_splits(
    profile: PairProfile,
    devices: int,
    tp_sizes: Sequence[int],
    workload: Workload,
    interconnect: str | None,
    accuracy: float,
    max_time_per_token_ms: float | None = None,
) -> list[Estimate]:
    """The fastest first. `accuracy` is of a guess from half of the layers."""
    context, shape = workload.context, profile.target.architecture
    found: dict[tuple[Method, int], Estimate] = {}
    for tp_size in (each for each in tp_sizes if devices % each == 0):
        split = Split(devices // tp_size, tp_size, interconnect, context, workload.attended)
        most_stages = devices if shape is None else shape.layers if shape.can_pipeline else 1
        if (kv_tokens := split.kv_tokens(profile)) < workload.longest or split.stages > most_stages:
            continue
        most = min(workload.clients or workload.requests, workload.requests, kv_tokens // context)
        for method, options in _methods(split.stages, accuracy):
            costs = split.costs(profile, guesses=method.endswith("SP"))
            for running in (most >> halvings for halvings in range(most.bit_length())):
                rate, choice = max((split_rate(each, running, split.stages, costs, context), each) for each in options)
                token_ms = 1e3 * running / rate
                if token_ms <= (max_time_per_token_ms or token_ms):
                    found[method, tp_size] = Estimate(
                        method, split.stages, tp_size, running, choice.share, rate, token_ms
                    )
                    break
    return sorted(found.values(), key=lambda each: -each.tokens_per_s)


def accuracy_with(stages: int, of_two: float) -> float:
    return of_two * _PER_DOUBLING ** ((stages - 1).bit_length() - 1)


def _methods(stages: int, accuracy: float) -> Iterator[tuple[Method, list[Choice]]]:
    if stages == 1:
        yield "TP", [_PLAIN]
        return
    accuracy = accuracy_with(stages, accuracy)
    yield "PP", [_PLAIN]
    yield "SP", [Choice(0.0, accuracy)]
    rng = Random(0)
    chances = sorted(draw_chance(accuracy, rng) for _ in range(_BINS * _DRAWS_PER_BIN))
    hits = [sum(chances[first : first + _DRAWS_PER_BIN]) for first in range(0, len(chances), _DRAWS_PER_BIN)]
    yield "selective SP", [each for each in choices([_DRAWS_PER_BIN] * _BINS, hits, stages) if 0 < each.share < 1]


def split_rate(choice: Choice, running: int, stages: int, costs: Profile, context: int) -> float:
    def step_s(rows: float) -> float:
        whole = max(round(rows), 1)
        return costs.compute_s(Load(whole, whole * context))

    return tokens_per_s(choice, running, stages, step_s)
