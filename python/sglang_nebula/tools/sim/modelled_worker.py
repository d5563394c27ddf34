"""One step of a modelled worker. It has no clock or socket, so simulation and emulation both run it."""

import math
from collections.abc import Iterable
from dataclasses import replace

from sglang_nebula.draft_port.priority import Priority
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.routes import Outbox, ToWorker
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.tools.sim.device import Device, Hardware
from sglang_nebula.tools.sim.modelled_drafter import ModelledDrafter
from sglang_nebula.tools.sim.modelled_target import ModelledTarget
from sglang_nebula.tools.sim.scenario import Scenario


class ModelledWorker:
    """A target, a drafter, or a drafter that is also a target for the draft model's own requests."""

    def __init__(self, name: str, scenario: Scenario, spec: Ready, device: Device) -> None:
        policy = scenario.policy()
        self.usage = usage = Usage(name, spec.stage)
        self._hardware = hardware = Hardware(spec.profile, device, usage)
        self.priority = Priority(policy.draft_priority or 0)
        self.drafter: ModelledDrafter | None = None
        self.target: ModelledTarget | None = None
        if spec.stage is DRAFT:
            self.drafter = ModelledDrafter(name, scenario.workload, policy, spec, hardware, usage)
            policy = replace(policy, plain_batch_limit=spec.batch_limit, adaptive=False, overlap="off")
        if spec.stage in policy.answering_stages:
            self.target = ModelledTarget(scenario, policy, spec, hardware, usage)
        self._own_held_until = math.inf  # for a draft that may not come
        self._roles = [role for role in (self.drafter, self.target) if role]

    @property
    def wake_at(self) -> float:
        """While a batch runs, only the ends of copies and new messages matter."""
        if self._hardware.is_computing:
            return self._hardware.wake_at
        return min(self._hardware.wake_at, self._own_held_until, *[role.policy.wake_at for role in self._roles])

    def step(self, mail: Iterable[tuple[str, ToWorker]], now: float) -> Outbox:
        self._hardware.collect(now)
        for sender, message in mail:
            if self.drafter:
                self.drafter.receive(sender, message, now)
            if self.target:
                self.target.receive(message, now)
        for role in self._roles:
            role.start_copies(now)
        if not self._hardware.is_computing:
            self._launch(now)
        return [message for role in self._roles for message in role.take()]

    def _launch(self, now: float) -> None:
        if not (self.drafter and self.target):
            self._roles[0].launch(now)
            return
        drafts, own = self.drafter.policy.queue, self.target
        draft_since, expected_at = next(iter(drafts.ready.values()), None), drafts.next_expected_at(now)
        is_own = self.priority.serves_own(own.ready_since, own.predicted_s(now), draft_since, expected_at, now)
        self._own_held_until = expected_at if expected_at is not None and expected_at > now else math.inf
        if (own if is_own else self.drafter).launch(now):
            self.priority.ran(own=is_own)
