"""The process of a target that holds a drafter, from loading both models to serving."""

from functools import partial

import torch
from msgspec.structs import replace

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.colocated.drafter import InnerDrafter
from sglang_nebula.colocated.target import DraftingTarget
from sglang_nebula.compat.loading import add_user_hooks, load_second_model, with_draft_memory
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.compat.ranks import own_ranks
from sglang_nebula.draft.main import proposer_for
from sglang_nebula.launch.deployment import Assignment
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.workers import inner_drafter_name
from sglang_nebula.target.main import load, serve
from sglang_nebula.worker.heartbeat import report_loading
from sglang_nebula.worker.services import Startup, alone_on_device


@torch.no_grad()
def run(
    argument: tuple[Assignment, RankInfo], meeting_place: int, arena: int, draft_arena: int, turn: int | None = None
) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    deployment, name = assignment.deployment, info.address.worker_id
    scheduler, model, verifier = load(assignment, name, info.rank, meeting_place)
    ranks = own_ranks()  # the target's, which a draft model that is not split has too
    startup = Startup(assignment, model, verifier, ranks, arena)

    runner, scope = load_second_model(deployment.stages[DRAFT], inner_drafter_name(name), "--nebula-draft-kv-tokens")
    with scope():
        draft_model = SrtModel(runner, deployment.policy.depth)
        add_user_hooks(runner)
        proposer = proposer_for(draft_model, deployment)
        draft_startup = Startup(assignment.of_its_drafter(), draft_model, proposer, ranks, draft_arena)

    with alone_on_device(turn, ranks):
        spec = startup.measure(info, model.decode_rows, with_draft_memory(scheduler.describe(), runner))
        with scope():
            draft_spec = draft_startup.measure(info, draft_model.decode_rows)
    draft_usage = Usage(inner_drafter_name(name), DRAFT)
    services = startup.connect(info, replace(spec, drafter=draft_spec), draft_usage)
    draft_services = draft_startup.services(draft_spec, services.mailbox, draft_usage)
    drafter = InnerDrafter(name, deployment.policy, proposer, draft_services, scheduler, scope)
    serve(partial(DraftingTarget, name=name, drafter=drafter), scheduler, model, verifier, services, deployment)
