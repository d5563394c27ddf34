"""A profile from model shapes and a data sheet, for hardware that is not at hand.

The dense weights and the experts each take the longer of being read and doing their arithmetic. Each layer adds a fixed
cost and its all-reduces. The constants are assumptions, not measurements, and each estimate lists them.
"""

import math
from typing import NamedTuple

from sglang_nebula.profiles.architecture import bytes_per_slot, kv_copies
from sglang_nebula.profiles.format import (
    FORMAT,
    VERSION,
    Architecture,
    HeadProfile,
    Interconnect,
    ModelProfile,
    PairProfile,
    ProfileError,
)
from sglang_nebula.profiles.hardware import DataSheet
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

_BANDWIDTH_SHARE = 0.8
_ARITHMETIC_SHARE = 0.6
_LINK_SHARE = 0.75
_MEMORY_SHARE = 0.88
LAYER_US = 25  # launches inside a CUDA graph
ELEMENT_BYTES = 2  # of a hidden state
_CONTEXT = 1
_BATCHES = [1 << power for power in range(11)]
_PREFILLS = [1 << power for power in range(4, 14)]


class Shape(NamedTuple):
    model: str
    weight_bytes: int
    kv_bytes_per_token: int
    architecture: Architecture
    head: HeadProfile | None = None


def estimate_profile(
    draft: Shape, target: Shape, gpu: DataSheet, depth: int, target_devices: int, draft_devices: int = 1
) -> PairProfile:
    assumptions = (
        f"Assumed: {_BANDWIDTH_SHARE:.0%} of the memory bandwidth, {_ARITHMETIC_SHARE:.0%} of the arithmetic, "
        f"{_LINK_SHARE:.0%} of the link and {_MEMORY_SHARE:.0%} of the memory are usable; a layer costs {LAYER_US} us; "
        f"a collective takes {gpu.interconnect.latency_us:g} us a doubling, at {gpu.interconnect.gb_per_s:g} GB/s; "
        "tokens choose their experts independently and evenly."
    )
    sheet = (
        f"Data sheet: {gpu.memory_gb:g} GB at {gpu.memory_gb_per_s:g} GB/s, {gpu.tflops:g} TFLOP/s, "
        f"and a link of {gpu.link_gb_per_s:g} GB/s."
    )
    return PairProfile(
        format=FORMAT,
        version=VERSION,
        origin="estimated",
        device="cuda",
        hardware=gpu.name,
        sources=[sheet, assumptions],
        depth=depth,
        context=_CONTEXT,
        draft=estimate_model(DRAFT, draft, gpu, depth, draft_devices),
        head=draft.head,
        target=estimate_model(TARGET, target, gpu, depth, target_devices),
        interconnect=gpu.interconnect,
    )


def round_passes(stage: Stage, head: HeadProfile | None, depth: int) -> tuple[int, int]:
    """The passes of a round, and the tokens that a request has in each."""
    return (1, depth + 1) if stage is TARGET or (head and head.algorithm == "DFLASH") else (depth, 1)


def all_reduces_s(layers: float, hidden: float, tokens: float, ranks: int, link: Interconnect) -> float:
    """Of one pass, which has two in each layer."""
    sent_bytes = 2 * (ranks - 1) / ranks * tokens * hidden * ELEMENT_BYTES
    return 2 * layers * (link.latency_us * 1e-6 * math.log2(ranks) + sent_bytes / (link.gb_per_s * 1e9))


def estimate_model(stage: Stage, shape: Shape, gpu: DataSheet, depth: int, devices: int) -> ModelProfile:
    parts, (passes, width) = shape.architecture, round_passes(stage, shape.head, depth)
    if devices not in parts.splits:
        sizes = ", ".join(map(str, parts.splits))
        raise ProfileError(f"{shape.model} cannot be split over {devices} devices, but only over {sizes}")
    bytes_per_s = devices * gpu.memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE
    operations_per_s = devices * gpu.tflops * 1e12 * _ARITHMETIC_SHARE
    room = devices * gpu.memory_gb * 1e9 * _MEMORY_SHARE - shape.weight_bytes
    if (kv_tokens := int(room // bytes_per_slot(parts, shape.kv_bytes_per_token, devices))) < 1:
        raise ProfileError(
            f"{shape.model} has {shape.weight_bytes / 1e9:.0f} GB of weights, which leave no room for KV on "
            f"{devices} x {gpu.name}; a target can take more devices with --target-devices"
        )

    def pass_ms(tokens: int) -> float:
        read_s, compute_s = shape.weight_bytes / bytes_per_s, 2 * parts.parameters * tokens / operations_per_s
        touched = 1 - (1 - parts.routed_share) ** tokens
        seconds = (1 - parts.expert_share) * max(read_s, compute_s)
        seconds += parts.expert_share * max(touched * read_s, parts.routed_share * compute_s)
        seconds += all_reduces_s(parts.layers, parts.hidden, tokens, devices, gpu.interconnect)
        return max(round((seconds + parts.layers * LAYER_US * 1e-6) * 1e3, 3), 1e-3)

    link_gb_per_s = devices * gpu.link_gb_per_s * _LINK_SHARE
    read_bytes = shape.kv_bytes_per_token * kv_copies(parts, devices)
    return ModelProfile(
        model=shape.model,
        weight_bytes=shape.weight_bytes,
        kv_bytes_per_token=shape.kv_bytes_per_token,
        kv_tokens=kv_tokens,
        devices=devices,
        round_ms=[(size, round(passes * pass_ms(size * width), 3)) for size in _BATCHES],
        prefill_ms=[(tokens, pass_ms(tokens)) for tokens in _PREFILLS],
        context_us_per_token=round(passes * read_bytes / bytes_per_s * 1e6, 6),
        restore_gb_per_s=link_gb_per_s,
        write_back_gb_per_s=link_gb_per_s,
        plain_ms=[(size, pass_ms(size)) for size in range(1, width)]
        if stage is not DRAFT and parts.expert_share
        else None,
        architecture=parts,
    )
