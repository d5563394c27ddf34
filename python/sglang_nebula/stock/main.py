"""The process of a target with one of SGLang's own drafters, from loading both to serving."""

import torch

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.compat.loading import add_user_hooks, load_scheduler, use_threads, worker_name
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.compat.ranks import own_ranks
from sglang_nebula.launch.deployment import Assignment
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.stock.compat import StockScheduler
from sglang_nebula.stock.target import StockTarget
from sglang_nebula.stock.verifier import StockVerifier
from sglang_nebula.target.main import serve
from sglang_nebula.worker.heartbeat import report_loading
from sglang_nebula.worker.services import Startup


@torch.no_grad()
def run(argument: tuple[Assignment, RankInfo], meeting_place: int, arena: int = -1, turn: int | None = None) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    use_threads(assignment.worker)
    plan, deployment = assignment.plan_of(TARGET), assignment.deployment
    name = worker_name(plan, info.address.worker_id, info.rank)
    scheduler = load_scheduler(plan, name, "--nebula-target-kv-tokens", info.rank, meeting_place, StockScheduler)
    model = SrtModel(scheduler.runner, deployment.policy.depth, verifies=False, heads=scheduler.draft_runners)
    if scheduler.require_mlp_sync:
        model.plan_across_ranks(scheduler.dp_attn_adapter.prepare_mlp_sync_batch)
    add_user_hooks(scheduler.runner)
    verifier = StockVerifier(model, model.decode_rows)
    startup = Startup(assignment, model, verifier, own_ranks(), info.permit or arena)
    services = startup.join(info, turn, model.decode_rows, scheduler.describe())
    serve(StockTarget, scheduler, model, verifier, services, deployment)
