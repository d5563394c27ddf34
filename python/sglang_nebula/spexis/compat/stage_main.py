"""A process of a pipeline, from loading its shard to serving."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from sglang.srt.distributed.parallel_state import get_world_group

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.compat import heads, shards
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.loading import add_user_hooks, load_plan, use_threads
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.launch.deployment import Assignment, Deployment
from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.spexis.compat.first_head import add_first_head
from sglang_nebula.spexis.compat.shard import SrtShard
from sglang_nebula.spexis.guesser import Guesser, MiddleStage
from sglang_nebula.spexis.last_stage import LastStage
from sglang_nebula.spexis.messages import Guessed, Judged, Report
from sglang_nebula.spexis.sequences import Job
from sglang_nebula.spexis.settings import of_pipeline
from sglang_nebula.spexis.stage import StageWorker
from sglang_nebula.worker.calibration import AT_START_UP, PassTimer
from sglang_nebula.worker.heartbeat import report_loading

logger = logging.getLogger(__name__)

_EFFORT = AT_START_UP._replace(repeats=3)  # the selector goes by this curve for good


@torch.no_grad()
def run_stage(argument: tuple[Assignment, RankInfo], meeting_place: int) -> None:
    """One rank. Those of a stage are numbered together."""
    assignment, info = argument
    report_loading(info.address, info.rank)
    deployment = assignment.deployment
    plan, stages = deployment.stages[TARGET], of_pipeline(deployment.policy).stages
    stage, peer = divmod(info.rank, plan.ranks // stages)
    use_threads(assignment.worker)
    if stage == 0:
        install_hooks({shards.INITIALIZE_MODEL: add_first_head})
    name = f"{info.address.worker_id} PP{stage}" + f" TP{peer}" * (plan.ranks > stages)
    runner = load_plan(plan, name, "--max-total-tokens", info.rank, meeting_place)
    add_user_hooks(runner)
    shard = SrtShard(runner, stages)
    num_rows, stream = runner.max_running_requests, current_stream(shard.device)
    compute: Callable[[list[Job]], object] = MiddleStage(shard)
    report: type[Report] | None = None
    sampling = None
    if stage in (0, stages - 1):
        sampling = SamplingRows(num_rows, shard.vocab_size, shard.device)
        compute = LastStage(shard, sampling) if stage else _guesser(deployment, runner, shard, sampling)
        report = Judged if stage else Guessed
    worker = StageWorker(compute, None if peer else report, sampling, stream)

    # To the timer a step is a draft of one token. Steps that follow each other go at the slowest stage's pace.
    timer = PassTimer(
        stage=DRAFT,
        policy=Policy(depth=1, prefill_chunk=deployment.policy.prefill_chunk),
        passes=worker,
        stream=stream,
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
    spec = Ready(TARGET, plan.max_batch, plan.pool_tokens, num_rows, 1, costs, devices=info.devices)
    worker.serve(info.address, info.rank, spec)


def _guesser(deployment: Deployment, runner: Any, shard: SrtShard, sampling: SamplingRows) -> Guesser:
    probe = torch.ones(1, runner.model_config.hidden_size, dtype=runner.dtype, device=shard.device)
    norm = getattr(getattr(runner.model, "model", None), "norm", None)
    if not (hasattr(norm, "weight") and shard.head(probe).isfinite().all()):
        raise LaunchError(
            f"{type(runner.model).__name__} is not supported with --spec-mode spexis: its first stage cannot load "
            "the final norm and head"
        )
    folder = of_pipeline(deployment.policy).adapter
    adapter = heads.adapter_for(runner, folder) if folder else None
    hints = heads.hints_for(runner, deployment.predictor.folder)[0] if deployment.predictor else None
    return Guesser(shard, sampling, runner.max_total_num_tokens, adapter, hints)


def _slowest(seconds: float) -> float:
    times = torch.tensor([seconds], dtype=torch.float64)
    torch.distributed.all_reduce(times, torch.distributed.ReduceOp.MAX, get_world_group().cpu_group)
    return float(times)
