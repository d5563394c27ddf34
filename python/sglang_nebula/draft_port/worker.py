"""A drafter that is also a target of the draft model, with no proposals. Each role has half of its KV pool."""

import gc
import math
from dataclasses import replace
from functools import partial

import torch

from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.compat.ranks import own_ranks
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.compat.server_state import read_scheduler
from sglang_nebula.draft.drafter import Drafter
from sglang_nebula.draft.main import proposer_for
from sglang_nebula.draft.model_proposer import PoolCopier
from sglang_nebula.draft_port.priority import Priority
from sglang_nebula.draft_port.settings import PortPolicy
from sglang_nebula.launch.deployment import Assignment
from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.routes import ToWorker
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.target.main import load
from sglang_nebula.target.target import Target
from sglang_nebula.target.verifier import Verifier
from sglang_nebula.worker.heartbeat import report_loading
from sglang_nebula.worker.services import Services, Startup


class SharedDrafter(Target):
    def __init__(
        self, scheduler: TargetScheduler, verifier: Verifier, services: Services, policy: Policy, drafter: Drafter
    ) -> None:
        own = replace(policy, adaptive=False, selective=False, overlap="off", lease_rounds=None, length_aware=False)
        super().__init__(scheduler, verifier, services, replace(own, plain_batch_limit=services.spec.batch_limit))
        self._drafter = drafter
        assert isinstance(policy, PortPolicy)
        self._priority = Priority(policy.draft_priority, policy.draft_share)
        self._own_since: float | None = None  # since when its own requests have had work ready
        self._held_until = math.inf  # for a draft that may not come

    @property
    def wake_at(self) -> float:
        return min(super().wake_at, self._drafter.policy.wake_at, self._held_until)

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        super().receive(sender, message, now)
        self._drafter.receive(sender, message, now)

    def plan(self, now: float, *, may_compute: bool = True) -> bool:
        """A batch of drafts runs to its end here. One of its own requests is left to SGLang's loop."""
        with self._scheduler.computing():
            self._drafter.move_kv(now)
        serves_own = self._serves_own(now)
        if super().plan(now, may_compute=serves_own):
            self._own_since = None
            self._priority.ran_own(self.policy.costs.compute_s(self._launches[-1].batch.load))
            return True
        if self._drafter.policy.queue.ready:
            self._scheduler.commit_now()
            with self._scheduler.computing():
                has_batch = self._drafter.launch(now)
            if has_batch:
                self._drafter.commit()
                self._priority.ran_drafts()
                self._has_progressed = True
        return False

    def _serves_own(self, now: float) -> bool:
        has_work = self.policy.has_ready or self._scheduler.has_prefill or self._scheduler.is_compiling
        self._own_since = (self._own_since or now) if has_work else None
        drafts = self._drafter.policy.queue
        expected_at = drafts.next_expected_at(now)
        own_s = self.policy.costs.compute_s(Load(max(len(self.policy.holdings.by_lease), 1), 0))
        serves = self._priority.serves_own(
            self._own_since, own_s, next(iter(drafts.ready.values()), None), expected_at, now
        )
        self._held_until = expected_at if has_work and not serves and expected_at and expected_at > now else math.inf
        return serves


@torch.no_grad()
def run(argument: tuple[Assignment, RankInfo], meeting_place: int, arena: int = -1, turn: int | None = None) -> None:
    assignment, info = argument
    report_loading(info.address, info.rank)
    deployment, name = assignment.deployment, info.address.worker_id
    scheduler, model, verifier = load(assignment, name, info.rank, meeting_place)
    proposer = proposer_for(model, deployment)
    num_rows, num_slots = model.decode_rows // 2, deployment.stages[DRAFT].pool_tokens // 2
    num_slots -= num_slots % model.page_size
    scheduler.set_aside(num_rows, num_slots)
    startup = Startup(assignment, model, proposer, own_ranks(), info.permit or arena)
    services = spec, _, mailbox, transfers, ranks, usage = startup.join(
        info, turn, num_rows, scheduler.describe(), num_slots
    )
    usage.read_scheduler = partial(read_scheduler, scheduler)
    copier = PoolCopier(transfers, model.device, scheduler.compute_stream)
    drafter = Drafter(name, deployment.policy, spec, proposer, copier, mailbox, ranks, usage)
    worker = SharedDrafter(scheduler, verifier, services, deployment.policy, drafter)
    gc.freeze()
    scheduler.serve(worker, lambda: model.used_graph)
