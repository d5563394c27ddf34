"""A target's process, from loading its model to serving."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.compat.heads import tap_exit
from sglang_nebula.compat.loading import add_user_hooks, load_scheduler, use_threads, worker_name
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.compat.ranks import own_ranks
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.compat.server_state import read_scheduler
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.launch.deployment import Assignment, Deployment
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.target.target import Target
from sglang_nebula.target.verifier import Verifier
from sglang_nebula.worker.heartbeat import report_loading
from sglang_nebula.worker.services import Services, Startup


def load(
    assignment: Assignment, name: str, rank: int = 0, meeting_place: int | None = None
) -> tuple[TargetScheduler, SrtModel, Verifier]:
    deployment, stage = assignment.deployment, assignment.worker.stage
    hints: list[LengthHints] = []

    def tap(runner: Any) -> None:
        if deployment.predictor and stage is TARGET:
            hints.append(tap_exit(runner, deployment.predictor.folder))

    use_threads(assignment.worker)
    plan = assignment.plan_of(stage)
    size_flag = f"--nebula-{stage}-kv-tokens"
    scheduler = load_scheduler(
        plan, worker_name(plan, name, rank), size_flag, rank, meeting_place, TargetScheduler, tap
    )
    model = SrtModel(scheduler.runner, deployment.policy.depth)
    if scheduler.require_mlp_sync:
        model.plan_across_ranks(scheduler.dp_attn_adapter.prepare_mlp_sync_batch)
    add_user_hooks(scheduler.runner)
    return scheduler, model, Verifier(model, model.decode_rows, *hints)


@torch.no_grad()
def run(argument: tuple[Assignment, RankInfo], meeting_place: int, arena: int = -1, turn: int | None = None) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    scheduler, model, verifier = load(assignment, info.address.worker_id, info.rank, meeting_place)
    startup = Startup(assignment, model, verifier, own_ranks(), info.permit or arena)
    services = startup.join(info, turn, model.decode_rows, scheduler.describe())
    serve(Target, scheduler, model, verifier, services, assignment.deployment)


def serve(
    make_target: Callable[..., Target],
    scheduler: TargetScheduler,
    model: SrtModel,
    verifier: Verifier,
    services: Services,
    deployment: Deployment,
) -> None:
    """`make_target` takes the arguments of `Target`."""
    services.usage.read_scheduler = partial(read_scheduler, scheduler)
    if services.spec.profile.verify_width:
        verifier.pad_when_cheaper(services.spec.profile, deployment.stages[TARGET].max_batch)
    precisions = deployment.predictor.precisions if deployment.predictor else ()
    target = make_target(scheduler, verifier, services, deployment.policy, precisions)
    gc.freeze()
    scheduler.serve(target, lambda: model.used_graph)


@torch.no_grad()
def measure(argument: tuple[Assignment, int], meeting_place: int, arena: int, result: int) -> None:
    """Write a Measurement to the last descriptor, in place of serving."""
    assignment, rank = argument
    _, model, verifier = load(assignment, TARGET, rank, meeting_place)
    Startup(assignment, model, verifier, own_ranks(), arena).write_profile(rank, result)
