"""A target's costs when it is split across other devices than it was profiled on. They are estimates.

Work is taken to divide evenly, but for a fixed cost of each layer. A profile does not say how deep or wide its
model is, so both follow from its weights, at the proportions of today's dense models.
"""

import math
from typing import NamedTuple

from msgspec.structs import replace

from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.profiles.estimate import LAYER_US
from sglang_nebula.profiles.format import PairProfile
from sglang_nebula.profiles.scaling import stage_costs
from sglang_nebula.protocol.stage import TARGET

_WIDTH_PER_LAYER, _ELEMENT_BYTES = 100, 2
_GUESS_LAYERS = 1.5  # a head and an adapter cost as much as this many
# A stage idles while its next step is scheduled, which SGLang hides only without a pipeline. Measured on ours.
_STEP_S, _ROW_S = 2.2e-3, 55e-6


class Interconnect(NamedTuple):
    gb_per_s: float  # that a collective achieves
    latency_us: float  # of a hop, and of a collective for each doubling of its ranks


INTERCONNECTS = {"nvlink": Interconnect(200, 10), "pcie": Interconnect(8, 20)}


class Split(NamedTuple):
    stages: int
    tp_size: int
    interconnect: str

    def kv_tokens(self, pair: PairProfile) -> int:
        """Negative if even the weights do not fit."""
        model = pair.target
        device_bytes = (model.weight_bytes + model.kv_tokens * model.kv_bytes_per_token) / model.devices
        return int((device_bytes * self.stages * self.tp_size - model.weight_bytes) // model.kv_bytes_per_token)

    def costs(self, pair: PairProfile, *, guesses: bool) -> Profile:
        """Of one stage: Table 1's T. With `guesses`, of a first stage that makes them."""
        whole, link = stage_costs(pair, TARGET), INTERCONNECTS[self.interconnect]
        # A layer has about 12 x width squared weights.
        layers = (pair.target.weight_bytes / _ELEMENT_BYTES / 12 / _WIDTH_PER_LAYER**2) ** (1 / 3)
        token_s = layers * _WIDTH_PER_LAYER * _ELEMENT_BYTES / (link.gb_per_s * 1e9)
        fixed_s = min(layers * LAYER_US * 1e-6, whole.step(1) / 2)
        ranks, latency_s = self.tp_size, link.latency_us * 1e-6

        def split(curve: Curve, share: float, is_step: bool = True) -> Curve:
            seconds = []
            for tokens, whole_s in zip(curve.sizes, curve.seconds, strict=True):
                all_reduce_s = latency_s * math.log2(ranks) + 2 * (ranks - 1) / ranks * tokens * token_s
                layers_s = max(whole_s - fixed_s, 0) * pair.target.devices / ranks + fixed_s + 2 * layers * all_reduce_s
                # Hidden states and residuals, a slice from each rank.
                hop_s = latency_s + 2 * tokens * token_s / ranks if self.stages > 1 else 0.0
                idle_s = _STEP_S + tokens * _ROW_S if is_step and self.stages > 1 else 0.0
                seconds.append(share * layers_s + hop_s + idle_s)
            return Curve(curve.sizes, tuple(seconds))

        return replace(
            whole,
            step=split(whole.step, 1 / self.stages + guesses * _GUESS_LAYERS / layers),
            unguessed_step=split(whole.step, 1 / self.stages),
            prefill=split(whole.prefill, 1 / self.stages, is_step=False),
            seconds_per_context_token=whole.seconds_per_context_token * pair.target.devices / ranks / self.stages,
        )
