"""A process of a pipeline, from loading its shard to serving."""

import logging
import math
from typing import Any

import torch
from msgspec.structs import replace
from sglang.srt.distributed.parallel_state import get_world_group

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.cluster.sockets import Link
from sglang_nebula.compat import heads, shards
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.loading import add_user_hooks, load_plan, use_threads
from sglang_nebula.core.messages import Guessed, Judged, Ready
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.launch.deployment import Assignment, Deployment
from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.srt.runner.shard import SrtShard
from sglang_nebula.worker.calibration import AT_START_UP, PassTimer
from sglang_nebula.worker.guesser import Guesser, Relay
from sglang_nebula.worker.loop import Compute
from sglang_nebula.worker.stage import StageWorker
from sglang_nebula.worker.verifier import Verifier

logger = logging.getLogger(__name__)

_EFFORT = AT_START_UP._replace(repeats=3)  # the selector goes by this curve for good


@torch.no_grad()
def run_stage(argument: tuple[Assignment, RankInfo], meeting_place: int) -> None:
    """One rank. Those of a stage are numbered together."""
    assignment, info = argument
    deployment = assignment.deployment
    plan, stages = deployment.stages[TARGET], deployment.policy.stages
    stage, peer = divmod(info.rank, plan.ranks // stages)
    use_threads(assignment.worker)
    if stage == 0:
        install_hooks({shards.INITIALIZE_MODEL: shards.add_first_head})
    name = f"{info.address.worker_id} PP{stage}" + f" TP{peer}" * (plan.ranks > stages)
    runner = load_plan(plan, name, "--max-total-tokens", info.rank, meeting_place)
    add_user_hooks(runner)
    shard = SrtShard(runner, stages)
    compute: Compute = Relay(shard)
    report: type[Guessed | Judged] | None = None
    if stage == 0:
        compute, report = _guesser(deployment, runner, shard), Guessed
    elif stage == stages - 1:
        compute, report = Verifier(shard), Judged

    # To the timer a step is a draft of one token. Steps that follow each other go at the slowest stage's pace.
    timer = PassTimer(
        stage=DRAFT,
        policy=Policy(depth=1, prefill_chunk=deployment.policy.prefill_chunk),
        compute=compute,
        stream=current_stream(shard.device),
        max_length=plan.max_length - 1,
        max_batch=plan.max_batch,
        num_slots=plan.pool_tokens,
        page_size=1,
        agree=_slowest,
        effort=_EFFORT,
    )
    costs: Profile | None = assignment.costs
    if costs is None:
        costs = timer.measure_passes(plan.ranks * plan.token_bytes, math.inf, math.inf).costs
        costs = replace(costs, unguessed_step=timer.measure_without_proposals())
    else:
        timer.warm_up()
    if info.rank == 0:
        logger.info("Ready: a step of one token takes %.1f ms on the slowest stage", costs.step(1) * 1e3)
    spec = Ready(TARGET, plan.max_batch, plan.pool_tokens, runner.max_running_requests, 1, costs, devices=info.devices)
    StageWorker(Link(info.address, info.rank), spec, compute, timer.stream, None if peer else report).threads.run()


def _guesser(deployment: Deployment, runner: Any, shard: SrtShard) -> Guesser:
    probe = torch.ones(1, runner.model_config.hidden_size, dtype=runner.dtype, device=shard.device)
    norm = getattr(getattr(runner.model, "model", None), "norm", None)
    if not (hasattr(norm, "weight") and shard.head(probe).isfinite().all()):
        raise LaunchError(
            f"{type(runner.model).__name__} is not supported with --spec-mode spexis: its first stage cannot load "
            "the final norm and head"
        )
    adapter = heads.adapter_for(runner, deployment.adapter) if deployment.adapter else None
    hints = heads.hints_for(runner, deployment.predictor.folder)[0] if deployment.predictor else None
    return Guesser(shard, runner.max_total_num_tokens, adapter, hints)


def _slowest(seconds: float) -> float:
    times = torch.tensor([seconds], dtype=torch.float64)
    torch.distributed.all_reduce(times, torch.distributed.ReduceOp.MAX, get_world_group().cpu_group)
    return float(times)
