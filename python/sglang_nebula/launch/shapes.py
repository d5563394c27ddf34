"""What an estimate needs to know of a model pair. It is read from the models' configs."""

from pathlib import Path
from typing import Any

import msgspec

from sglang_nebula.compat.configs import (
    can_split,
    check_tokenizers,
    count_parameters,
    experts_of,
    first_setting,
    footprint,
    has_only_full_attention,
    load_config,
)
from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.compat.head_configs import load_pooled_head
from sglang_nebula.compat.layouts import is_latent, layout_of
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.layout import Kept
from sglang_nebula.launch.pooled_heads import KINDS, check_head_fits
from sglang_nebula.launch.stock import stock_algorithm
from sglang_nebula.profiles.estimate import Shape
from sglang_nebula.profiles.format import Architecture, HeadProfile
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

_MOST_RANKS = 16
_PADDING = 0.02  # by which the vocabularies of one family differ


def read_shapes(flags: dict[str, Any]) -> dict[Stage, Shape]:
    """From a server's `flags`. It refuses a pair that the server would."""
    args, own = NebulaServerArgs(**flags), {name: flags[name] for name in ("dtype", "trust_remote_code")}
    target = load_config(own | {"model_path": args.model_path})
    own["model_path"] = args.speculative_draft_model_path
    if (algorithm := stock_algorithm(args)) is None:
        draft = load_config(own)
        _check_family(NebulaServerArgs(**flags, tokenizer_path=args.model_path), draft, target)
        return {DRAFT: _shape(draft), TARGET: _shape(target)}
    if algorithm not in KINDS:
        raise LaunchError(f"{algorithm} runs only inside the targets, and so has no profile")
    draft = load_pooled_head(own | {"dtype": str(target.dtype).removeprefix("torch.")}, target.context_len)
    check_head_fits(draft, target)
    head = msgspec.convert(
        {"algorithm": algorithm, "feature_bytes": draft.hidden_size * target.dtype.itemsize}, HeadProfile
    )
    return {DRAFT: _shape(draft)._replace(head=head), TARGET: _shape(target)}


def _check_family(args: Any, draft: Any, target: Any) -> None:
    """A folder that has only a config can show no more than the size of its vocabulary."""
    folders = [folder for each in (draft, target) if (folder := Path(each.model_path)).is_dir()]
    if all(any(each.glob("tokenizer*")) for each in folders):
        check_tokenizers(args)
    elif abs(draft.vocab_size / target.vocab_size - 1) > _PADDING:
        raise LaunchError(
            f"the draft model {draft.model_path} has {draft.vocab_size} tokens, and the target {target.vocab_size}; "
            "choose a draft of the same family"
        )


def _shape(config: Any) -> Shape:
    flags = {"model_path": config.model_path}
    sizes, layout = footprint(config, flags, None), layout_of(config, flags)
    parameters, experts = sum(count_parameters(config)), experts_of(config)
    kv_layers = sum(each.layers for each in layout.groups if each.kept is not Kept.STATE)
    key_width = config.qk_nope_head_dim + config.qk_rope_head_dim if is_latent(config) else config.head_dim
    sliding = (getattr(config.hf_text_config, "layer_types", None) or []).count("sliding_attention")
    window_share = layout.bytes_of(Kept.WINDOW) / layout.token_bytes or sliding / kv_layers
    architecture = Architecture(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        parameters=parameters,
        splits=tuple(ranks for ranks in range(1, _MOST_RANKS + 1) if _splits_evenly(config, ranks)),
        kv_heads=1 if is_latent(config) else config.get_total_num_kv_heads(),
        context_length=config.context_len,
        expert_share=round(3 * config.hidden_size * experts.layers * experts.routed * experts.width / parameters, 6),
        routed_share=round(experts.per_token / experts.routed, 6) if experts.routed else 0.0,
        attention_width=kv_layers * config.num_attention_heads * (key_width + config.v_head_dim),
        window=first_setting(config, "sliding_window", "attention_chunk_size") if window_share else 0,
        window_share=round(window_share, 6),
        drops_past_window=bool(layout.bytes_of(Kept.WINDOW) or not window_share),
        state_bytes=layout.bytes_of(Kept.STATE),
        can_pipeline=has_only_full_attention(config) and not config.is_multimodal,
    )
    return Shape(config.model_path, sizes.weight_bytes, sizes.token_bytes, architecture)


def _splits_evenly(config: Any, ranks: int) -> bool:
    """Its heads, its MLPs in whole blocks of their quantisation, and its vocabulary, which SGLang pads to 64."""
    quantisation = getattr(config.hf_config, "quantization_config", None) or {}
    block = max(*quantisation.get("weight_block_size") or [1], quantisation.get("group_size") or 1)
    widths = first_setting(config, "intermediate_size"), experts_of(config).width
    counts = -(-config.vocab_size // 64) * 64, first_setting(config, "linear_num_key_heads")
    remainders = [each % (ranks * block) for each in widths] + [each % ranks for each in counts]
    return ranks == 1 or (can_split(config, ranks) and not any(remainders))
