"""A worker process, from loading its model to serving."""

import logging
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import msgspec
import torch
from sglang.srt.distributed import get_tp_group
from tqdm import tqdm

from sgl_kernel_nebula.kv_copy import KVPlanes
from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.cluster.sockets import Link
from sglang_nebula.cluster.turns import take_turn
from sglang_nebula.compat.heads import tap_exit
from sglang_nebula.compat.loading import add_user_hooks, load_plan, use_threads
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.core.messages import Ready
from sglang_nebula.kv.arena import Arena, HostArena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.proxy import Permit
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.launch.deployment import Assignment, Deployment
from sglang_nebula.policy.costs import Profile
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.worker.calibration import THOROUGH, Calibration
from sglang_nebula.worker.drafter import ModelDrafter
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.worker.loop import Compute, Worker
from sglang_nebula.worker.verifier import Verifier

logger = logging.getLogger(__name__)


def _open_arena(access: int | Permit, pages: int, planes: KVPlanes) -> Arena:
    if isinstance(access, int):
        return HostArena(access, pages, planes.token_shape, planes.device)
    from sglang_nebula.kv.remote import RemoteArena  # only with the `ray` extra

    return RemoteArena(access, pages, planes.token_shape)


def _load(
    deployment: Deployment,
    stage: Stage,
    name: str,
    access: int | Permit,
    rank: int = 0,
    meeting_place: int | None = None,
) -> tuple[Any, SrtModel, Calibration]:
    """The runner, and all that a worker computes and copies with."""
    plan, policy = deployment.stages[stage], deployment.policy
    name += f" TP{rank}" * (plan.ranks > 1)
    hints: list[LengthHints] = []

    def tap(runner: Any) -> None:
        if deployment.predictor and stage is Stage.TARGET:
            hints.append(tap_exit(runner, deployment.predictor.folder))

    runner = load_plan(plan, name, f"--nebula-{stage}-kv-tokens", rank, meeting_place, tap)
    model = SrtModel(runner, policy.depth)
    add_user_hooks(runner)
    planes = model.kv_planes()
    arena = _open_arena(access, deployment.arena_pages(stage), planes)
    compute: Compute = (
        ModelDrafter(model, policy.depth, deployment.target_vocab_size, confidences=policy.selective)
        if stage is Stage.DRAFT
        else Verifier(model, *hints)
    )
    return (
        runner,
        model,
        Calibration(
            stage=stage,
            policy=policy,
            compute=compute,
            stream=current_stream(model.device),
            dma=DmaWorker(planes, arena),
            max_length=plan.max_length - policy.depth,
            max_batch=plan.max_batch,
            num_slots=plan.pool_tokens,
            page_size=runner.page_size,
            spare_pages=range(deployment.arena_tokens + 1, deployment.arena_pages(stage) + 1),
            ranks=plan.ranks,
            agree=get_tp_group().broadcast_object,
        ),
    )


def _settle_costs(parts: Calibration, known: Profile | None, *, is_remote: bool) -> Profile:
    round_trip_s = parts.measure_round_trip() if is_remote else 0.0
    if known is None:
        return msgspec.structs.replace(parts.measure().costs, round_trip_s=round_trip_s)
    if is_remote:  # what is known is for a mapped arena
        restore, write_back = parts.measure_link()
        known = msgspec.structs.replace(known, restore_bytes_per_s=restore, write_back_bytes_per_s=write_back)
    parts.warm_up()
    return msgspec.structs.replace(known, round_trip_s=round_trip_s)


@torch.no_grad()
def run_worker(
    argument: tuple[Assignment, RankInfo], meeting_place: int, arena_descriptor: int = -1, turn: int | None = None
) -> None:
    """One rank. Only the first takes a turn, and the others wait for it."""
    assignment, info = argument
    deployment, worker = assignment.deployment, assignment.worker
    stage, plan = worker.stage, deployment.stages[worker.stage]
    address, rank, access = info.address, info.rank, info.permit or arena_descriptor
    use_threads(worker)
    runner, model, parts = _load(deployment, stage, address.worker_id, access, rank, meeting_place)
    with nullcontext() if turn is None else take_turn(turn):
        parts.agree(0.0)  # on the host, as waiting in a device's collective would keep that busy
        costs = _settle_costs(parts, assignment.costs, is_remote=bool(info.permit))
    # On a CPU, the rows of one request read its context once, so padding never helps.
    pads = stage is Stage.TARGET and runner.device != "cpu"
    if pads:
        costs = msgspec.structs.replace(costs, verify_width=model.verify_width)
    batch_limit, token_limit = deployment.policy.batch_limits(stage, costs.step, plan.batch_limit, plan.max_batch)
    link = f" through NIXL, with a round trip of {costs.round_trip_s * 1e3:.1f} ms" if info.permit else ""
    logger.info(
        "Ready: a step of one token takes %.1f ms; batch limit %d; KV is restored at %.2f GB/s%s",
        *(costs.step(1) * 1e3, batch_limit, costs.restore_bytes_per_s / 1e9, link),
    )
    rows = runner.max_running_requests
    spec = Ready(stage, batch_limit, plan.pool_tokens, rows, runner.page_size, costs, token_limit, info.devices)
    if pads and isinstance(parts.compute, Verifier):
        parts.compute.pad_when_cheaper(costs, plan.max_batch)
    Worker(Link(address, rank), spec, parts.compute, parts.dma, parts.stream).run()


@torch.no_grad()
def measure_worker(argument: tuple[Deployment, Stage], arena_descriptor: int, result_descriptor: int) -> None:
    """Write a Measurement to the last descriptor, in place of serving."""
    deployment, stage = argument
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the parent's output may be JSON
    *_, parts = _load(deployment, stage, stage, arena_descriptor)
    with tqdm(total=parts.num_points(), desc=f"Timing the {stage}", unit="point") as bar:
        measurement = replace(parts, effort=THOROUGH, on_point=bar.update).measure()
        bar.update(bar.total - bar.n)
    os.write(result_descriptor, msgspec.json.encode(measurement))
