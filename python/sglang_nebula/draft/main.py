"""The process of a drafter with a model, from loading it to serving."""

import gc

import torch

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.compat.loading import add_user_hooks, load_plan, use_threads, worker_name
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.compat.ranks import own_ranks
from sglang_nebula.draft.drafter import Drafter
from sglang_nebula.draft.model_proposer import ModelProposer, PoolCopier
from sglang_nebula.draft.recurrent_proposer import RecurrentProposer
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.launch.deployment import Assignment, Deployment
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.worker.heartbeat import report_loading
from sglang_nebula.worker.services import Startup


def proposer_for(model: SrtModel, deployment: Deployment) -> ModelProposer:
    policy, vocab_size = deployment.policy, deployment.target_vocab_size
    if model.has_state:
        return RecurrentProposer(model, model.row_states(), policy.depth, vocab_size, confidences=policy.selective)
    return ModelProposer(model, policy.depth, vocab_size, confidences=policy.selective)


def _load(assignment: Assignment, name: str, rank: int, meeting_place: int) -> SrtModel:
    plan = assignment.plan_of(DRAFT)
    use_threads(assignment.worker)
    runner = load_plan(plan, worker_name(plan, name, rank), "--nebula-draft-kv-tokens", rank, meeting_place)
    model = SrtModel(runner, assignment.deployment.policy.depth)
    add_user_hooks(runner)
    return model


@torch.no_grad()
def run(argument: tuple[Assignment, RankInfo], meeting_place: int, arena: int = -1, turn: int | None = None) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    name, policy = info.address.worker_id, assignment.deployment.policy
    model = _load(assignment, name, info.rank, meeting_place)
    proposer = proposer_for(model, assignment.deployment)
    startup = Startup(assignment, model, proposer, own_ranks(), info.permit or arena)
    spec, _, mailbox, transfers, ranks, usage = startup.join(info, turn, model.decode_rows)
    copier = PoolCopier(transfers, model.device, current_stream(model.device))
    gc.freeze()
    Drafter(name, policy, spec, proposer, copier, mailbox, ranks, usage).run()


@torch.no_grad()
def measure(argument: tuple[Assignment, int], meeting_place: int, arena: int, result: int) -> None:
    """Write a Measurement to the last descriptor, in place of serving."""
    assignment, rank = argument
    model = _load(assignment, DRAFT, rank, meeting_place)
    proposer = proposer_for(model, assignment.deployment)
    Startup(assignment, model, proposer, own_ranks(), arena).write_profile(rank, result)
