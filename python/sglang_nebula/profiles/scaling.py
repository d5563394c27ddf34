"""From a stored profile to the core's costs, at any depth."""

from sglang_nebula.core.costs import Curve, Profile
from sglang_nebula.core.messages import Stage
from sglang_nebula.profiles.format import ModelProfile, PairProfile, Timings


def model_of(pair: PairProfile, stage: Stage) -> ModelProfile:
    return pair.draft if stage is Stage.DRAFT else pair.target


def stage_costs(pair: PairProfile, stage: Stage, depth: int, speed: float = 1.0) -> Profile:
    """A draft's time grows with its steps, and a target's with the tokens in the pass. Depth 0 is plain decoding."""
    model = model_of(pair, stage)
    steps = depth / pair.depth if stage is Stage.DRAFT else 1.0
    if stage is Stage.DRAFT:
        rounds = _curve(model.round_ms, steps / speed)
    elif depth == 0 and model.plain_ms:
        rounds = _curve(model.plain_ms, 1 / speed)
    else:
        rounds = _curve(model.round_ms, 1 / speed, size_factor=(pair.depth + 1) / (depth + 1))
    return Profile(
        rounds,
        _curve(model.prefill_ms, 1 / speed),
        model.context_us_per_token * 1e-6 * steps / speed,
        model.kv_bytes_per_token,
        model.restore_gb_per_s * 1e9,
        model.write_back_gb_per_s * 1e9,
        pair.context,
    )


def sm_active(pair: PairProfile, stage: Stage, depth: int) -> Curve | None:
    """The share of SMs that a round keeps active, by requests."""
    points = model_of(pair, stage).sm_active
    size_factor = 1.0 if stage is Stage.DRAFT else (pair.depth + 1) / (depth + 1)
    return _curve(points, 1e3, size_factor) if points else None


def timings(curve: Curve) -> Timings:
    return [(round(size), round(seconds * 1e3, 3)) for size, seconds in zip(curve.sizes, curve.seconds, strict=True)]


def _curve(points: Timings, factor: float, size_factor: float = 1.0) -> Curve:
    return Curve(tuple(size * size_factor for size, _ in points), tuple(ms * factor / 1e3 for _, ms in points))
