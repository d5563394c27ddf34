"""Takes a launch over from SGLang. Everything is checked and planned before any process starts."""

import logging
from collections.abc import Callable
from typing import Any

from sglang_nebula.compat import launcher
from sglang_nebula.compat.algorithm import algorithm_flags
from sglang_nebula.compat.flags import settle
from sglang_nebula.draft_port.plan import plan_with_draft_port
from sglang_nebula.errors import as_launch_error
from sglang_nebula.launch import ray_cluster
from sglang_nebula.launch.planning import plan_deployment
from sglang_nebula.launch.supported import check_flags
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.spexis import launch as pipeline

logger = logging.getLogger(__name__)

_MAX_QUEUED_REQUESTS = 65_536


def prepare_launch(server_args: Any, resolve_stock_flags: Callable[[], None]) -> None:
    """Raise LaunchError, or leave `server_args` resolved and carrying its Deployment."""
    mode, ranks = server_args.spec_mode, {DRAFT: server_args.nebula_draft_tp_size, TARGET: server_args.tp_size}
    launcher.take_over(mode)
    depth = check_flags(server_args)
    if server_args.use_ray:
        ray_cluster.check_installed()
    # SGLang's own processes have no model to split or to overlap with, and so nothing to put on Ray.
    settle(server_args, tp_size=1, pp_size=1, use_ray=False, disable_overlap_schedule=True, **algorithm_flags(depth))
    if mode == "spexis":
        settle(server_args, nebula_target_workers=1)
    with as_launch_error("SGLang cannot use these flags or models"):
        resolve_stock_flags()
    if mode == "spexis":
        deployment = pipeline.plan_pipeline(server_args, depth + 1, ranks[TARGET])
        logger.info("spexis: %d stages, with KV for %d tokens", depth + 1, deployment.arena_tokens)
    else:
        plan = plan_with_draft_port if server_args.nebula_draft_port else plan_deployment
        deployment = plan(server_args, depth, ranks)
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
