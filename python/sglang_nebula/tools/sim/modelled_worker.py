"""One step of a modelled worker. It has no clock or socket, so simulation and emulation both run it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import cast

from sglang_nebula.draft_port.priority import Priority
from sglang_nebula.draft_port.settings import PortPolicy
from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.routes import Outbox, ToWorker
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.workers import Heartbeat, Ready
from sglang_nebula.tools.sim.device import Device, Hardware
from sglang_nebula.tools.sim.host_time import HostThread
from sglang_nebula.tools.sim.modelled_drafter import ModelledDrafter
from sglang_nebula.tools.sim.modelled_target import ModelledTarget
from sglang_nebula.tools.sim.scenario import Scenario


class ModelledWorker:
    """A target, a drafter, a target that holds a drafter, or a drafter that answers the draft model's own requests."""

    def __init__(self, name: str, scenario: Scenario, spec: Ready, device: Device) -> None:
        policy, costs = scenario.policy(), scenario.host_costs
        self.usage = Usage(name, spec.stage)
        self.draft_usage = Usage(name, DRAFT) if spec.drafter else None
        port = policy if isinstance(policy, PortPolicy) else PortPolicy()
        self.priority = Priority(port.draft_priority, port.draft_share)
        self.drafter: ModelledDrafter | None = None
        self.target: ModelledTarget | None = None
        self._name = name
        self.host = HostThread()
        self._hardware: list[Hardware] = []  # one for each role
        if (draft_spec := spec.drafter or spec).stage is DRAFT:
            usage = self.draft_usage or self.usage
            self._hardware.append(Hardware(draft_spec.profile, device, usage, partial(self._prepare, costs.of_drafter)))
            self.drafter = ModelledDrafter(name, scenario.workload, policy, draft_spec, self._hardware[-1], usage)
        if spec.stage is DRAFT:
            policy = replace(policy, plain_batch_limit=spec.batch_limit, adaptive=False, overlap="off")
        if spec.stage in policy.answering_stages:
            self._hardware.append(Hardware(spec.profile, device, self.usage, partial(self._prepare, costs.of_target)))
            self.target = ModelledTarget(scenario, policy, spec, self._hardware[-1], self.usage)
        self._roles = [role for role in (self.drafter, self.target) if role]
        self._own_held_until = math.inf  # for a draft that may not come
        self._has_queued_draft = False  # the latest draft was one
        self._ready_times: list[float] = []  # of the requests of the next batch

    @property
    def wake_at(self) -> float:
        """While a batch runs, only the ends of copies and new messages matter."""
        wake_at = min([each.wake_at for each in self._hardware])
        if self._is_computing:
            return wake_at
        return min(wake_at, self._own_held_until, *[role.policy.wake_at for role in self._roles])

    def step(self, mail: Iterable[tuple[str, ToWorker]], now: float) -> Outbox:
        for hardware in self._hardware:
            hardware.collect(now)
        for sender, message in mail:
            self._receive(sender, message, now)
        messages = self._take(now) if self.draft_usage else []
        for role in self._roles:
            role.start_copies(now)
        if not self._is_computing:
            self._launch(now)
        elif self.target and self._has_queued_draft and not self._hardware[-1].is_computing:
            self._launch_answers(self.target, now)
        elif self.target and not (self._ready_times or self.target.policy.tables_after() is None):
            self._ready_times = [now]  # of a successor, which the target launches as this batch ends
        if self.draft_usage and not self._hardware[0].is_computing:
            messages += self._queue_draft(now)
        return messages + [message for role in self._roles for message in role.take()]

    def heartbeat(self, now: float) -> Heartbeat:
        heartbeat = self.usage.heartbeat(now)
        if self.draft_usage:
            inner = self.draft_usage.heartbeat(now)
            heartbeat.counters += inner.counters
            heartbeat.passes += inner.passes
            heartbeat.copies += inner.copies
        return heartbeat

    @property
    def _is_computing(self) -> bool:
        return self._hardware[0].is_computing or self._hardware[-1].is_computing

    def _receive(self, sender: str, message: ToWorker, now: float) -> None:
        if self.drafter:
            self.drafter.receive(sender, message, now)
        if self.target:
            self.target.receive(message, now)

    def _take(self, now: float) -> Outbox:
        """What a target and the drafter inside it say to each other arrives before the next batch is chosen."""
        messages: Outbox = []
        for role in self._roles:
            for address, message in role.take():
                if address == self._name:
                    self._receive(address, cast(ToWorker, message), now)
                else:
                    messages.append((address, message))
        return messages

    def _launch(self, now: float) -> None:
        drafter, target = self.drafter, self.target
        if drafter and target and not self.draft_usage:
            self._share(drafter, target, now)
            return
        if drafter and target and target.policy.holdings.by_lease:
            drafter.policy.queue.expected.clear()  # to wait for more asks would idle a device that has other work
        if not (drafter and self._launch_drafts(drafter, now)) and target:
            self._launch_answers(target, now)

    def _share(self, drafter: ModelledDrafter, own: ModelledTarget, now: float) -> None:
        drafts = drafter.policy.queue
        draft_since, expected_at = next(iter(drafts.ready.values()), None), drafts.next_expected_at(now)
        own_s = own.predicted_s(now)
        is_own = self.priority.serves_own(own.ready_since, own_s, draft_since, expected_at, now)
        self._own_held_until = expected_at if expected_at is not None and expected_at > now else math.inf
        if is_own and self._launch_answers(own, now):
            self.priority.ran_own(own_s)
        elif self._launch_drafts(drafter, now):
            self.priority.ran_drafts()

    def _launch_drafts(self, drafter: ModelledDrafter, now: float) -> bool:
        self._ready_times, self._has_queued_draft = list(drafter.policy.queue.ready.values()), False
        return drafter.launch(drafter.policy.next_batch(now), now)

    def _queue_draft(self, now: float) -> Outbox:
        drafter, target = self.drafter, self.target
        if not (drafter and target and (asks := target.policy.ask_queued(self._name, now))):
            return []
        messages = self._take(now)
        drafter.start_copies(now)
        self._ready_times, self._has_queued_draft = [], True
        drafter.launch(drafter.policy.queued_batch(asks, now), now)
        return messages + self._take(now)

    def _launch_answers(self, target: ModelledTarget, now: float) -> bool:
        self._ready_times = target.policy.ready_times
        return target.launch(now)

    def _prepare(self, host_s: Callable[[Load], float], load: Load, now: float) -> float:
        """The host starts on a batch when its last member is ready, and on a prefill when a round could have run."""
        members, self._ready_times = self._ready_times[: load.rounds or 1], []
        return self.host.prepare(host_s(load), members[-1] if members else now, now)
