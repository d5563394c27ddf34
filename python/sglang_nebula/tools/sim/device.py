"""What a model would do with a batch, and how long it would take. Simulation and emulation share this."""

from collections.abc import Iterable
from random import Random

from sglang_nebula.core.messages import Outcome, Ready, Work
from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.settings import Policy
from sglang_nebula.tools.sim.scenario import Workload, draw_chance

# For selective speculation, each proposal has a chance of its own, which is also its token, in these units.
_CERTAIN = 1000


class Device:
    def __init__(self, worker_id: str, spec: Ready, workload: Workload, policy: Policy) -> None:
        self._profile = spec.profile
        self._draft_lag = policy.depth + 1
        self._selective = policy.selective
        self._workload = workload
        self._rng = Random(f"{workload.seed} {worker_id}")

    def run(self, jobs: Iterable[tuple[Work, bool]]) -> tuple[list[Outcome], float]:
        """Each job is its work and whether that ends a turn. Returns the outcomes, and the seconds."""
        outcomes = []
        rounds = context_tokens = prefill_tokens = proposals = steps = 0
        for work, ends_turn in jobs:
            lag = work.end - work.trusted
            if not ends_turn or lag > (self._draft_lag if work.depth else 1):
                prefill_tokens += lag
            if ends_turn and (work.depth or lag == 1):
                rounds += 1
                context_tokens += work.end
            if work.depth or not ends_turn:
                steps = work.depth if work.depth > steps else steps
                outcomes.append(self._draft(work))
            else:
                proposals += len(work.proposals)
                outcomes.append(self._verify(work))
        load = Load(rounds, context_tokens, prefill_tokens, proposals, steps or 1)
        return outcomes, self._profile.compute_s(load)

    def _draft(self, work: Work) -> Outcome:
        outcome = self._propose(work)
        if work.assumed is not None:
            # A lookahead begins with a guess at the target's own token, which is always 0.
            outcome.tokens[0] = int(self._rng.random() >= self._workload.acceptance)
        return outcome

    def _propose(self, work: Work) -> Outcome:
        if not self._selective:
            return Outcome(work.epoch, [0] * work.depth)
        chances = [draw_chance(self._workload.acceptance, self._rng) for _ in range(work.depth)]
        return Outcome(work.epoch, [round(chance * _CERTAIN) for chance in chances], confidences=chances)

    def _verify(self, work: Work) -> Outcome:
        if self._selective:
            passed = [self._rng.random() * _CERTAIN < token for token in work.proposals]
            accepted = [*passed, False].index(False)
        else:
            accepted = self._workload.accepted(len(work.proposals), self._rng)
        return Outcome(work.epoch, [0] * (accepted + 1), accepted)
