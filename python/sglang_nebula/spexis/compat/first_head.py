"""Gives the first stage the weights that it guesses with. This hook runs before the checkpoint is read."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead


def add_first_head(original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    """The final norm and the head, for a first stage that guesses. They stay NaN if the model does not load them."""
    model, config = original(model_config, load_config, quant_config), model_config.hf_text_config
    decoder = getattr(model, "model", None)
    if decoder is None or not isinstance(getattr(decoder, "norm", None), PPMissingLayer):
        return model
    if (sibling := getattr(decoder.layers[0], "input_layernorm", None)) is None:
        return model
    decoder.norm = type(sibling)(config.hidden_size, eps=sibling.variance_epsilon)
    decoder.norm.weight.data.fill_(float("nan"))
    if isinstance(model.lm_head, PPMissingLayer) and config.tie_word_embeddings:
        model.lm_head = decoder.embed_tokens
    elif isinstance(model.lm_head, PPMissingLayer):
        model.lm_head = ParallelLMHead(
            config.vocab_size, config.hidden_size, quant_config=quant_config, prefix="lm_head"
        )
        if hasattr(model.lm_head, "weight") and model.lm_head.weight.is_floating_point():
            model.lm_head.weight.data.fill_(float("nan"))
    return model
