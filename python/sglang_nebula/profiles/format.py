"""The profile file. Users keep these, so every version must stay readable: add a version, never edit one."""

import json
import os
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

FORMAT = "sglang-nebula-profile"
VERSION = 2
_SINCE_2 = ("head", "acceptance", "interconnect", "flags")  # and each model's `architecture`

Count = Annotated[int, Meta(gt=0, le=1 << 50)]
Whole = Annotated[int, Meta(ge=0, le=1 << 50)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Share = Annotated[float, Meta(ge=0, le=1)]
Timings = Annotated[list[tuple[Count, Positive]], Meta(min_length=1)]  # (size, milliseconds)


class ProfileError(ValueError):
    pass


class Interconnect(Struct, frozen=True, forbid_unknown_fields=True):
    """Between the GPUs of one worker."""

    gb_per_s: Positive  # that a collective achieves
    latency_us: Positive  # of a hop, and of a collective for each doubling of its ranks


class Architecture(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What it takes to estimate a model on other GPUs, or on another number of them."""

    layers: Count
    hidden: Count
    parameters: Count
    splits: tuple[Count, ...] = (1, 2, 4, 8)  # the numbers of ranks that it can be split over
    kv_heads: Count | None = None  # any further ranks hold copies. Latent attention has one.
    context_length: Count | None = None
    expert_share: Share = 0.0  # of the parameters, those in routed experts
    routed_share: Share = 0.0  # of those experts, the ones that a token uses
    attention_width: Whole = 0  # the products for each pair of tokens, in all layers that keep KV
    window: Whole = 0  # tokens
    window_share: Share = 0.0  # of a token's KV, that in sliding-window layers
    drops_past_window: bool = True  # or else those layers keep what they no longer read
    state_bytes: Whole = 0  # of a request, in linear-attention layers
    can_pipeline: bool = True


class ModelProfile(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One worker of one model."""

    model: str
    weight_bytes: Count
    kv_bytes_per_token: Count
    kv_tokens: Count  # that fit beside the weights
    devices: Count = 1
    round_ms: Timings  # a draft or a verification at the profile's depth and context, by requests
    prefill_ms: Timings  # by tokens
    context_us_per_token: Annotated[float, Meta(ge=0, le=1e12)]  # what each further token adds to a round
    restore_gb_per_s: Positive
    write_back_gb_per_s: Positive
    plain_ms: Timings | None = None  # a plain decoding step, by requests
    sm_active: Annotated[list[tuple[Count, Share]], Meta(min_length=1)] | None = None  # in a round, by requests
    architecture: Architecture | None = None

    def __post_init__(self) -> None:
        for name in ("round_ms", "prefill_ms", "plain_ms", "sm_active"):
            if any(smaller[0] >= larger[0] for smaller, larger in pairwise(getattr(self, name) or ())):
                raise ValueError(f"the sizes in {name} must increase")


class HeadProfile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The draft is a head. Its weights are without the target's embeddings."""

    algorithm: Literal["EAGLE3", "EAGLE", "NEXTN", "DFLASH"]
    feature_bytes: Count  # that it reads of each token


class PairProfile(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    format: str
    version: int
    origin: Literal["measured", "published", "estimated"]
    device: Literal["cuda", "cpu"]
    hardware: str
    sources: list[str]
    depth: Count
    context: Count  # tokens a request, at which rounds were timed
    draft: ModelProfile
    target: ModelProfile
    parallel_workers: Count | None = None  # on a CPU: how many can compute at once at full speed
    head: HeadProfile | None = None
    acceptance: Share | None = None  # measured: of a proposal, given that those before it passed
    interconnect: Interconnect | None = None  # whose all-reduces are part of the timings
    flags: tuple[str, ...] = ()  # of a server, without which it would not load these models in this way

    def describe(self) -> str:
        """Goes with every figure that rests on the profile."""
        origin = "ESTIMATED" if self.origin == "estimated" else self.origin
        return f"{origin} profile of {self.draft.model} drafting for {self.target.model} on {self.hardware}"


def built_in_names() -> list[str]:
    files = resources.files(__package__).iterdir()
    return sorted(file.name.removesuffix(".json") for file in files if file.name.endswith(".json"))


def load_profile(name_or_path: str) -> PairProfile:
    built_in = name_or_path in built_in_names()
    try:
        source = resources.files(__package__) / f"{name_or_path}.json" if built_in else Path(name_or_path)
        # From bytes, `json` detects a byte-order mark and UTF-16, as Windows tools write them.
        document = json.loads(source.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        known = ", ".join(built_in_names())
        raise ProfileError(f"cannot read profile {name_or_path}: {error.strerror} (built in: {known})") from error
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"profile {name_or_path} is damaged, as it is not valid JSON: {error}") from error

    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ProfileError(f'{name_or_path} is not a profile: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ProfileError(
            f"profile {name_or_path} has version {version}, and this release reads up to {VERSION}; "
            "upgrade sglang-nebula"
        )
    try:
        if version not in (1, VERSION) or (version == 1 and document.keys() & _SINCE_2):
            raise msgspec.ValidationError(f"its version is {version!r}")
        return msgspec.convert(document, PairProfile)
    except msgspec.ValidationError as error:
        raise ProfileError(f"profile {name_or_path} is damaged: {error}") from error


def save_profile(profile: PairProfile, path: Path) -> None:
    """An interruption leaves any earlier file whole."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    os.replace(partial, path)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f'"{repeated[0]}" is given twice')
    return dict(pairs)
