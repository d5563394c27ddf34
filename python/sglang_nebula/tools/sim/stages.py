"""A pipeline's stages in virtual time, with its guesses and its length predictor. The true token is always 0."""

from collections.abc import Callable
from functools import partial
from random import Random

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.forecast import HORIZONS
from sglang_nebula.tools.sim.clock import Clock
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.workload import draw_chance

# Of Spexis's length predictor on Spec-Bench, by horizon.
PRECISIONS = (0.761, 0.784, 0.826, 0.870, 0.857)
_RECALLS = (0.539, 0.588, 0.658, 0.690, 0.628)


class Stages:
    def __init__(
        self, scenario: Scenario, clock: Clock, on_passed: Callable[[], None], on_judged: Callable[[float], None]
    ) -> None:
        """The first stage calls `on_passed` after a step, and the last `on_judged`, with its seconds."""
        self._scenario, self._clock, self._on_passed, self._on_judged = scenario, clock, on_passed, on_judged
        self._plain = scenario.split.costs(scenario.profile, guesses=False)
        self._guessing = scenario.split.costs(scenario.profile, guesses=True)
        self._free_at = [0.0] * scenario.layout.pp_size
        self._rng = Random(f"{scenario.workload.seed} stages")

    def run(self, load: Load, *, guesses: bool) -> None:
        time = self._clock.now
        for stage, free_at in enumerate(self._free_at):
            seconds = (self._guessing if guesses and stage == 0 else self._plain).compute_s(load)
            time = self._free_at[stage] = max(time, free_at) + seconds
            if stage == 0:
                self._clock.at(time, self._on_passed)
        self._clock.at(time, partial(self._on_judged, seconds))

    def guess(self) -> tuple[int, float]:
        """A token, and the confidence in it."""
        confidence = draw_chance(self._scenario.workload.acceptance, self._rng)
        return int(self._rng.random() >= confidence), confidence

    def new_predictor(self) -> Callable[[int], int]:
        """For one request: from the tokens that remain, the bound that is predicted."""
        return partial(_predict, self._rng.random(), self._rng.random())


def _predict(for_a_hit: float, for_a_false_alarm: float, remaining: int) -> int:
    """It errs on whole requests: it misses some ends, and expects others up to twice too soon."""
    for horizon, precision, recall in zip(HORIZONS, PRECISIONS, _RECALLS, strict=True):
        if remaining <= horizon and for_a_hit < recall:
            return horizon
        if horizon < remaining <= 2 * horizon and for_a_false_alarm < recall * (1 / precision - 1):
            return horizon
    return 0
