"""A target's costs when it is split across other devices than it was profiled on. They are estimates.

Work is taken to divide evenly, but for a fixed cost of each layer. Where a profile does not say how deep or wide its
model is, both follow from its weights, at the proportions of today's dense models.
"""

from typing import NamedTuple

from msgspec.structs import replace

from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.profiles.architecture import at_context, bytes_per_slot, kv_copies, slot_bytes
from sglang_nebula.profiles.estimate import ELEMENT_BYTES, LAYER_US, all_reduces_s
from sglang_nebula.profiles.format import Interconnect, ModelProfile, PairProfile, Timings
from sglang_nebula.profiles.hardware import interconnect_of
from sglang_nebula.profiles.scaling import stage_costs
from sglang_nebula.protocol.stage import TARGET

_WIDTH_PER_LAYER = 100
_GUESS_LAYERS = 1.5  # a head and an adapter cost as much as this many
# A stage idles while its next step is scheduled, which SGLang hides only without a pipeline. Measured on ours.
_STEP_S, _ROW_S = 1.1e-3, 32e-6


def with_ranks(pair: PairProfile, ranks: int, link: Interconnect) -> PairProfile:
    """With a target of that size. Its `kv_tokens` are negative if even the weights do not fit."""
    model, (layers, hidden) = pair.target, _layers_and_width(pair.target)
    fixed_s, speed = min(layers * LAYER_US * 1e-6, stage_costs(pair, TARGET).step(1) / 2), ranks / model.devices

    def split(points: Timings, width: int = 1) -> Timings:
        def split_s(tokens: int, seconds: float) -> float:
            if pair.interconnect:
                seconds -= all_reduces_s(layers, hidden, tokens, model.devices, pair.interconnect)
            return max(seconds - fixed_s, 0) / speed + fixed_s + all_reduces_s(layers, hidden, tokens, ranks, link)

        return [(size, 1e3 * split_s(size * width, ms / 1e3)) for size, ms in points]

    copies = kv_copies(model.architecture, ranks) / kv_copies(model.architecture, model.devices)
    target = replace(
        model,
        devices=ranks,
        kv_tokens=_kv_tokens(model, 1, ranks),
        round_ms=split(model.round_ms, pair.depth + 1),
        prefill_ms=split(model.prefill_ms),
        plain_ms=model.plain_ms and split(model.plain_ms),
        context_us_per_token=model.context_us_per_token * copies / speed,
        restore_gb_per_s=model.restore_gb_per_s * speed,
        write_back_gb_per_s=model.write_back_gb_per_s * speed,
    )
    return replace(pair, target=target, interconnect=link, origin="estimated")


class Split(NamedTuple):
    stages: int
    tp_size: int
    interconnect: str | None  # None: the profile's
    # Of the requests, as `at_context` takes them.
    context: int
    attended: float

    def kv_tokens(self, pair: PairProfile) -> int:
        """Negative if even the weights do not fit."""
        return _kv_tokens(pair.target, self.stages, self.tp_size)

    def costs(self, pair: PairProfile, *, guesses: bool) -> Profile:
        """Of one stage: Table 1's T. With `guesses`, of a first stage that makes them."""
        link, (layers, hidden) = interconnect_of(pair, self.interconnect), _layers_and_width(pair.target)
        whole = stage_costs(with_ranks(pair, self.tp_size, link), TARGET)
        whole = at_context(whole, pair, TARGET, self.context, self.attended)
        # Hidden states and residuals, a slice from each rank.
        token_s = 2 * hidden * ELEMENT_BYTES / (link.gb_per_s * 1e9) / self.tp_size

        def split(curve: Curve, share: float, is_step: bool = True) -> Curve:
            seconds = []
            for tokens, whole_s in zip(curve.sizes, curve.seconds, strict=True):
                between_s = link.latency_us * 1e-6 + tokens * token_s + _STEP_S + is_step * tokens * _ROW_S
                seconds.append(share * whole_s + (between_s if self.stages > 1 else 0.0))
            return Curve(curve.sizes, tuple(seconds))

        return replace(
            whole,
            step=split(whole.step, 1 / self.stages + guesses * _GUESS_LAYERS / layers),
            unguessed_step=split(whole.step, 1 / self.stages),
            prefill=split(whole.prefill, 1 / self.stages, is_step=False),
            seconds_per_context_token=whole.seconds_per_context_token / self.stages,
        )


def _layers_and_width(model: ModelProfile) -> tuple[float, float]:
    if model.architecture:
        return model.architecture.layers, model.architecture.hidden
    # A layer has about 12 x width squared weights.
    layers = (model.weight_bytes / ELEMENT_BYTES / 12 / _WIDTH_PER_LAYER**2) ** (1 / 3)
    return layers, layers * _WIDTH_PER_LAYER


def _kv_tokens(model: ModelProfile, stages: int, ranks: int) -> int:
    device_bytes = (model.weight_bytes + model.kv_tokens * slot_bytes(model)) / model.devices
    room = device_bytes * stages * ranks - model.weight_bytes
    return int(room // bytes_per_slot(model.architecture, model.kv_bytes_per_token, ranks))
