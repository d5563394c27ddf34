"""SGLang's own classes for heads, made to run like a whole model, and the tap on a target's hidden states."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.eagle_info import EagleDraftInput
from torch.nn.functional import embedding, linear, rms_norm

from sglang_nebula.compat.heads import tap_states
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import HeadPlan
from sglang_nebula.pooled_heads.features import FeatureStore
from sglang_nebula.protocol.workers import FeaturePart

# Not those that an MTP layer has of its own.
_EMBEDDINGS, _OUTPUT = (rf"(?!.*(layers\.|mtp))(.*\.)?{name}\.weight" for name in ("embed_tokens", "lm_head"))
_FUSION = r"(model\.|encoder\.)?(fc\.(weight|bias)|(input_norm|fc_norm\.\d+|aux_norm_(low|mid|high))\.weight)"


def _read_tensors(flags: dict[str, Any], pattern: str, like: torch.Tensor) -> dict[str, torch.Tensor]:
    """Only those of a checkpoint whose names match, with the type and device of `like`."""
    loader = DefaultModelLoader(LoadConfig(download_dir=flags.get("download_dir")))
    found: dict[str, torch.Tensor] = {}
    _, paths, are_safetensors = loader._prepare_weights(flags["model_path"], flags.get("revision"), True)
    for path in paths:
        if are_safetensors:
            with safe_open(path, "pt") as file:
                found |= {name: file.get_tensor(name) for name in file.keys() if re.fullmatch(pattern, name)}  # noqa: SIM118
        else:
            stored = torch.load(path, "cpu", weights_only=True, mmap=True)
            found |= {name: each for name, each in stored.items() if re.fullmatch(pattern, name)}
    if packed := [name for name, each in found.items() if not each.is_floating_point() or each.element_size() < 2]:
        raise LaunchError(
            f"{packed[0]} of {flags['model_path']} is quantised, so the head runs only inside the targets"
        )
    return {name: each.to(like, copy=True) for name, each in found.items()}


def _fusion(head: HeadPlan, flags: dict[str, Any], columns: slice, like: torch.Tensor) -> Callable[..., torch.Tensor]:
    """From the captured layers to these columns of a feature. It is the head's own first step."""
    stored = {
        re.sub(r"^(model|encoder)\.", "", name): each for name, each in _read_tensors(flags, _FUSION, like).items()
    }
    if "fc.weight" not in stored:
        raise LaunchError(f"{flags['model_path']} has no fc.weight, so it is not a head for {head.algorithm}")
    weight, bias = (stored[name][columns].clone() if name in stored else None for name in ("fc.weight", "fc.bias"))
    by_layer = [*(f"fc_norm.{index}" for index in range(len(stored))), "aux_norm_low", "aux_norm_mid", "aux_norm_high"]
    groups = (
        [each for name in names if (each := stored.get(f"{name}.weight")) is not None]
        for names in (["input_norm"], by_layer)
    )
    norms = [torch.stack(each) for each in groups if each]

    def fuse(states: torch.Tensor) -> torch.Tensor:
        for scales in norms:
            states = (
                rms_norm(states.unflatten(1, scales.shape), scales.shape[1:], eps=head.norm_eps) * scales
            ).flatten(1)
        assert weight is not None
        return linear(states, weight, bias)

    return fuse


def tap_features(runner: Any, head: HeadPlan, head_flags: dict[str, Any]) -> FeatureStore:
    """Have every pass of a target write its features. Graphs that are captured from now on will too."""
    model, size = runner.model, head.width // head.parts
    first = get_parallel().tp_rank % head.parts * size
    columns = slice(first, first + size)
    rows = torch.zeros(runner.max_total_num_tokens + runner.page_size, size, dtype=runner.dtype, device=runner.device)
    if head.layers == ():
        store = FeatureStore(rows, lambda states: states[:, columns])
    else:
        name = "set_dflash_layers_to_capture" if head.algorithm == "DFLASH" else "set_eagle3_layers_to_capture"
        if not hasattr(model, name):
            raise LaunchError(f"SGLang cannot give {head.algorithm} the hidden states of a {type(model).__name__}")
        getattr(model, name)(head.layers and list(head.layers))
        store = FeatureStore(rows, _fusion(head, head_flags, columns, rows))
    tap_states(model, store.write)
    return store


