"""The flags and the plan for a head that runs on the drafters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sglang_nebula.compat.algorithm import algorithm_flags
from sglang_nebula.compat.configs import has_only_full_attention, read_draft_config
from sglang_nebula.compat.cpu.platform import STOCK_LAYERS
from sglang_nebula.compat.flags import flag_name
from sglang_nebula.compat.head_configs import block_size, captured_layers, load_pooled_head, mask_token
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import Deployment, HeadPlan
from sglang_nebula.launch.models import PlannedModel
from sglang_nebula.launch.settings import lease_rounds, plain_backend
from sglang_nebula.policy.settings import HeadKind
from sglang_nebula.protocol.stage import DRAFT, TARGET

# To SGLang, an MTP head is an EAGLE.
KINDS: dict[str, HeadKind] = {"EAGLE3": "chain", "EAGLE": "chain", "NEXTN": "chain", "DFLASH": "block"}
_REFUSED = {
    "a head is no whole model": ("nebula_draft_port", "nebula_draft_prompt_tokens"),
    "a head runs on one GPU, in the target's type": ("nebula_draft_tp_size", "nebula_draft_dtype"),
    "it keeps KV without the hidden states": ("enable_hierarchical_cache",),
    "it reads a hidden state of the target, as the head does": ("nebula_length_predictor",),
    "a drafter reads from only one replica": ("enable_dp_attention", "attn_dp_size"),
}


def head_faults(algorithm: str, given: dict[str, Any]) -> Iterator[str]:
    def fault(what: str, reason: str) -> str:
        return f"{what} is not supported with {algorithm} on the drafters; {reason}"

    for reason, names in _REFUSED.items():
        for name in filter(given.__contains__, names):
            yield fault(flag_name(name), f"{reason}. Leave it out")
    if lease_rounds(given) == 1:
        yield fault(
            "a lease of one round",
            "the router would ask for drafts, and does not know where the hidden states are. "
            "Raise --nebula-lease-rounds",
        )
    if given.get("speculative_eagle_topk", 1) != 1:
        yield fault("a tree", "set --speculative-eagle-topk 1, or --nebula-draft-placement target")


def block_depth(args: Any) -> int:
    """DFlash proposes all of a block but its first token."""
    sizes = {args.speculative_dflash_block_size, args.speculative_num_draft_tokens} - {None}
    if len(sizes) > 1:
        raise LaunchError("--speculative-dflash-block-size and --speculative-num-draft-tokens must be equal")
    return int(sizes.pop() if sizes else block_size(read_draft_config(args))) - 1


def check_head_fits(config: Any, target: Any) -> None:
    read = getattr(config.hf_config, "target_hidden_size", None) or config.hidden_size
    if (read, config.vocab_size) != (target.hidden_size, target.vocab_size):
        raise LaunchError(
            f"{config.model_path} is a head for another model: it reads hidden states of {read} and has "
            f"{config.vocab_size} tokens, and the target has {target.hidden_size} and {target.vocab_size}"
        )


def read_head(
    algorithm: str, args: Any, given: dict[str, Any], flags: dict[str, Any], target: Any, depth: int
) -> tuple[Any, dict[str, Any]]:
    """Its config, and a drafter's `flags` with those that depend on it. `target` is the target's config."""
    flags = flags | {
        "dtype": str(target.dtype).removeprefix("torch."),
        "speculative_draft_model_quantization": args.speculative_draft_model_quantization,
        "disable_hybrid_swa_memory": True,
        "cuda_graph_backend_prefill": "disabled",  # those graphs would not read its hidden states
    }
    config = load_pooled_head(flags, target.context_len)
    check_head_fits(config, target)
    if KINDS[algorithm] == "block":
        flags |= algorithm_flags(depth)
    if has_only_full_attention(config) or KINDS[algorithm] == "block":
        flags = {"attention_backend": plain_backend(args, given)} | flags
    return config, flags


def plan_head(algorithm: str, head: Any, target: PlannedModel) -> tuple[HeadPlan, PlannedModel]:
    """With the target, which has to keep the features. Ranks that share an arena each have them whole."""
    is_split = target.layout.is_split and head.hidden_size % target.ranks == 0
    configs = target.config.hf_config, target.config.hf_text_config
    plan = HeadPlan(
        algorithm=algorithm,
        layers=captured_layers(algorithm, head, target.config),
        width=head.hidden_size,
        parts=target.ranks if is_split else 1,
        norm_eps=getattr(head.hf_text_config, "rms_norm_eps", 1e-6),
        is_tied=any(getattr(each, "tie_word_embeddings", False) for each in configs),
        mask_token=mask_token(head) if KINDS[algorithm] == "block" else 0,
    )
    return plan, replace(target, feature_bytes=plan.width // plan.parts * target.config.dtype.itemsize)


def with_head_workers(deployment: Deployment, head: HeadPlan) -> Deployment:
    functions = {DRAFT: "run_drafter", TARGET: "run_target"}
    stages = {
        stage: replace(plan, function=f"sglang_nebula.pooled_heads.main:{functions[stage]}")
        for stage, plan in deployment.stages.items()
    }
    # Our faster layers for a CPU take a model's weights over, and a head exchanges some of its own.
    workers = [
        replace(each, environment=each.environment | {STOCK_LAYERS: "1"}) if each.stage is DRAFT else each
        for each in deployment.workers
    ]
    return replace(deployment, stages=stages, workers=workers, head=head)
