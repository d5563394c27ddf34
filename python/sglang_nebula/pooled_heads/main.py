"""The processes of a server whose drafters run a head, from loading to serving."""

import gc
import os
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from sglang_nebula.cluster.network import LOOPBACK, ucx_settings
from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.compat.head_configs import head_config
from sglang_nebula.compat.loading import add_user_hooks, load_plan, load_scheduler, use_threads, worker_name
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.compat.ranks import own_ranks
from sglang_nebula.compat.round_graphs import SIZES
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.draft.model_proposer import ModelProposer, PoolCopier
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.launch.deployment import Assignment, HeadPlan
from sglang_nebula.policy.settings import USUAL_LAG
from sglang_nebula.pooled_heads import compat
from sglang_nebula.pooled_heads.features import FeatureReader, FeatureStore, new_source
from sglang_nebula.pooled_heads.proposers import BlockProposer, ChainProposer
from sglang_nebula.pooled_heads.workers import FeatureTarget, HeadDrafter
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.target.main import serve
from sglang_nebula.target.verifier import Verifier
from sglang_nebula.worker.heartbeat import report_loading
from sglang_nebula.worker.services import Startup, alone_on_device


def _begin(assignment: Assignment) -> HeadPlan:
    use_threads(assignment.worker)
    os.environ.update(ucx_settings(LOOPBACK))  # unless a Ray node has set its own
    assert assignment.deployment.head
    return assignment.deployment.head


@torch.no_grad()
def run_target(
    argument: tuple[Assignment, RankInfo], meeting_place: int, arena: int = -1, turn: int | None = None
) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    head, plan, deployment = _begin(assignment), assignment.plan_of(TARGET), assignment.deployment
    stores: list[FeatureStore] = []

    def tap(runner: Any) -> None:
        stores.append(compat.tap_features(runner, head, deployment.stages[DRAFT].server_args))

    name = worker_name(plan, info.address.worker_id, info.rank)
    scheduler = load_scheduler(plan, name, "--nebula-target-kv-tokens", info.rank, meeting_place, TargetScheduler, tap)
    model, ranks = SrtModel(scheduler.runner, deployment.policy.depth, features=stores[0].rows), own_ranks()
    if scheduler.require_mlp_sync:
        model.plan_across_ranks(scheduler.dp_attn_adapter.prepare_mlp_sync_batch)
    add_user_hooks(scheduler.runner)
    verifier = Verifier(model, model.decode_rows)
    startup = Startup(assignment, model, verifier, ranks, info.permit or arena)
    with alone_on_device(turn, ranks):
        spec = startup.measure(info, model.decode_rows, scheduler.describe())
    source = new_source(compat.all_parts(stores[0].share())[: head.parts])
    serve(FeatureTarget, scheduler, model, verifier, startup.connect(info, replace(spec, features=source)), deployment)


def _load_head(
    assignment: Assignment, name: str, meeting_place: int | None = None
) -> tuple[SrtModel, ModelProposer, FeatureReader]:
    head, plan, deployment = _begin(assignment), assignment.plan_of(DRAFT), assignment.deployment
    policy, target_flags = deployment.policy, deployment.stages[TARGET].server_args
    most_rows = policy.prefill_chunk + max(plan.max_batch, plan.batch_limit or 0) * (2 * policy.depth + 2)
    states: list[torch.Tensor] = []

    def adapt(runner: Any) -> None:
        if policy.head == "block":
            compat.adapt_block_head(runner, head, target_flags, policy.depth + 1)
            return
        size = max(most_rows, runner.max_running_requests, USUAL_LAG * SIZES[-1])
        states.append(torch.zeros(size, head.width, dtype=runner.dtype, device=runner.device))
        compat.adapt_chain_head(runner, head, target_flags, states[0])

    runner = load_plan(plan, name, "--nebula-draft-kv-tokens", 0, meeting_place, adapt, head_config)
    model = SrtModel(runner, policy.depth, is_head=True)
    reader = FeatureReader(head, most_rows, runner.dtype, model.device)
    proposer = (
        ChainProposer(model, reader, deployment, *states)
        if states
        else BlockProposer(model, reader, deployment, partial(compat.write_block_kv, runner))
    )
    add_user_hooks(runner)
    return model, proposer, reader


@torch.no_grad()
def run_drafter(
    argument: tuple[Assignment, RankInfo], meeting_place: int, arena: int = -1, turn: int | None = None
) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    name, policy = info.address.worker_id, assignment.deployment.policy
    model, proposer, reader = _load_head(assignment, name, meeting_place)
    startup = Startup(assignment, model, proposer, own_ranks(), info.permit or arena)
    spec, _, mailbox, transfers, ranks, usage = startup.join(info, turn, model.decode_rows)
    copier = PoolCopier(transfers, model.device, current_stream(model.device))
    drafter = HeadDrafter(name, policy, spec, proposer, copier, mailbox, ranks, usage)
    drafter.reader, reader.counters = reader, usage.counters
    gc.freeze()
    drafter.run()


@torch.no_grad()
def measure(argument: tuple[Assignment, int], meeting_place: int, arena: int, result: int) -> None:
    """Write the head's Measurement to the last descriptor, in place of serving."""
    assignment, rank = argument
    model, proposer, _ = _load_head(assignment, DRAFT)
    Startup(assignment, model, proposer, own_ranks(), arena).write_profile(rank, result)
