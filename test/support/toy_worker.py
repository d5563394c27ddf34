"""In place of a server's worker process: the same loop and KV paths, around the toy model. Ranks are replicas."""

from sglang_nebula.cluster.sockets import Link
from sglang_nebula.kv.arena import HostArena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.remote import RemoteArena
from sglang_nebula.kv.streams import InlineStream
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.worker.drafter import ModelDrafter
from sglang_nebula.worker.loop import Worker
from sglang_nebula.worker.verifier import Verifier
from support.frontend import ready
from support.toy import ToyModel, logit_table

TABLE, SLOTS = logit_table(40), 256


def run_worker(argument, meeting_place, descriptor=None):
    assignment, info = argument
    assert "secret" not in repr(assignment), "an API key has left the coordinator"
    stage, deployment, model = assignment.worker.stage, assignment.deployment, ToyModel(TABLE, SLOTS + 1)
    size = deployment.arena_pages(stage), model.planes.token_shape
    arena = RemoteArena(info.permit, *size) if info.permit else HostArena(descriptor, *size, model.device)
    compute = ModelDrafter(model, deployment.policy.depth, 40) if stage is Stage.DRAFT else Verifier(model)
    dma = DmaWorker(model.planes, arena, chunk_bytes=16 * model.planes.token_bytes)
    spec = ready(stage, batch_limit=2, num_slots=SLOTS, round_s=0.001)
    Worker(Link(info.address, info.rank), spec, compute, dma, InlineStream()).run()
