"""A drafter around the real `DrafterPolicy`. Its model only takes time, and each proposal is right by chance."""

from bisect import bisect
from functools import partial
from itertools import accumulate
from random import Random

from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.draft_request import Ask
from sglang_nebula.policy.worker.drafter import Draft, DraftBatch, DrafterPolicy, Job
from sglang_nebula.policy.worker.outcomes import RANK_SHARES
from sglang_nebula.policy.worker.speculation import HEAD_KEEPS
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import Reroute
from sglang_nebula.protocol.rounds import Proposals
from sglang_nebula.protocol.routes import ROUTER, Outbox, ToWorker
from sglang_nebula.protocol.workers import Call, Ready
from sglang_nebula.tools.sim.device import Hardware
from sglang_nebula.tools.sim.modelled_target import RIGHT, WRONG, count_accepted
from sglang_nebula.tools.sim.scenario import UNLIMITED
from sglang_nebula.tools.sim.workload import Workload, draw_chance

_UP_TO_RANK = list(accumulate(RANK_SHARES))


class ModelledDrafter:
    def __init__(
        self, name: str, workload: Workload, policy: Policy, spec: Ready, hardware: Hardware, usage: Usage
    ) -> None:
        self.policy = DrafterPolicy(name, policy, spec, usage)
        self._workload, self._hardware = workload, hardware
        self._is_selective = policy.selective
        self._kept_ahead = HEAD_KEEPS if policy.head else 1.0
        self._rng = Random(f"{workload.seed} {name}")

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        if not isinstance(message, Reroute | Proposals | Call):
            self.policy.receive(sender, message, now)

    def start_copies(self, now: float) -> None:
        policy = self.policy
        if copies := policy.plan_write_back(now, UNLIMITED):
            self._hardware.write_back(sum(len(slots) for _, slots in copies), policy.holdings.write_back_ended, now)
        if spans := policy.plan_restores(now):
            self._hardware.restore(sum(end - start for _, start, end in spans), partial(policy.restored, spans), now)

    def launch(self, batch: DraftBatch | None, now: float) -> bool:
        """Returns whether there was a batch."""
        if batch:
            self._hardware.compute(batch.load, partial(self._commit, batch), now)
        return batch is not None

    def take(self) -> Outbox:
        messages = self.policy.take()
        if progress := self.policy.holdings.take_progress():
            messages.append((ROUTER, progress))
        return messages

    def acceptance(self, request: int, now: float) -> float:
        """The chance that a proposal is right, if those before it are."""
        return self._workload.acceptance

    def _commit(self, batch: DraftBatch, seconds: float, now: float) -> None:
        drafts: list[Draft] = []
        for job in batch.jobs:
            acceptance = self.acceptance(job.request.request, now)
            if job.ask and job.branches:
                drafts += self._look_ahead(job, job.ask, acceptance * self._kept_ahead)
            elif job.ask:
                tokens, chances = self._draft(job.ask.depth, acceptance)
                verdict = [] if job.verdict is None else [RIGHT] * (count_accepted(job.ask.assumed) + 1)
                drafts.append((verdict + tokens, chances))
            else:
                drafts.append(([], []))
        self.policy.commit(batch, drafts, seconds, now)

    def _look_ahead(self, job: Job, ask: Ask, acceptance: float) -> list[Draft]:
        """Where the draft is wrong, the target's token has each rank as often as was measured on real models."""
        accepted = count_accepted(ask.assumed)
        is_right = accepted == len(ask.assumed) and self._rng.random() < acceptance
        rank = 0 if is_right else 1 + bisect(_UP_TO_RANK, self._rng.random())
        tokens, chances = self._draft(ask.depth, acceptance)
        hit, miss = ([RIGHT, *tokens], chances and [1.0, *chances]), ([WRONG, *tokens], chances and [0.0, *chances])
        return [hit if each[:2] == (accepted, rank) else miss for each in job.branches]

    def _draft(self, depth: int, acceptance: float) -> Draft:
        """The proposals, and for selective speculation the chance of each."""
        random = self._rng.random
        if not self._is_selective:
            return [RIGHT if random() < acceptance else WRONG for _ in range(depth)], []
        chances = [draw_chance(acceptance, self._rng) for _ in range(depth)]
        return [RIGHT if random() < chance else WRONG for chance in chances], chances
