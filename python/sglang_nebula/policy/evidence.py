"""A running estimate of a chance."""

from dataclasses import dataclass


@dataclass(slots=True)
class Evidence:
    successes: float = 0.0
    trials: float = 0.0

    def add(self, successes: float, trials: float, memory: float) -> None:
        """Older evidence fades, so that about `memory` trials count."""
        kept = (1 - 1 / memory) ** trials
        self.successes = self.successes * kept + successes
        self.trials = self.trials * kept + trials

    def chance(self, prior: float, weight: float) -> float:
        """`prior` counts as `weight` trials."""
        return (self.successes + prior * weight) / (self.trials + weight)
