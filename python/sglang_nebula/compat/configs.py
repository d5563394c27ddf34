"""What can be learnt about a model pair from its configs and tokenizers, without loading weights."""

from functools import partial
from typing import Any, NamedTuple

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.utils.hf_transformers_utils import get_tokenizer
from transformers import PretrainedConfig

from sglang_nebula.cluster.budget import Footprint
from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.compat.layouts import is_latent, is_recurrent, layout_of
from sglang_nebula.errors import LaunchError, as_launch_error


def load_config(flags: dict[str, Any]) -> Any:
    """The config of the model that a worker with these flags would load."""
    path = flags["model_path"]
    with as_launch_error(f"cannot read the config of {path}"):
        config = ModelConfig.from_server_args(NebulaServerArgs(**flags))
    if config.is_encoder_decoder:
        raise LaunchError(f"{path} has an unsupported KV layout: an encoder's KV belongs to no position of the text")
    if not config.is_generation:
        raise LaunchError(f"{path} is not a text generation model, which --spec-mode needs")
    return config


def read_draft_config(args: Any) -> dict[str, Any]:
    """As it is stored, or nothing if it cannot be read. SGLang then says why."""
    options = {"revision": args.speculative_draft_model_revision, "cache_dir": args.download_dir}
    try:
        return dict(PretrainedConfig.get_config_dict(args.speculative_draft_model_path, **options)[0])
    except (OSError, ValueError):
        return {}


def load_head_config(flags: dict[str, Any], args: Any) -> Any:
    """Of the model that one of SGLang's own drafters would load. An MTP head may lie in the target's checkpoint."""
    path, revision = args.speculative_draft_model_path or flags["model_path"], args.speculative_draft_model_revision
    with as_launch_error(f"cannot read the config of {path}"):
        return ModelConfig.from_server_args(NebulaServerArgs(**flags), path, revision, is_draft_model=True)


def has_only_full_attention(config: Any) -> bool:
    layer_types = {*(getattr(config.hf_text_config, "layer_types", None) or ())} - {"full_attention"}
    is_local = config.is_hybrid_swa or config.attention_chunk_size
    return not (is_latent(config) or is_recurrent(config) or is_local or layer_types)


def has_sliding_window(config: Any) -> bool:
    return bool(
        config.is_hybrid_swa or "sliding_attention" in (getattr(config.hf_text_config, "layer_types", None) or ())
    )


def most_dispatched_tokens(flags: dict[str, Any]) -> int | None:
    """In one rank's part of a decode or verify pass, if its experts' all-to-all backend has buffers of a fixed size."""
    name = {"nixl": "nixl_ep"}.get(backend := flags.get("moe_a2a_backend", "none"), backend)
    if name not in ("deepep", "deepep_v2", "nixl_ep", "pplx") or flags.get("deepep_mode") == "normal":
        return None
    return int(getattr(envs, f"SGLANG_{name.upper()}_NUM_MAX_DISPATCH_TOKENS_PER_RANK").get())


def can_split(config: Any, ranks: int) -> bool:
    heads, kv_heads = config.num_attention_heads, config.get_total_num_kv_heads()
    return not (heads % ranks or (kv_heads % ranks and ranks % kv_heads))


def check_split(config: Any, ranks: int) -> None:
    if not can_split(config, ranks):
        heads = f"{config.num_attention_heads} heads and {config.get_total_num_kv_heads()} KV heads"
        raise LaunchError(f"{config.model_path} has {heads}: {ranks} ranks cannot split them")


def footprint(
    config: Any, flags: dict[str, Any], requested_tokens: int | None, ranks: int = 1, share: float = 1.0
) -> Footprint:
    """Of `share` of the layers, with one row for each token in each."""
    check_split(config, ranks)
    token_bytes = round(layout_of(config, flags, ranks).token_bytes * share)
    in_layers, in_embeddings = count_parameters(config)
    weight_bytes = int(in_layers * share * _bytes_per_weight(config) + in_embeddings * config.dtype.itemsize)
    return Footprint(weight_bytes // ranks, token_bytes, requested_tokens, ranks)


def _kv_width(config: Any) -> int:
    return int(config.get_total_num_kv_heads() * config.head_dim)


def first_setting(config: Any, *names: str) -> int:
    """Families have different names for the same thing. It is 0 if the model has none of them."""
    return next((value for name in names if (value := getattr(config.hf_text_config, name, None))), 0)


class Experts(NamedTuple):
    layers: int  # that have any
    routed: int  # in each, that tokens are routed to
    per_token: int
    width: int
    shared_width: int  # of those that all tokens use


def experts_of(config: Any) -> Experts:
    first = partial(first_setting, config)
    count = first("num_local_experts", "num_experts", "n_routed_experts")
    layers = config.num_hidden_layers - first("first_k_dense_replace") * (not config.is_draft_model)
    layers //= first("interleave_moe_layer_step", "decoder_sparse_step") or 1
    width = first("moe_intermediate_size", "intermediate_size")
    shared = first("shared_expert_intermediate_size") or first("n_shared_experts") * width
    per_token = first("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk") or count
    return Experts(layers * bool(count), count, per_token, width, shared)


def count_parameters(config: Any) -> tuple[int, int]:
    """In the layers and in the embeddings of a gated-MLP decoder. Nothing has to be downloaded for this."""
    hf, hidden, first = config.hf_text_config, config.hidden_size, partial(first_setting, config)
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    attention = 2 * hidden * (heads * config.head_dim + _kv_width(config))
    if is_latent(config):
        queries, inner = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), first("q_lora_rank")
        attention = inner * (hidden + queries) if inner else hidden * queries
        attention += config.kv_lora_rank * (hidden + heads * (config.qk_nope_head_dim + config.v_head_dim))
        attention += hidden * (config.qk_rope_head_dim + heads * config.v_head_dim)
    dense, experts = first("intermediate_size_mlp", "intermediate_size") or 4 * hidden, experts_of(config)
    sparse = experts.routed * experts.width + experts.shared_width
    mlps = 3 * hidden * (experts.layers * sparse + (layers - experts.layers) * dense)
    if config.is_draft_model:  # a head fuses hidden states too. Its table of embeddings is the target's.
        return layers * attention + mlps + 3 * hidden * hidden, (
            first("draft_vocab_size") or config.vocab_size
        ) * hidden
    embeddings = config.vocab_size * hidden * (1 if getattr(hf, "tie_word_embeddings", False) else 2)
    return layers * attention + mlps, embeddings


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
