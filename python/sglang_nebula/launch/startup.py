"""Takes a launch over from SGLang. Everything is checked and planned before any process starts."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang_nebula.compat import launcher
from sglang_nebula.compat.algorithm import algorithm_flags
from sglang_nebula.compat.flags import NebulaServerArgs, settle
from sglang_nebula.draft_port.plan import plan_with_draft_port
from sglang_nebula.errors import as_launch_error
from sglang_nebula.launch import ray_cluster
from sglang_nebula.launch.head_placement import runs_in_pool
from sglang_nebula.launch.planning import plan_deployment
from sglang_nebula.launch.refusals import flag_group
from sglang_nebula.launch.stock import most_proposals, stock_algorithm
from sglang_nebula.launch.supported import chain_depth, check_flags, given_flags, stated_targets
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.spexis import launch as pipeline

logger = logging.getLogger(__name__)

_MAX_QUEUED_REQUESTS = 65_536
_NOT_ABOUT_SPLITS = ("node_rank", "dist_timeout", "enable_p2p_check", "load_balance_method", "moe_runner_backend")


def prepare_launch(server_args: Any, resolve_stock_flags: Callable[[], None]) -> None:
    """Raise LaunchError, or leave `server_args` resolved and carrying its Deployment."""
    mode, ranks = server_args.spec_mode, {DRAFT: server_args.nebula_draft_tp_size, TARGET: server_args.tp_size}
    launcher.take_over(mode)
    algorithm = stock_algorithm(server_args) if mode == "nebula" else None
    stock, head = (None, algorithm) if algorithm and runs_in_pool(server_args, algorithm) else (algorithm, None)
    check_flags(server_args, stock, head)
    depth = 0 if stock else chain_depth(server_args, head)
    if server_args.use_ray:
        ray_cluster.check_installed()
    # SGLang's own processes have no model to split, and so nothing to put on Ray. An image's features go to the router.
    defaults = NebulaServerArgs(model_path="")
    splits = [name for name in given_flags(server_args) if flag_group(name) in ("parallel", "exec.moe")]
    settle(server_args, **{name: getattr(defaults, name) for name in splits if name not in _NOT_ABOUT_SPLITS})
    settle(server_args, use_ray=False, mm_feature_transport="cpu", enable_mixed_chunk=False)
    settle(server_args, **{"speculative_algorithm": stock} if stock else algorithm_flags(depth))
    if mode == "spexis":
        settle(server_args, nebula_target_workers=1, disable_overlap_schedule=True)
    else:
        settle(server_args, nebula_target_workers=stated_targets(server_args))
    with as_launch_error("SGLang cannot use these flags or models"):
        resolve_stock_flags()
    if mode == "spexis":
        deployment = pipeline.plan_pipeline(server_args, depth + 1, ranks[TARGET])
        logger.info("spexis: %d stages, with KV for %d tokens", depth + 1, deployment.arena_tokens)
    else:
        plan = plan_with_draft_port if server_args.nebula_draft_port else partial(plan_deployment, head=head)
        deployment = plan(server_args, most_proposals(server_args) if stock else depth, ranks)
        settle(server_args, nebula_draft_placement=deployment.policy.draft_placement)
        for stage, each in deployment.stages.items():
            count = sum(worker.stage is stage for worker in deployment.workers)
            holders = f"{count} {stage} workers, each" if count else "a drafter inside each target,"
            logger.info("nebula: %s with KV for %d tokens", holders, each.pool_tokens)
        logger.info("nebula: host arenas for %d tokens", deployment.arena_tokens)
    server_args._deployment = deployment
    settle(server_args, max_total_tokens=deployment.arena_tokens, max_running_requests=deployment.max_running_requests)
    # A program that runs `sgl.Engine` bounds its own queue, and may well hand over a million prompts at once.
    if server_args.max_queued_requests is None and getattr(server_args, "_from_command_line", False):
        settle(server_args, max_queued_requests=_MAX_QUEUED_REQUESTS)
