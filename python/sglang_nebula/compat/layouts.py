"""A model's Layout, from its config. `pools.py` finds the same groups in the pools that SGLang then builds."""

from typing import Any

from sglang.srt.arg_groups.overrides import supports_mamba_cache_extra_buffer
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, is_deepseek_v4, is_minimax_sparse
from sglang.srt.model_loader.weight_utils import get_quant_config
from sglang.srt.runtime_context import get_parallel

from sglang_nebula.errors import LaunchError, as_launch_error
from sglang_nebula.kv.layout import Kept, LayerGroup, Layout

_ELEMENT_BYTES = {"bf16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
_INDEX_BYTES = 128 + 4  # of sparse attention: a key and its scale


def is_latent(config: Any) -> bool:
    return bool(config.attention_arch == AttentionArch.MLA)


def is_recurrent(config: Any) -> bool:
    return mambaish_config(config) is not None


def keeps_checkpoints_apart(config: Any, args: Any) -> bool | None:
    """Whether a prefill can leave a recurrent state for the radix cache in a slot of its own. None if there is none."""
    if not is_recurrent(config):
        return None
    return bool(supports_mamba_cache_extra_buffer(args, config.hf_config))


def layout_of(config: Any, flags: dict[str, Any], ranks: int = 1) -> Layout:
    """For attention that is split over `ranks`. With fewer KV heads than ranks, each has a copy of one."""
    path, element_bytes = flags["model_path"], _element_bytes(config, flags)
    if is_deepseek_v4(config.hf_config) or is_minimax_sparse(config.hf_config):
        raise LaunchError(f"{path} has an unsupported KV layout: it compresses several tokens into a row")
    layers, groups = config.num_hidden_layers, []
    if recurrent := mambaish_config(config):
        layers = len(recurrent.full_attention_layer_ids)
        groups.append(_state_group(recurrent, ranks))
    elif config.is_hybrid_swa:
        layers, heads = len(config.full_attention_layer_ids), config.get_swa_num_kv_heads(ranks)
        row_bytes = heads * (config.swa_head_dim + config.swa_v_head_dim) * element_bytes
        groups.append(LayerGroup(Kept.WINDOW, len(config.swa_attention_layer_ids), row_bytes))
    if not layers:
        raise LaunchError(f"{path} has an unsupported KV layout: an arena needs a layer that keeps every token")
    whole = LayerGroup(Kept.ALL, layers, _row_bytes(config, element_bytes, ranks))
    return Layout((whole, *groups), bool(groups) or not is_latent(config))


def with_head(layout: Layout, head: Any, flags: dict[str, Any], ranks: int) -> Layout:
    """With the KV of the model that one of SGLang's own drafters runs. It is an upper bound for an MTP head."""
    own = flags | {
        "kv_cache_dtype": flags.get("speculative_draft_kv_cache_dtype") or flags.get("kv_cache_dtype", "auto")
    }
    layers = head.num_nextn_predict_layers or head.num_hidden_layers
    layers *= flags.get("speculative_num_steps", 1) if flags.get("enable_multi_layer_eagle") else 1
    group = LayerGroup(Kept.ALL, layers, _row_bytes(head, _element_bytes(head, own), ranks))
    return Layout((*layout.groups, group), layout.is_split or not is_latent(head))


def _row_bytes(config: Any, element_bytes: int, ranks: int) -> int:
    if is_latent(config):
        return _latent_bytes(config, element_bytes)
    return int(max(config.get_total_num_kv_heads() // ranks, 1) * (config.head_dim + config.v_head_dim) * element_bytes)


def _element_bytes(config: Any, flags: dict[str, Any]) -> int:
    if (name := flags.get("kv_cache_dtype", "auto")) == "auto":
        return 1 if _asks_for_fp8(config) else int(config.dtype.itemsize)
    if name not in _ELEMENT_BYTES:
        raise LaunchError(f"--kv-cache-dtype {name} is an unsupported KV layout: its scales lie outside the rows")
    return _ELEMENT_BYTES[name]


def _asks_for_fp8(config: Any) -> bool:
    """A checkpoint of these kinds may set the type of its KV."""
    if not (config.quantization or "").startswith(("modelopt", "mxfp8")):
        return False
    with as_launch_error(f"cannot read the quantisation of {config.model_path}"):
        settings = get_quant_config(config, LoadConfig(), {})
    return str(getattr(settings, "kv_cache_quant_algo", None)).upper() == "FP8"


def _latent_bytes(config: Any, element_bytes: int) -> int:
    rank, rope = int(config.kv_lora_rank), int(config.qk_rope_head_dim)
    if not is_deepseek_dsa(config.hf_config):
        return (rank + rope) * element_bytes
    # In 8 bits, some backends add a scale for every 128 values, and keep the rotary part in 16.
    return _INDEX_BYTES + (rank + rank // 32 + 2 * rope if element_bytes == 1 else (rank + rope) * element_bytes)


def _state_group(config: Any, ranks: int) -> LayerGroup:
    with get_parallel().override(attn_tp_size=1, attn_cp_size=1, enable_cp_tp_group_sharing=False):
        params = config.mamba2_cache_params
    return LayerGroup(Kept.STATE, len(params.layers), params.mamba_cache_per_req // max(len(params.layers), 1) // ranks)
