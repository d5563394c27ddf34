"""What a head's config says: which hidden states it reads, and how SGLang runs it with no target beside it."""

from collections.abc import Callable
from typing import Any

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config

from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.layouts import is_recurrent
from sglang_nebula.errors import LaunchError, as_launch_error

_DEFAULT_BLOCK = 16  # SGLang's


def _unless_a_head(original: Callable[[Any], Any], config: Any) -> Any:
    """The MTP head of a Qwen with linear attention has the target's config, but only a layer of full attention."""
    return None if getattr(config, "runs_alone", False) else original(config)


def head_config(server_args: Any) -> Any:
    """Of the head at `model_path`, as if it were a whole model."""
    install_hooks({"configs.hybrid_arch.hybrid_gdn_config": _unless_a_head})
    config = ModelConfig.from_server_args(server_args, is_draft_model=True)
    config.runs_alone = True
    if config.num_nextn_predict_layers:
        config.num_hidden_layers = config.num_attention_layers = config.num_nextn_predict_layers
    return config


def load_pooled_head(flags: dict[str, Any], target_context: int) -> Any:
    """As in SGLang, a head goes past its own context only if that has been allowed."""
    path = flags["model_path"]
    longer = {"context_length": target_context} if envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.get() else {}
    with as_launch_error(f"cannot read the config of {path}"):
        config = head_config(NebulaServerArgs(**flags | longer))
    if is_recurrent(config):
        raise LaunchError(f"{path} has a head with recurrent layers, which runs only inside the targets")
    return config


def captured_layers(algorithm: str, head: Any, target: Any) -> tuple[int, ...] | None:
    """The target's layers that it reads, as SGLang numbers them. None is SGLang's three, and () the final states."""
    if algorithm == "DFLASH":
        with as_launch_error(f"cannot use {head.model_path}"):
            settings = parse_dflash_draft_config(draft_hf_config=head.hf_config)
            return tuple(settings.resolve_target_layer_ids(target_num_layers=target.num_hidden_layers))
    settings = getattr(head.hf_config, "eagle_config", None) or {}
    if algorithm != "EAGLE3" or not settings.get("use_aux_hidden_state", True):
        return ()
    return tuple(settings.get("eagle_aux_hidden_state_layer_ids") or ()) or None


def block_size(config: dict[str, Any]) -> int:
    with as_launch_error("cannot read the DFlash config"):
        return int(parse_dflash_draft_config(draft_hf_config=config).resolve_block_size(default=_DEFAULT_BLOCK))


def mask_token(head: Any) -> int:
    settings = parse_dflash_draft_config(draft_hf_config=head.hf_config)
    if head.hf_config.architectures != ["DFlashDraftModel"] or settings.is_domino or settings.mask_token_id is None:
        raise LaunchError(
            f"{head.model_path} runs only inside the targets: a pool needs a DFlashDraftModel with a mask_token_id"
        )
    return int(settings.mask_token_id)
