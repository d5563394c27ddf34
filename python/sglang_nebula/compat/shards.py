"""Gives SGLang's pipeline shards the weights that they lack. These hooks run before the checkpoint is read."""

from collections.abc import Callable
from typing import Any

INITIALIZE_MODEL = "model_loader.loader._initialize_model"


def _is_missing(layer: Any) -> bool:
    from sglang.srt.layers.utils import PPMissingLayer

    return isinstance(layer, PPMissingLayer)


def tie_last_head(original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    """With tied embeddings, Llama's last stage takes its head from embeddings that only the first stage has."""
    from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

    model, config = original(model_config, load_config, quant_config), model_config.hf_text_config
    head, decoder = getattr(model, "lm_head", None), getattr(model, "model", None)
    if _is_missing(head) and head is getattr(decoder, "embed_tokens", None) and model.pp_group.is_last_rank:
        model.lm_head = model.model.embed_tokens = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, quant_config=quant_config, prefix="model.embed_tokens"
        )
    return model


def add_first_head(original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    """The final norm and the head, for a first stage that guesses. They stay NaN if the model does not load them."""
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

    model, config = original(model_config, load_config, quant_config), model_config.hf_text_config
    decoder = getattr(model, "model", None)
    if decoder is None or not _is_missing(getattr(decoder, "norm", None)):
        return model
    if (sibling := getattr(decoder.layers[0], "input_layernorm", None)) is None:
        return model
    decoder.norm = type(sibling)(config.hidden_size, eps=sibling.variance_epsilon)
    decoder.norm.weight.data.fill_(float("nan"))
    if _is_missing(model.lm_head) and config.tie_word_embeddings:
        model.lm_head = decoder.embed_tokens
    elif _is_missing(model.lm_head):
        model.lm_head = ParallelLMHead(
            config.vocab_size, config.hidden_size, quant_config=quant_config, prefix="lm_head"
        )
        if hasattr(model.lm_head, "weight") and model.lm_head.weight.is_floating_point():
            model.lm_head.weight.data.fill_(float("nan"))
    return model
