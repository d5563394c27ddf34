"""What a batch costs its worker's host, besides the model's passes. benchmark/simulator.md says how it counts."""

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
    message_s: float = 0.0  # from one worker's process to another's on the same machine

    def of_drafter(self, load: Load) -> float:
        return self.draft.seconds(load)

    def of_target(self, load: Load) -> float:
        return (self.verification if load.proposals else self.plain_step).seconds(load)


# By benchmark/step_costs.py, on the machines that benchmark/simulator.md names.
MEASURED = HostCosts(
    stock_step=HostCost(495e-6, 7.4e-6),
    plain_step=HostCost(316e-6, 5.2e-6),
    verification=HostCost(576e-6, 17.6e-6),
    draft=HostCost(627e-6, 14.3e-6),
    message_s=310e-6,
)


class HostThread:
    """An overlap loop. It works on a batch once the inputs are there, while the device runs the one before."""

    def __init__(self) -> None:
        self._free_at = self._done_s = 0.0

    def prepare(self, seconds: float, inputs_at: float, now: float) -> float:
        """Returns when the batch can start, on a device that is free `now`."""
        seconds, self._done_s = max(seconds - self._done_s, 0.0), 0.0
        self._free_at = max(max(self._free_at, inputs_at) + seconds, now)
        return self._free_at

    def worked(self, start: float, end: float) -> None:
        """An emulated worker really runs the policy and the sockets, which a batch's cost includes already."""
        self._done_s += max(end - max(start, self._free_at), 0.0)