def all_parts(own: FeaturePart) -> list[FeaturePart]:
    group = get_parallel().tp_group
    return list(group.all_gather_object(own)) if group.world_size > 1 else [own]


def _borrow(target_flags: dict[str, Any], pattern: str, like: torch.Tensor) -> torch.nn.Parameter:
    if not (found := _read_tensors(target_flags, pattern, like)):
        raise LaunchError(
            f"{target_flags['model_path']} has no plain embed_tokens or lm_head, which a pooled head borrows"
        )
    return torch.nn.Parameter(next(iter(found.values())), requires_grad=False)


def adapt_chain_head(runner: Any, head: HeadPlan, target_flags: dict[str, Any], states: torch.Tensor) -> None:
    """Each pass then reads and overwrites a row of `states` for each token, and has logits for every token id."""
    model, table = runner.model, _borrow(target_flags, _EMBEDDINGS, states)
    if getattr(model, "load_lm_head_from_target", True):
        model.set_embed_and_head(table, table if head.is_tied else _borrow(target_flags, _OUTPUT, states))
    else:
        model.set_embed(table)
    kept, forward = getattr(model, "hot_token_id", None), model.forward
    kept = kept if kept is None else kept.to(states.device)

    def keep_states(own: torch.Tensor, slots: torch.Tensor) -> None:
        states[: len(own)] = own

    def run(tokens: torch.Tensor, positions: torch.Tensor, batch: Any, **_: Any) -> Any:
        before = batch.spec_info, batch.next_token_logits_buffer
        batch.spec_info = EagleDraftInput(hidden_states=states[: len(tokens)])
        batch.next_token_logits_buffer = before[1] if kept is None else None  # it has every token's column
        logits = forward(tokens, positions, batch).next_token_logits
        batch.spec_info, batch.next_token_logits_buffer = before
        if kept is not None:
            logits = _logits_buffer(runner, batch, tokens).fill_(-torch.inf).index_copy_(1, kept, logits)
        return LogitsProcessorOutput(next_token_logits=logits)

    tap_states(model, keep_states)
    model.forward = run


def adapt_block_head(runner: Any, head: HeadPlan, target_flags: dict[str, Any], width: int) -> None:
    """Each pass then takes tokens and has logits, as a verification does."""
    model, forward = runner.model, runner.model.forward
    if model.embed_tokens is not None or Path(runner.model_config.model_path, "mask_embedding.pt").exists():
        raise LaunchError("a DFlash head with embeddings of its own runs only inside the targets")
    table = _borrow(target_flags, _EMBEDDINGS, model.norm.weight)
    output = (table if head.is_tied else _borrow(target_flags, _OUTPUT, table))[: runner.model_config.vocab_size]
    model.set_block_size(width)

    def run(tokens: torch.Tensor, positions: torch.Tensor, batch: Any, **_: Any) -> Any:
        hidden = forward(tokens, positions, batch, embedding(tokens, table)).hidden_states
        return LogitsProcessorOutput(
            next_token_logits=_logits_buffer(runner, batch, tokens).copy_(linear(hidden, output))
        )

    model.forward = run


def _logits_buffer(runner: Any, batch: Any, tokens: torch.Tensor) -> torch.Tensor:
    """SGLang's graphs share one. Each would otherwise keep logits of its own, tens of GB in all."""
    if (shared := batch.next_token_logits_buffer) is not None:
        return cast(torch.Tensor, shared)
    rows = batch.batch_size if batch.forward_mode is ForwardMode.EXTEND else len(tokens)
    return torch.empty(rows, runner.model_config.vocab_size, dtype=torch.float32, device=tokens.device)


def write_block_kv(runner: Any, features: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor) -> None:
    context = runner.model.hidden_norm(features.contiguous())
    for attention in (layer.self_attn for layer in runner.model.layers):
        keys, values = attention.kv_proj_only(context)
        keys = attention.apply_k_rope(positions, attention.apply_k_norm(keys))
        by_head = (each.view(-1, attention.num_kv_heads, attention.head_dim) for each in (keys, values))
        layer = attention.attn
        runner.token_to_kv_pool.set_kv_buffer(layer, KVWriteLoc(slots, None), *by_head, layer.k_scale, layer.v_scale)
