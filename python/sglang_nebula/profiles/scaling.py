"""From timings of whole rounds, as a profile stores them, to the core's costs of single passes."""

from itertools import accumulate

from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.profiles.format import ModelProfile, PairProfile, Timings
from sglang_nebula.protocol.stage import Stage


def model_of(pair: PairProfile, stage: Stage) -> ModelProfile:
    return pair.draft if stage is Stage.DRAFT else pair.target


def stage_costs(pair: PairProfile, stage: Stage, speed: float = 1.0) -> Profile:
    model = model_of(pair, stage)
    rounds, plain, prefill = (
        _curve(each, 1 / speed) for each in (model.round_ms, model.plain_ms or [], model.prefill_ms)
    )
    step, steps = step_curve(stage, pair.depth, rounds, plain)
    return Profile(
        step,
        prefill,
        model.context_us_per_token * 1e-6 / steps / speed,
        model.kv_bytes_per_token,
        model.restore_gb_per_s * 1e9,
        model.write_back_gb_per_s * 1e9,
        pair.context,
        least_steps=pair.depth if stage is Stage.DRAFT and pair.head and pair.head.algorithm == "DFLASH" else 0,
    )


def step_curve(stage: Stage, depth: int, rounds: Curve, plain: Curve) -> tuple[Curve, int]:
    """One pass by its tokens, and the passes in a round. A draft is `depth` narrow ones, a verification a wide one."""
    steps, width = (depth, 1) if stage is Stage.DRAFT else (1, depth + 1)
    points = [(size, seconds) for size, seconds in zip(plain.sizes, plain.seconds, strict=True) if size < width]
    points += [(size * width, seconds / steps) for size, seconds in zip(rounds.sizes, rounds.seconds, strict=True)]
    # Noise must not make a larger pass look cheaper.
    return Curve(tuple(size for size, _ in points), tuple(accumulate((seconds for _, seconds in points), max))), steps


def sm_active(pair: PairProfile, stage: Stage, depth: int) -> Curve | None:
    """The share of SMs that a round keeps active, by requests."""
    points = model_of(pair, stage).sm_active
    size_factor = 1.0 if stage is Stage.DRAFT else (pair.depth + 1) / (depth + 1)
    return _curve(points, 1e3, size_factor) if points else None


def timings(curve: Curve) -> Timings:
    return [(round(size), round(seconds * 1e3, 3)) for size, seconds in zip(curve.sizes, curve.seconds, strict=True)]


def _curve(points: Timings, factor: float, size_factor: float = 1.0) -> Curve:
    return Curve(tuple(size * size_factor for size, _ in points), tuple(ms * factor / 1e3 for _, ms in points))
