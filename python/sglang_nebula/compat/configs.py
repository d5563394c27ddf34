"""What can be learnt about a model pair from its configs and tokenizers, without loading weights."""

from typing import Any

from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.utils.hf_transformers_utils import get_tokenizer

from sglang_nebula.cluster.budget import Footprint
from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.errors import LaunchError, as_launch_error

_KV_ELEMENT_BYTES = {"bf16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}


def load_config(flags: dict[str, Any]) -> Any:
    """The config of the model that a worker with these flags would load, if we can move its KV."""
    path = flags["model_path"]
    with as_launch_error(f"cannot read the config of {path}"):
        config = ModelConfig.from_server_args(NebulaServerArgs(**flags))
    kv_dtype = flags.get("kv_cache_dtype", "auto")
    layer_types = getattr(config.hf_text_config, "layer_types", None) or ()
    layouts = {
        "MLA": config.attention_arch == AttentionArch.MLA,
        "Mamba or linear attention": uses_ssm_state(config),
        "sliding-window": config.is_hybrid_swa or "sliding_attention" in layer_types,
        "chunked attention": bool(config.attention_chunk_size),
        "encoder-decoder": config.is_encoder_decoder,
        "unequal K and V sizes": config.v_head_dim != config.head_dim,
        f"--kv-cache-dtype {kv_dtype}": kv_dtype != "auto" and kv_dtype not in _KV_ELEMENT_BYTES,
    }
    for layout, applies in layouts.items():
        if applies:
            raise LaunchError(f"{path} has an unsupported KV layout ({layout}): only full attention is supported")
    if config.is_multimodal or not config.is_generation:
        raise LaunchError(f"{path} is not a text generation model, which --spec-mode needs")
    return config


def can_split(config: Any, ranks: int) -> bool:
    heads, kv_heads = config.num_attention_heads, config.get_total_num_kv_heads()
    return not (heads % ranks or (kv_heads % ranks and ranks % kv_heads))


def footprint(
    config: Any, flags: dict[str, Any], requested_tokens: int | None, ranks: int = 1, share: float = 1.0
) -> Footprint:
    """Of `share` of the layers. With fewer KV heads than ranks, each rank has a copy of one."""
    heads, kv_heads = config.num_attention_heads, config.get_total_num_kv_heads()
    if not can_split(config, ranks):
        raise LaunchError(
            f"{flags['model_path']} has {heads} heads and {kv_heads} KV heads: {ranks} ranks cannot split them"
        )
    element_bytes = _KV_ELEMENT_BYTES.get(flags.get("kv_cache_dtype", "auto"), config.dtype.itemsize)
    token_bytes = (
        2 * round(config.num_hidden_layers * share) * max(kv_heads // ranks, 1) * config.head_dim * element_bytes
    )
    in_layers, in_embeddings = count_parameters(config)
    weight_bytes = int(in_layers * share * _bytes_per_weight(config) + in_embeddings * config.dtype.itemsize)
    return Footprint(weight_bytes // ranks, token_bytes, requested_tokens, ranks)


def _kv_width(config: Any) -> int:
    return int(config.get_total_num_kv_heads() * config.head_dim)


def count_parameters(config: Any) -> tuple[int, int]:
    """In the layers and in the embeddings of a gated-MLP decoder. Nothing has to be downloaded for this."""
    hf, hidden = config.hf_text_config, config.hidden_size

    def first(*names: str) -> int:
        return next((value for name in names if (value := getattr(hf, name, None))), 0)

    attention = 2 * hidden * (config.num_attention_heads * config.head_dim + _kv_width(config))
    experts = first("num_local_experts", "num_experts", "n_routed_experts") or 1
    mlp = 3 * hidden * experts * (first("moe_intermediate_size", "intermediate_size") or 4 * hidden)
    embeddings = config.vocab_size * hidden * (1 if getattr(hf, "tie_word_embeddings", False) else 2)
    return config.num_hidden_layers * (attention + mlp), embeddings


def _bytes_per_weight(config: Any) -> float:
    if config.quantization is None:
        return float(config.dtype.itemsize)
    settings = getattr(config.hf_config, "quantization_config", None) or {}
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    stated = [each.get("bits") or each.get("num_bits") for each in (settings, *groups)]
    bits = max(filter(None, stated), default=4 if "fp4" in config.quantization else 8)
    return float(bits + 0.5) / 8  # with scales and zero points


def check_tokenizers(args: Any) -> None:
    """Token ids cross between the models, so an id must mean the same to both. Added tokens may differ."""
    vocabularies = []
    for path, revision in (
        (args.tokenizer_path, args.revision),
        (args.speculative_draft_model_path, args.speculative_draft_model_revision),
    ):
        with as_launch_error(f"cannot read the tokenizer of {path}"):
            tokenizer = get_tokenizer(
                path, tokenizer_mode=args.tokenizer_mode, trust_remote_code=args.trust_remote_code, revision=revision
            )
            added = tokenizer.get_added_vocab()
            vocabularies.append({token: id_ for token, id_ in tokenizer.get_vocab().items() if token not in added})
    target, draft = vocabularies
    if not (draft and target) or not (draft.items() <= target.items() or target.items() <= draft.items()):
        raise LaunchError(
            f"the draft model {args.speculative_draft_model_path} has a different tokenizer from the target's; "
            "choose a draft of the same family"
        )
