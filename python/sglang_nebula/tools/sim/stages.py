"""A pipeline's stages in virtual time. The true token is always 0."""

from collections.abc import Callable
from functools import partial
from random import Random

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.forecast import HORIZONS
from sglang_nebula.spexis.messages import Guess, Guessed, Judged, Outcome, Step, Work
from sglang_nebula.tools.sim.clock import Clock
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.workload import draw_chance

# Of the paper's length predictor on Spec-Bench, by horizon.
PRECISIONS = (0.761, 0.784, 0.826, 0.870, 0.857)
_RECALLS = (0.539, 0.588, 0.658, 0.690, 0.628)


class Stages:
    def __init__(self, scenario: Scenario, clock: Clock, report: Callable[[Guessed | Judged], None]) -> None:
        self.final_lengths: dict[int, int] = {}  # by epoch
        self._scenario = scenario
        self._clock = clock
        self._report = report
        self._plain = scenario.split.costs(scenario.profile, guesses=False)
        self._guessing = scenario.split.costs(scenario.profile, guesses=True)
        self._free_at = [0.0] * scenario.layout.pp_size
        self._rng = Random(f"{scenario.workload.seed} stages")
        self._lengths: dict[int, int] = {}  # of the tokens told
        self._luck: dict[int, tuple[float, float]] = {}

    def run(self, step: Step) -> None:
        for epoch in step.released:
            del self._lengths[epoch], self._luck[epoch], self.final_lengths[epoch]
        for epoch in step.joined:
            self._lengths[epoch], self._luck[epoch] = 0, (self._rng.random(), self._rng.random())
        guesses, verdicts, context_tokens, prefill_tokens = [], [], 0, 0
        for work in step.work:
            self._lengths[work.epoch] += len(work.new_tokens)
            yields_token = work.end >= self._lengths[work.epoch]
            verdicts.append(Outcome(work.epoch, 0 if yields_token else None))
            if yields_token and work.end - work.start == 1:
                guesses.append(self._guess(work))
                context_tokens += work.end
            else:
                prefill_tokens += work.end - work.start
        load, time = Load(len(guesses), context_tokens, prefill_tokens), self._clock.now
        for stage, free_at in enumerate(self._free_at):
            is_guessing = stage == 0 and any(each.token is not None for each in guesses)
            seconds = (self._guessing if is_guessing else self._plain).compute_s(load)
            time = self._free_at[stage] = max(time, free_at) + seconds
            if stage == 0:
                self._clock.at(time, partial(self._report, Guessed(step.id, guesses, seconds)))
        self._clock.at(time, partial(self._report, Judged(step.id, verdicts, seconds)))

    def _guess(self, work: Work) -> Guess:
        guess = Guess(work.epoch)
        if work.wants_guess:
            guess.confidence = draw_chance(self._scenario.workload.acceptance, self._rng)
            guess.token = int(self._rng.random() >= guess.confidence)
        if self._scenario.layout.length_aware == "predictor":
            guess.ends_within = self._predict(self.final_lengths[work.epoch] - work.end, *self._luck[work.epoch])
        return guess

    @staticmethod
    def _predict(remaining: int, for_a_hit: float, for_a_false_alarm: float) -> int:
        """It errs on whole requests: it misses some ends, and expects others up to twice too soon."""
        for horizon, precision, recall in zip(HORIZONS, PRECISIONS, _RECALLS, strict=True):
            if remaining <= horizon and for_a_hit < recall:
                return horizon
            if horizon < remaining <= 2 * horizon and for_a_false_alarm < recall * (1 / precision - 1):
                return horizon
        return 0
