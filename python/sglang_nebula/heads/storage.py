"""Reads and writes a head's weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.copying import CopyingAdapter
from sglang_nebula.heads.format import CONFIG, WEIGHTS, AdapterConfig, Base, HeadError, PredictorConfig, read_config
from sglang_nebula.heads.length import LengthPredictor

# A model's *mark* is its embeddings of a few tokens. It survives quantisation and a change of dtype, but not training.
_MARK = "base_mark"
_MARK_TOKENS, _MARK_TOLERANCE = 32, 2.0**-8


def mark_tokens(base: Base) -> list[int]:
    """Early ids are frequent tokens, which any fine-tuning moves."""
    return [min(base.vocab_size, 1024) * index // _MARK_TOKENS for index in range(_MARK_TOKENS)]


def same_mark(stored: torch.Tensor, actual: torch.Tensor) -> bool:
    stored, actual = stored.float().cpu(), actual.float().cpu()
    return stored.shape == actual.shape and bool((stored - actual).norm() <= _MARK_TOLERANCE * stored.norm())


def check_mark(folder: Path, base: Base, stored: torch.Tensor, actual: torch.Tensor) -> None:
    if not same_mark(stored, actual):
        raise HeadError(f"{folder} was trained for {base.name}, and this model has its shape but other weights")


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields the file to write. An interruption leaves `path` as it was."""
    partial = path.with_name(f".{path.name}.partial")
    yield partial
    os.replace(partial, path)


def save_head(folder: Path, config: AdapterConfig | PredictorConfig, head: nn.Module, mark: torch.Tensor) -> None:
    """The config comes last, so a folder that has one is complete."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in (head.state_dict() | {_MARK: mark}).items()}
    with written_whole(folder / WEIGHTS) as path:
        save_file(tensors, path)
    with written_whole(folder / CONFIG) as path:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(config)) + b"\n")


def load_adapter(folder: Path) -> tuple[Adapter, Base, torch.Tensor]:
    """With the model that it is for, and that one's mark."""
    config = read_config(folder, AdapterConfig)
    adapter = (CopyingAdapter if config.shape.copying else Adapter)(config.base.hidden_size, config.shape)
    return adapter, config.base, _load_weights(folder, adapter)


def load_predictor(folder: Path) -> tuple[LengthPredictor, Base, torch.Tensor]:
    config = read_config(folder, PredictorConfig)
    predictor = LengthPredictor(config.base.hidden_size, config.shape)
    return predictor, config.base, _load_weights(folder, predictor)


def _load_weights(folder: Path, head: nn.Module) -> torch.Tensor:
    path = folder / WEIGHTS
    try:
        tensors = load_file(path)
        mark = tensors.pop(_MARK)
        head.load_state_dict(tensors)
    except (OSError, SafetensorError) as error:
        raise HeadError(f"cannot read {path}: {error}") from error
    except (KeyError, RuntimeError) as error:
        raise HeadError(f"{path} does not have the tensors that {CONFIG} describes") from error
    head.eval().requires_grad_(False)
    return mark
