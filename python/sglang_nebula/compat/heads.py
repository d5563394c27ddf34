"""Puts trained heads onto a loaded model."""

from pathlib import Path
from typing import Any

import torch

from sglang_nebula.errors import LaunchError
from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.format import Base
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.heads.storage import check_mark, load_adapter, load_predictor, mark_tokens
from sglang_nebula.kv.streams import upload


def adapter_for(runner: Any, folder: Path) -> Adapter:
    adapter, base, mark = load_adapter(folder)
    _check_weights(runner, folder, base, mark)
    # It was trained in float32, whose range float16 lacks.
    return adapter.to(runner.device, torch.bfloat16 if runner.dtype is torch.bfloat16 else torch.float32)


def hints_for(runner: Any, folder: Path) -> tuple[LengthHints, int]:
    """With the number of layers whose output they are made from."""
    predictor, base, mark = load_predictor(folder)
    _check_weights(runner, folder, base, mark)
    return LengthHints(predictor.to(runner.device), runner.max_total_num_tokens + runner.page_size), base.exit_layer


def tap_exit(runner: Any, folder: Path) -> LengthHints:
    """Have every pass of a whole model write hints. Graphs that are captured from now on will too."""
    model, (hints, exit_layer) = runner.model, hints_for(runner, folder)
    if not hasattr(model, "set_eagle3_layers_to_capture"):
        raise LaunchError(f"--nebula-length-predictor cannot read the hidden states of a {type(model).__name__}")

    def take_states(processor: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        *usual, batch, captured = args
        states = captured if isinstance(captured, torch.Tensor) else captured[0]
        count = min(len(states), len(batch.out_cache_loc))  # a prefill graph pads
        hints.write(states[:count], batch.out_cache_loc[:count])
        return *usual, batch, None

    model.set_eagle3_layers_to_capture([exit_layer - 1])
    model.logits_processor.register_forward_pre_hook(take_states)
    return hints


def _check_weights(runner: Any, folder: Path, base: Base, mark: torch.Tensor) -> None:
    tokens = upload(mark_tokens(base), torch.device(runner.device))
    check_mark(folder, base, mark, runner.model.model.embed_tokens(tokens))
