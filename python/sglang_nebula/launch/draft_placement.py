"""Whether drafters are workers of their own, or each target holds one."""

import logging
from collections.abc import Callable
from typing import Any

from sglang_nebula.cluster.budget import POOL_KV_GAIN
from sglang_nebula.compat.flags import flag_name
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.launch.devices import place_workers, usable_gpus
from sglang_nebula.policy.settings import DraftPlacement
from sglang_nebula.protocol.stage import TARGET

logger = logging.getLogger(__name__)

# The flags that speak of separate drafters, each with the value that does, or None if any but its default does.
_OF_A_POOL = {
    **dict.fromkeys(f"nebula_draft_{name}" for name in ("workers", "devices", "resources", "tp_size", "port")),
    **dict.fromkeys(("use_ray", "nebula_lease_rounds")),
    "nebula_drafter": "ngram",
    "nebula_overlap": "on",
    "nebula_kv_restore": "full",
}
# A target with less room holds only a few requests, and refuses long ones.
_USEFUL_TOKENS = 8192


def plan_with_best_placement(
    args: Any, given: dict[str, Any], num_gpus: int, tp_size: int, plan: Callable[[DraftPlacement], Deployment]
) -> Deployment:
    """`plan` lays a server out under one placement, or raises LaunchError."""
    placement = _asked_for(args, given, num_gpus, tp_size)
    if placement != "auto" or not num_gpus:
        return plan(placement)
    try:
        together = plan("auto")
    except LaunchError as error:
        if apart := _try_pool(plan):
            logger.info("nebula: drafters get GPUs of their own, since inside the targets: %s", error)
            return apart
        raise
    target = together.stages[TARGET]
    useful = given.get("context_length") or min(target.server_args["context_length"], _USEFUL_TOKENS)
    if len(usable_gpus(args, num_gpus)) > tp_size and (apart := _try_pool(plan)):
        is_longer = target.max_length < min(useful, apart.stages[TARGET].max_length)
        if is_longer or _target_tokens(apart) >= POOL_KV_GAIN * _target_tokens(together):
            logger.info(
                "nebula: drafters get GPUs of their own, or a target would hold only %d tokens", target.pool_tokens
            )
            return apart
    return together


def _target_tokens(deployment: Deployment) -> int:
    return deployment.stages[TARGET].pool_tokens * sum(each.stage is TARGET for each in deployment.workers)


def _asked_for(args: Any, given: dict[str, Any], num_gpus: int, tp_size: int) -> DraftPlacement:
    stated: DraftPlacement | None = given.get("nebula_draft_placement")
    for name, value in _OF_A_POOL.items():
        if name in given and value in (None, given[name]):
            if stated == "target":
                flag = f"{flag_name(name)} {value}" if value else flag_name(name)
                raise LaunchError(f"{flag} needs separate drafters, and --nebula-draft-placement target has none")
            return "pool"
    if stated:
        return stated
    used = {each.gpu for each in place_workers(args, num_gpus, {TARGET: tp_size})}
    return "pool" if used < set(usable_gpus(args, num_gpus)) else "auto"


def _try_pool(plan: Callable[[DraftPlacement], Deployment]) -> Deployment | None:
    try:
        return plan("pool")
    except LaunchError:
        return None
