"""Gives the last stage of SGLang's pipeline a head that it lacks. This hook runs before the checkpoint is read."""

from collections.abc import Callable
from typing import Any

INITIALIZE_MODEL = "model_loader.loader._initialize_model"


def tie_last_head(original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    """With tied embeddings, Llama's last stage takes its head from embeddings that only the first stage has."""
    from sglang.srt.layers.utils import PPMissingLayer
    from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

    model, config = original(model_config, load_config, quant_config), model_config.hf_text_config
    head, decoder = getattr(model, "lm_head", None), getattr(model, "model", None)
    is_tied = head is getattr(decoder, "embed_tokens", None)
    if isinstance(head, PPMissingLayer) and is_tied and model.pp_group.is_last_rank:
        model.lm_head = model.model.embed_tokens = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, quant_config=quant_config, prefix="model.embed_tokens"
        )
    return model
