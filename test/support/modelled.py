"""Whole servers of modelled workers with made-up costs, in virtual time."""

from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from sglang_nebula.draft_port.settings import PortPolicy
from sglang_nebula.policy.settings import Policy
from sglang_nebula.profiles.format import load_profile
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.tools.sim.host_time import HostCosts
from sglang_nebula.tools.sim.pooled import PooledServer
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.workload import Workload
from support.specs import ready as round_costs

TOKEN_BYTES = 1000
_PROFILE = load_profile("rtx4090-qwen3")  # only the draft model's own clients take their rate from it


def ready(stage, *, num_slots=50_000, link=1e9, device=None, **more):
    spec = round_costs(stage, num_slots=num_slots, devices=(device,) if device else (), **more)
    return replace(spec, profile=replace(spec.profile, restore_bytes_per_s=link, write_back_bytes_per_s=link))


def layout(drafters, targets, devices=None, **spec):
    """Each worker has a device of its own, unless there are only so many `devices`."""
    return {
        f"{stage}-{index}": ready(stage, device=devices and str(index % devices), **spec)
        for stage, count in zip(Stage, (drafters, targets), strict=True)
        for index in range(count)
    }


@dataclass(frozen=True)
class _Given(Scenario):
    specs: dict = field(default_factory=dict)
    settings: Policy = field(default_factory=Policy)

    host_costs = HostCosts()

    def pooled_workers(self):
        return self.specs

    def policy(self):
        return self.settings


class Server(PooledServer):
    def __init__(self, specs, requests, *, acceptance=0.7, prompt_tokens=8, new_tokens=60, draft_load=0.0, **policy):
        """`acceptance` may be a function of a request's number, from 1, and of the time."""
        self.depths = []  # the time, the request and the number of proposals, for each round
        self.batches = defaultdict(list)  # the start and the requests of each target's batches of rounds
        self._acceptance = acceptance if callable(acceptance) else lambda request, now: acceptance
        lengths = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
        self._workload = Workload(requests=requests, draft_load=draft_load, **lengths)
        settings = (PortPolicy if "draft_priority" in policy else Policy)(**policy)
        super().__init__(_Given(_PROFILE, Layout(), self._workload, specs=specs, settings=settings))

    def add_worker(self, name, spec):
        super().add_worker(name, spec)
        worker = self.workers[name]
        if worker.drafter:
            worker.drafter.acceptance = self._acceptance
        if spec.stage is Stage.DRAFT:
            return
        launch = worker.target.policy.launch

        def noting_launch(requests, now):
            self.depths += [(now, each.request, len(each.proposals)) for each in requests]
            self.batches[name].append((now, [each.request for each in requests]))
            return launch(requests, now)

        worker.target.policy.launch = noting_launch

    def serve(self):
        self.records = self.run()
        assert [life.tokens for life in self.records.lives] == [self._workload.new_tokens] * self._workload.requests
        self.counters, self.seconds = self.records.totals, self.clock.now
        return self

    def passes(self, worker):
        return [each for each in self.records.passes if each.worker == worker]


def serve(*args, **options):
    return Server(*args, **options).serve()
