"""A profile from model shapes and a data sheet, for hardware that is not at hand.

A pass takes the longer of reading the weights and doing its arithmetic, plus a fixed cost for each layer. The
constants are assumptions, not measurements, and each estimate lists them.
"""

from typing import NamedTuple

from sglang_nebula.profiles.format import FORMAT, HeadProfile, ModelProfile, PairProfile, ProfileError, version_for

_BANDWIDTH_SHARE = 0.8
_ARITHMETIC_SHARE = 0.6
_LINK_SHARE = 0.75
_MEMORY_SHARE = 0.88
LAYER_US = 25  # launches inside a CUDA graph
_ALL_REDUCE_US = 20  # for each layer, across several devices
_CONTEXT = 1
_BATCHES = [1 << power for power in range(11)]
_PREFILLS = [1 << power for power in range(4, 14)]


class DataSheet(NamedTuple):
    name: str
    memory_gb: float
    memory_gb_per_s: float
    tflops: float  # dense, in 16 bits
    link_gb_per_s: float  # each way


DATA_SHEETS = {
    "h100": DataSheet("H100 SXM", 80, 3350, 989, 64),
    "a100": DataSheet("A100 80GB SXM", 80, 2039, 312, 32),
    "rtx4090": DataSheet("RTX 4090", 24, 1008, 165, 32),
}


class Shape(NamedTuple):
    model: str
    layers: int
    parameters: int
    weight_bytes: int
    kv_bytes_per_token: int
    head: HeadProfile | None = None


def estimate_profile(draft: Shape, target: Shape, gpu: DataSheet, depth: int, target_devices: int) -> PairProfile:
    assumptions = (
        f"Assumed: {_BANDWIDTH_SHARE:.0%} of the memory bandwidth, {_ARITHMETIC_SHARE:.0%} of the arithmetic, "
        f"{_LINK_SHARE:.0%} of the link and {_MEMORY_SHARE:.0%} of the memory are usable; "
        f"a layer costs {LAYER_US} us, and {_ALL_REDUCE_US} us more across devices; every token uses every weight."
    )
    sheet = (
        f"Data sheet: {gpu.memory_gb:g} GB at {gpu.memory_gb_per_s:g} GB/s, {gpu.tflops:g} TFLOP/s, "
        f"and a link of {gpu.link_gb_per_s:g} GB/s."
    )
    is_block = draft.head is not None and draft.head.algorithm == "DFLASH"
    return PairProfile(
        format=FORMAT,
        version=version_for(draft.head),
        origin="estimated",
        device="cuda",
        hardware=gpu.name,
        sources=[sheet, assumptions],
        depth=depth,
        context=_CONTEXT,
        draft=_estimate_model(
            draft, gpu, devices=1, passes=1 if is_block else depth, width=depth + 1 if is_block else 1
        ),
        head=draft.head,
        target=_estimate_model(target, gpu, devices=target_devices, passes=1, width=depth + 1),
    )


def _estimate_model(shape: Shape, gpu: DataSheet, *, devices: int, passes: int, width: int) -> ModelProfile:
    bytes_per_s = devices * gpu.memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE
    operations_per_s = devices * gpu.tflops * 1e12 * _ARITHMETIC_SHARE
    fixed_s = shape.layers * (LAYER_US + (_ALL_REDUCE_US if devices > 1 else 0)) * 1e-6
    kv_tokens = int((devices * gpu.memory_gb * 1e9 * _MEMORY_SHARE - shape.weight_bytes) // shape.kv_bytes_per_token)
    if kv_tokens < 1:
        raise ProfileError(
            f"{shape.model} has {shape.weight_bytes / 1e9:.0f} GB of weights, which leave no room for KV on "
            f"{devices} x {gpu.name}; a target can take more devices with --target-devices"
        )

    def pass_ms(tokens: int) -> float:
        seconds = max(shape.weight_bytes / bytes_per_s, 2 * shape.parameters * tokens / operations_per_s)
        return round((seconds + fixed_s) * 1e3, 3)

    link_gb_per_s = devices * gpu.link_gb_per_s * _LINK_SHARE
    return ModelProfile(
        model=shape.model,
        weight_bytes=shape.weight_bytes,
        kv_bytes_per_token=shape.kv_bytes_per_token,
        kv_tokens=kv_tokens,
        devices=devices,
        round_ms=[(size, round(passes * pass_ms(size * width), 3)) for size in _BATCHES],
        prefill_ms=[(tokens, pass_ms(tokens)) for tokens in _PREFILLS],
        context_us_per_token=round(passes * shape.kv_bytes_per_token / bytes_per_s * 1e6, 6),
        restore_gb_per_s=link_gb_per_s,
        write_back_gb_per_s=link_gb_per_s,
    )
