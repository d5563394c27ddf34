"""One rank of a pipeline, from loading its layers to serving. The ranks of a stage are numbered together."""

import gc
import logging
import math
import os
from dataclasses import replace
from functools import partial

import msgspec
import torch

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.compat import heads, shards
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.loading import add_user_hooks, load_scheduler, use_threads
from sglang_nebula.compat.ranks import all_ranks
from sglang_nebula.compat.server_state import read_scheduler
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.launch.deployment import Assignment, Deployment, StagePlan
from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.spexis.compat.first_head import add_first_head, copy_final_norm
from sglang_nebula.spexis.compat.scheduler import StageScheduler
from sglang_nebula.spexis.compat.shard import SrtShard
from sglang_nebula.spexis.guesser import Guesser
from sglang_nebula.spexis.last_stage import LastStage
from sglang_nebula.spexis.lockstep import Follower, Leader
from sglang_nebula.spexis.settings import of_pipeline
from sglang_nebula.spexis.stage import Stage
from sglang_nebula.spexis.target import PipelineTarget
from sglang_nebula.worker.calibration import PassTimer
from sglang_nebula.worker.heartbeat import report_loading
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.ranks import Ranks

logger = logging.getLogger(__name__)

_REPEATS = 3  # the selector goes by these timings for good
# Every stage sees every request, which must count only once.
_AFTER_THE_FIRST_STAGE = {"enable_metrics": False, "enable_trace": False, "kv_events_config": None}


@torch.no_grad()
def run(argument: tuple[Assignment, RankInfo], meeting_place: int) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    os.environ.update(assignment.worker.environment)  # a forked process has its template's
    use_threads(assignment.worker)
    deployment, policy = assignment.deployment, of_pipeline(assignment.deployment.policy)
    plan = deployment.stages[TARGET]
    number, peer = divmod(info.rank, plan.ranks // policy.stages)
    if number:
        plan = replace(plan, server_args=plan.server_args | _AFTER_THE_FIRST_STAGE)
    elif policy.needs_head:
        install_hooks({shards.INITIALIZE_MODEL: add_first_head})
    name = f"{info.address.worker_id} PP{number}" + f" TP{peer}" * (plan.ranks > policy.stages)
    scheduler = load_scheduler(plan, name, "--max-total-tokens", info.rank, meeting_place, StageScheduler)
    add_user_hooks(scheduler.runner)
    copy_final_norm(scheduler.runner)
    shard = scheduler.shard = SrtShard(scheduler.runner, policy.stages)
    stage = LastStage(shard, shard.decode_rows) if number == policy.stages - 1 else Stage(shard)
    stage = stage if number else _guesser(deployment, scheduler, shard)

    ranks = all_ranks()
    pools = scheduler.num_free_slots, scheduler.num_free_window_slots, shard.decode_rows
    if ranks.share(pools) != pools:
        raise LaunchError(f"{name} has KV pools of another size than the first stage's: lower --max-total-tokens")
    costs = _costs(stage, plan, policy, ranks, ranks.share(assignment.costs))
    sizes = plan.max_batch, shard.num_slots, shard.decode_rows, shard.page_size
    spec = Ready(TARGET, *sizes, costs, devices=info.devices, details=scheduler.describe())
    usage = Usage(info.address.worker_id, TARGET)
    usage.read_scheduler = partial(read_scheduler, scheduler)
    lockstep: Leader | Follower
    if info.rank:
        lockstep = Follower(ranks, reports=stage.is_last and not peer)
    else:
        path = f"{os.path.dirname(info.address.endpoint.removeprefix('ipc://'))}/stages.{info.address.generation}"
        lockstep = Leader(ranks, path, deployment.host)
        times_ms = (1e3 * curve(1) for curve in (costs.step, costs.unguessed_step or costs.step))
        logger.info("Ready: a step of one token takes %.1f ms on the slowest stage, or %.1f without a guess", *times_ms)
    mailbox = Mailbox(info.address, spec, usage, ranks)
    if isinstance(lockstep, Leader):
        mailbox.wake_for(lockstep.listener.socket)
    precisions = deployment.predictor.precisions if deployment.predictor else ()
    target = PipelineTarget(scheduler, stage, lockstep, mailbox, spec, usage, policy, precisions)
    gc.freeze()
    scheduler.serve(target, lambda: shard.used_graph)


def _guesser(deployment: Deployment, scheduler: StageScheduler, shard: SrtShard) -> Guesser:
    runner, policy = scheduler.runner, of_pipeline(deployment.policy)
    probe = torch.ones(1, runner.model_config.hidden_size, dtype=runner.dtype, device=shard.device)
    norm = getattr(getattr(runner.model, "model", None), "norm", None)
    if policy.needs_head and not (hasattr(norm, "weight") and shard.head(probe).isfinite().all()):
        raise LaunchError(
            f"{type(runner.model).__name__} is not supported with --spec-mode spexis: its first stage cannot load "
            "the final norm and head. An adapter from `sglang-nebula train adapter` does without them."
        )
    adapter = heads.adapter_for(runner, policy.adapter) if policy.adapter else None
    predictor = heads.predictor_for(runner, deployment.predictor.folder)[0] if deployment.predictor else None
    return Guesser(shard, shard.decode_rows, shard.num_slots + shard.page_size, adapter, predictor)


def _costs(stage: Stage, plan: StagePlan, policy: Policy, ranks: Ranks, known: Profile | None) -> Profile:
    """To the timer a step is a draft of one token. Steps that follow each other go at the slowest stage's pace."""
    timer = PassTimer(
        stage=DRAFT,
        policy=Policy(depth=1, prefill_chunk=policy.prefill_chunk),
        passes=stage,
        stream=current_stream(stage.shard.device),
        max_length=plan.max_length - 1,
        max_batch=plan.max_batch,
        num_slots=plan.pool_tokens,
        page_size=plan.server_args["page_size"],
        agree=lambda seconds: -ranks.least([-round(seconds * 1e9)])[0] / 1e9,
    )
    if known:
        timer.warm_up()
        return known
    costs = timer.measure_passes(plan.ranks * plan.token_bytes, math.inf, math.inf).costs
    unguessed, guessed = timer.compare_depths([0, 1], _REPEATS)
    return msgspec.structs.replace(costs, step=guessed, unguessed_step=unguessed)
