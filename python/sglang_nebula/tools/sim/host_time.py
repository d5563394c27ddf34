"""What a batch costs its worker's host, besides the model's passes. docs/planning.md says how it is charged."""

from typing import NamedTuple

from sglang_nebula.policy.costs import Load


class HostCost(NamedTuple):
    batch_s: float = 0.0
    request_s: float = 0.0

    def seconds(self, load: Load) -> float:
        return self.batch_s + self.request_s * (load.chains or load.rounds)


class HostCosts(NamedTuple):
    stock_step: HostCost = HostCost()  # in SGLang's own Scheduler
    plain_step: HostCost = HostCost()  # in our target
    verification: HostCost = HostCost()
    draft: HostCost = HostCost()  # all steps of a round

    def of_drafter(self, load: Load) -> float:
        return self.draft.seconds(load)

    def of_target(self, load: Load) -> float:
        return (self.verification if load.proposals else self.plain_step).seconds(load)


# CPU time outside `ModelRunner.forward`, on the machine of docs/results.md.
MEASURED = HostCosts(
    stock_step=HostCost(506e-6, 12.2e-6),  # benchmark/step_costs.py
    plain_step=HostCost(506e-6, 18.2e-6),  # 6 us a token more, by `benchmark/host.py throughput`
    # 30 and 20 us a round in batches of 64, by `benchmark/host.py round`
    verification=HostCost(800e-6, 17.5e-6),
    draft=HostCost(600e-6, 10.6e-6),
)


class HostThread:
    """An overlap loop. It works on a batch once the inputs are there, while the device runs the one before."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def prepare(self, seconds: float, inputs_at: float, now: float) -> float:
        """Returns when the batch can start, on a device that is free `now`."""
        self._free_at = max(max(self._free_at, inputs_at) + seconds, now)
        return self._free_at
