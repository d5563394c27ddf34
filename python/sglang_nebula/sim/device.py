"""What a model would do with a batch, and how long it would take. Simulation and emulation share this."""

from collections.abc import Iterable
from random import Random

from sglang_nebula.core.costs import Load
from sglang_nebula.core.messages import Outcome, Ready, Stage, Work
from sglang_nebula.sim.scenario import Workload


class Device:
    def __init__(self, worker_id: str, spec: Ready, workload: Workload, depth: int) -> None:
        self._profile = spec.profile
        self._is_drafter = spec.stage is Stage.DRAFT
        self._round_lag = depth + 1 if self._is_drafter else 1
        self._workload = workload
        self._rng = Random(f"{workload.seed} {worker_id}")

    def run(self, jobs: Iterable[tuple[Work, bool]]) -> tuple[list[Outcome], float]:
        """Each job is its work and whether that ends a turn. Returns the outcomes, and the seconds."""
        outcomes = []
        rounds = context_tokens = prefill_tokens = 0
        for work, ends_turn in jobs:
            lag = work.end - work.trusted
            if not ends_turn or lag > self._round_lag:
                prefill_tokens += lag
            if ends_turn and (self._is_drafter or lag == 1):
                rounds += 1
                context_tokens += work.end
            if self._is_drafter or not ends_turn:
                outcomes.append(Outcome(work.epoch, [0] * work.depth))
            else:
                accepted = self._workload.accepted(len(work.proposals), self._rng)
                outcomes.append(Outcome(work.epoch, [0] * (accepted + 1), accepted))
        return outcomes, self._profile.compute_s(Load(rounds, context_tokens, prefill_tokens))
