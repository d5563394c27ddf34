"""Puts trained heads onto a loaded model."""

import os
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.aux_hidden_states import pack_aux_hidden_states
from sglang.srt.layers.logits_processor import LogitsProcessor

from sglang_nebula.errors import LaunchError
from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.copying import CopyingAdapter
from sglang_nebula.heads.format import Base
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.heads.length import LengthPredictor
from sglang_nebula.heads.storage import check_mark, load_adapter, load_predictor, mark_tokens
from sglang_nebula.kv.streams import upload


def adapter_for(runner: Any, folder: Path) -> Adapter:
    adapter, base, mark = load_adapter(folder)
    _check_weights(runner, folder, base, mark)
    # It was trained in float32, whose range float16 lacks.
    adapter = adapter.to(runner.device, torch.bfloat16 if runner.dtype is torch.bfloat16 else torch.float32)
    if isinstance(adapter, CopyingAdapter) and runner.device == "cpu" and runner.dtype is torch.float32:
        _pack_output_rows(adapter)
    return adapter


def _pack_output_rows(adapter: CopyingAdapter) -> None:
    """Reading them is half of a guess's time on a CPU."""
    from sglang_nebula.compat.cpu import linear, platform, program

    if program.is_supported() and os.environ.get(platform.STOCK_LAYERS) != "1":
        packed = linear.PackedWeight(SimpleNamespace(weight=adapter.output_rows, quant_method=None))
        vars(adapter)["score_vocabulary"] = partial(packed.apply, None)
        del adapter.output_rows


def predictor_for(runner: Any, folder: Path) -> tuple[LengthPredictor, int]:
    """With the number of layers whose output it reads."""
    predictor, base, mark = load_predictor(folder)
    _check_weights(runner, folder, base, mark)
    return predictor.to(runner.device), base.exit_layer


def tap_exit(runner: Any, folder: Path) -> LengthHints:
    """Have every pass of a whole model write hints. Graphs that are captured from now on will too."""
    model, (predictor, exit_layer) = runner.model, predictor_for(runner, folder)
    hints = LengthHints(predictor, runner.max_total_num_tokens + runner.page_size)
    if not hasattr(model, "set_eagle3_layers_to_capture"):
        raise LaunchError(f"--nebula-length-predictor cannot read the hidden states of a {type(model).__name__}")

    model.set_eagle3_layers_to_capture([exit_layer - 1])
    tap_states(model, hints.write)
    return hints


def tap_states(model: Any, take: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Give `take` every pass's hidden states and their slots: those of the captured layers, or else the final ones."""
    processor = next(each for each in model.modules() if isinstance(each, LogitsProcessor))
    names = list(signature(LogitsProcessor.forward).parameters)[1:]

    def before_logits(_: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = dict(zip(names, args, strict=False)) | options
        kinds = given.get("hidden_states_before_norm"), given.pop("aux_hidden_states", None), given["hidden_states"]
        states = pack_aux_hidden_states(next(each for each in kinds if each is not None))
        slots = given["logits_metadata"].out_cache_loc
        take(states[: len(slots)], slots[: len(states)])  # a prefill graph pads
        return tuple(given.pop(name) for name in names[:4]), given

    processor.register_forward_pre_hook(before_logits, with_kwargs=True)


def _check_weights(runner: Any, folder: Path, base: Base, mark: torch.Tensor) -> None:
    tokens = upload(mark_tokens(base), torch.device(runner.device))
    check_mark(folder, base, mark, runner.model.model.embed_tokens(tokens))
