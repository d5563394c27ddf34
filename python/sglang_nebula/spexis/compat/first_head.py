"""Gives the first stage the model's final norm and head, to guess with."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.runtime_context import get_parallel


def add_first_head(original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    """A hook that runs before the checkpoint is read. The head stays NaN if the model does not load it."""
    model, config = original(model_config, load_config, quant_config), model_config.hf_text_config
    decoder = getattr(model, "model", None)
    if decoder is None or not isinstance(getattr(decoder, "norm", None), PPMissingLayer):
        return model
    if (sibling := getattr(decoder.layers[0], "input_layernorm", None)) is None:
        return model
    decoder.norm = type(sibling)(config.hidden_size, eps=sibling.variance_epsilon)
    if isinstance(model.lm_head, PPMissingLayer) and config.tie_word_embeddings:
        model.lm_head = decoder.embed_tokens
    elif isinstance(model.lm_head, PPMissingLayer):
        model.lm_head = ParallelLMHead(
            config.vocab_size, config.hidden_size, quant_config=quant_config, prefix="lm_head"
        )
        if hasattr(model.lm_head, "weight") and model.lm_head.weight.is_floating_point():
            model.lm_head.weight.data.fill_(float("nan"))
    return model


def copy_final_norm(runner: Any) -> None:
    """From the last stage, as some models load it only there. Every rank calls this."""
    stages, norm = get_parallel().pp_group, getattr(getattr(runner.model, "model", None), "norm", None)
    weight = torch.full((runner.model_config.hidden_size,), torch.nan, dtype=torch.float32, device=runner.device)
    own = getattr(norm, "weight", weight.clone())
    if stages.is_last_rank:
        weight.copy_(own)
    own.data.copy_(stages.broadcast(weight, stages.world_size - 1))
