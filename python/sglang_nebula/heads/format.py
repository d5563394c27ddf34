"""The folder of an adapter or a length predictor: `config.json` and `model.safetensors`.

Users keep these, so every version must stay readable: add a version, never edit one.
"""

import json
from pathlib import Path
from typing import Annotated, ClassVar, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

CONFIG, WEIGHTS = "config.json", "model.safetensors"
CHECKPOINT = "checkpoint.pt"  # only until training ends

Count = Annotated[int, Meta(gt=0, le=1 << 24)]
Share = Annotated[float, Meta(ge=0, le=1)]


class HeadError(ValueError):
    pass


class Base(Struct, frozen=True, forbid_unknown_fields=True):
    """The model that a head was trained on."""

    name: str  # only for messages, as a path differs from machine to machine
    model_type: str
    hidden_size: Count
    layers: Count
    vocab_size: Count
    exit_layer: Count  # the head reads the output of this many layers

    def describe(self) -> str:
        return f"{self.model_type}, {self.layers} layers of {self.hidden_size}, {self.vocab_size} tokens"


class CopyingShape(Struct, frozen=True, forbid_unknown_fields=True):
    vocabulary: Count  # the tokens that the adapter can name without copying them
    key_dim: Count = 128


class AdapterShape(Struct, frozen=True, forbid_unknown_fields=True):
    heads: Count
    head_dim: Count = 128
    window: Count = 256
    copying: CopyingShape | UnsetType = UNSET  # from version 2 on

    @property
    def memory_width(self) -> int:
        """The numbers that it keeps for each token."""
        return 2 * self.head_dim + (2 * self.copying.key_dim if self.copying else 0)


class PredictorShape(Struct, frozen=True, forbid_unknown_fields=True):
    width: Count = 256


class _Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="format"):
    LATEST: ClassVar[int] = 1

    version: int = 1
    base: Base


class AdapterConfig(_Config, frozen=True, kw_only=True, tag="sglang-nebula-adapter"):
    LATEST: ClassVar[int] = 2

    shape: AdapterShape

    def __post_init__(self) -> None:
        if bool(self.shape.copying) != (self.version == 2):
            raise ValueError("`shape.copying` is in version 2, and only there")


class PredictorConfig(_Config, frozen=True, kw_only=True, tag="sglang-nebula-length-predictor"):
    shape: PredictorShape
    # At its cut-offs, by horizon. The forecast of KV use weighs its predictions by them.
    precisions: Annotated[tuple[Share, ...], Meta(min_length=5, max_length=5)]


Config = TypeVar("Config", AdapterConfig, PredictorConfig)


def read_config(folder: Path, kind: type[Config]) -> Config:
    path, wanted = folder / CONFIG, kind.__struct_config__.tag
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise HeadError(f"cannot read {path}: {error.strerror}; `sglang-nebula train` writes one as it ends") from error
    except (ValueError, RecursionError) as error:
        raise HeadError(f"{path} is damaged, as it is not valid JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != wanted:
        raise HeadError(f'{folder} holds the wrong kind of weights: {CONFIG} lacks "format": "{wanted}"')
    version = document.get("version")
    if isinstance(version, int) and version > kind.LATEST:
        raise HeadError(
            f"{path} has version {version}, and this release reads up to {kind.LATEST}; upgrade sglang-nebula"
        )
    try:
        if version not in range(1, kind.LATEST + 1):
            raise msgspec.ValidationError(f"its version is {version!r}")
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise HeadError(f"{path} is damaged: {error}") from error


def check_base(folder: Path, stored: Base, actual: Base) -> None:
    """What configs can tell. Two models of one shape are told apart by `storage.check_mark`."""
    if stored.describe() != actual.describe():
        raise HeadError(
            f"{folder} was trained for {stored.name} ({stored.describe()}), not {actual.name} ({actual.describe()})"
        )
    if stored.exit_layer != actual.exit_layer:
        raise HeadError(
            f"{folder} reads the output of layer {stored.exit_layer}, but the first stage ends at layer "
            f"{actual.exit_layer}: train one with --exit-layer {actual.exit_layer}"
        )
