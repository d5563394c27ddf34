"""The draft model's own clients. They send bursts for as long as the workload runs, and are measured until it ends."""

import math
from random import Random

from sglang_nebula.tools.sim.records import Life
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.workload import Job

_BURST = 16  # requests


class Background:
    def __init__(self, scenario: Scenario, lives: list[Life], start: float) -> None:
        self._job = Job(scenario.workload.prompt_tokens, scenario.workload.new_tokens)
        self._bursts_per_s = scenario.own_tokens_per_s / self._job.new_tokens / _BURST
        self._rng = Random(f"{scenario.workload.seed} background")
        self._lives = lives
        self.next_burst_at = start if self._bursts_per_s else math.inf

    def arrivals(self, now: float) -> list[Life]:
        arrived = []
        while self.next_burst_at <= now:
            arrived += [Life(self.next_burst_at, self._job) for _ in range(_BURST)]
            self.next_burst_at += self._rng.expovariate(self._bursts_per_s)
        self._lives += arrived
        return arrived

    def answered(self, life: Life, now: float) -> None:
        """It has got a token."""
        _note_wait(life, now)
        life.ended_at = now

    def stop(self, now: float) -> None:
        for life in self._lives:
            if life.tokens < life.job.new_tokens:
                _note_wait(life, now)


def _note_wait(life: Life, now: float) -> None:
    life.longest_wait_s = max(life.longest_wait_s, now - (life.ended_at or life.arrived_at))
