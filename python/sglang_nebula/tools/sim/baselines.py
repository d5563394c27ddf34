"""The deployments that pooling competes with. In each, a request stays on the replica that admits it.

A replica admits a request if it has room for the whole reply, and runs one thing at a time:

- plain: a target on each set of devices, decoding a token a step;
- colocated: a draft beside each target, as in SGLang's own speculation. With a head and a draft placement it
  stands for our targets around SGLang's drafter, which add the host's time for a verification;
- paired: a drafter and a target on devices of their own, where the target verifies each draft batch in pieces
  while the drafter waits. NebulaSD calls this baseline Native Distributed.

SGLang's overlap loop hides the host's time behind the device, also when it speculates. Only a pair waits for its hosts.

None can share a draft, so each gives up whole devices to a separate server for the draft model's own requests.
"""

import math
from itertools import accumulate, islice, takewhile
from random import Random

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.settings import headroom, round_load
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Pass
from sglang_nebula.tools.sim.clock import Clock
from sglang_nebula.tools.sim.host_time import HostThread
from sglang_nebula.tools.sim.prefixes import RadixCache
from sglang_nebula.tools.sim.records import Clients, Life, Records, clients_of
from sglang_nebula.tools.sim.scenario import UNLIMITED, Scenario, ScenarioError


def num_replicas(scenario: Scenario) -> int:
    layout, profile = scenario.layout, scenario.profile
    if layout.policy != "paired":
        spare = scenario.devices - math.ceil(scenario.workload.draft_load) * profile.draft.devices
        if spare < profile.target.devices:
            raise ScenarioError("no device is left for a target beside those that serve --draft-load")
        return spare // profile.target.devices
    if scenario.workload.draft_load:
        raise ScenarioError("--policy paired has no device for --draft-load")
    if layout.draft_workers != layout.target_workers:
        raise ScenarioError("--policy paired needs as many draft workers as target workers")
    return layout.target_workers


def replica_capacity(scenario: Scenario) -> int:
    """The most requests that one replica serves at once, if its KV allows."""
    batch = scenario.batch_limit(Stage.DRAFT if scenario.layout.policy == "paired" else Stage.TARGET)
    share = -(-(scenario.layout.max_running or UNLIMITED) // num_replicas(scenario))
    return min(batch, share, scenario.most_states)


class _Replica:
    def __init__(self, scenario: Scenario, index: int, clock: Clock, clients: Clients, records: Records) -> None:
        self._scenario, self._index = scenario, index
        self._clock, self._clients, self._records = clock, clients, records
        self._stages = list(Stage) if scenario.depth else [Stage.TARGET]
        self._costs = {stage: scenario.costs(stage, index) for stage in self._stages}
        self._slowdown = max(num_replicas(scenario) / (scenario.profile.parallel_workers or UNLIMITED), 1.0)
        self._verify_batch = scenario.batch_limit(Stage.TARGET)
        self._rng = Random(f"{scenario.workload.seed} {index}")
        self._capacity = replica_capacity(scenario)
        with_kv = Stage if scenario.layout.policy == "paired" else [Stage.TARGET]
        self._free_tokens = min(map(scenario.kv_tokens, with_kv))
        scenario.requests_that_fit(self._free_tokens)
        self._cache = RadixCache()
        self._prefills: dict[Life, int] = {}  # with the tokens to compute, in order of arrival
        self.lives: list[Life] = []
        self.admitted, self.busy = 0, False
        self._thread, self._ended_at = HostThread(), -math.inf

    def admit(self, life: Life) -> bool:
        if len(self.lives) == self._capacity or (needed := self._own_tokens(life)) > self._free_tokens:
            return False
        self._free_tokens -= needed
        self._prefills[life] = life.job.prompt_tokens - self._cache.acquire(life.job.prefix)
        self._cache.evict(self._free_tokens)
        self.lives.append(life)
        self.admitted += 1
        return True

    def step(self) -> None:
        """Prefill the newcomers if there are any, and otherwise run a round."""
        workload, now = self._scenario.workload, self._clock.now
        if self._prefills:
            totals = accumulate(self._prefills.values())
            fitting = sum(1 for _ in takewhile(self._scenario.layout.prefill_chunk.__ge__, totals))
            newcomers = list(islice(self._prefills, max(fitting, 1)))
            load, now = Load(0, 0, sum(map(self._prefills.pop, newcomers))), self._prepare(Load(0), now)
            for stage in [] if self._scenario.ideal else self._stages:
                now = self._run(stage, now, len(newcomers), load)
            for life in newcomers:
                life.tokens, life.first_token_at = 1, now
        else:
            now = self._prepare(Load(len(self.lives)), now)
            if Stage.DRAFT in self._stages:
                now = self._run(Stage.DRAFT, now, len(self.lives), self._load(Stage.DRAFT, self.lives))
            for first in range(0, len(self.lives), self._verify_batch):
                piece = self.lives[first : first + self._verify_batch]
                now = self._run(Stage.TARGET, now, len(piece), self._load(Stage.TARGET, piece))
            for life in self.lives:
                proposed = min(self._scenario.depth, life.job.new_tokens - life.tokens - 1)
                life.tokens += 1 + workload.accepted(proposed, self._rng)
        self.busy = True
        self._clock.at(now, self._end_step)

    def _end_step(self) -> None:
        self.busy, self._ended_at = False, self._clock.now
        for life in [life for life in self.lives if life.tokens == life.job.new_tokens]:
            self.lives.remove(life)
            self._cache.release(life.job.prefix, life.job.prompt_tokens + life.tokens)
            self._free_tokens += self._own_tokens(life)
            self._clients.finish(life, self._clock.now)

    def _own_tokens(self, life: Life) -> int:
        job = life.job
        return job.prompt_tokens + job.new_tokens + headroom(self._scenario.depth) - self._cache.in_use(job.prefix)

    def _prepare(self, load: Load, now: float) -> float:
        costs = self._scenario.host_costs
        seconds = costs.stock_step.seconds(load) + (costs.draft.seconds(load) if self._scenario.depth else 0.0)
        seconds += costs.verification.seconds(load) if self._scenario.layout.draft_placement != "pool" else 0.0
        overlaps = self._ended_at == now and self._scenario.layout.policy != "paired"
        return self._thread.prepare(seconds, 0.0 if overlaps else now, now)

    def _load(self, stage: Stage, lives: list[Life]) -> Load:
        context_tokens = sum(life.job.prompt_tokens + life.tokens for life in lives)
        return round_load(stage, len(lives), self._scenario.depth, context_tokens)

    def _run(self, stage: Stage, start: float, size: int, load: Load) -> float:
        end = start + self._costs[stage].compute_s(load) * self._slowdown
        self._records.passes.append(Pass(f"{stage}-{self._index}", stage, start, end, size, load.rounds))
        return end


def simulate_baseline(scenario: Scenario) -> Records:
    layout = scenario.layout
    if layout.adaptive_depth or layout.selective or layout.restore_full or layout.overlap != "off":
        raise ScenarioError("--adaptive-depth, --selective, --overlap and --kv-restore full need --policy pooled")
    if layout.lease_rounds is not None:
        raise ScenarioError("--lease-rounds needs --policy pooled")
    if layout.draft_placement != "pool" and not (layout.policy == "colocated" and scenario.profile.head):
        raise ScenarioError("--draft-placement needs --policy pooled")
    clock, records = Clock(), Records()
    clients = clients_of(scenario.workload, records)
    replicas = [_Replica(scenario, index, clock, clients, records) for index in range(num_replicas(scenario))]

    def in_order_of_choice() -> list[_Replica]:
        """Arrivals at a rate take turns, as in SGLang. Otherwise a request takes the place of one that has ended."""
        return sorted(replicas, key=lambda each: each.admitted if scenario.workload.rate else len(each.lives))

    for time in set(scenario.workload.arrivals()):
        clock.at(time, lambda: None)
    while clock.advance():
        clients.advance(clock.now)
        while (life := clients.due(clock.now)) and any(each.admit(life) for each in in_order_of_choice()):
            clients.take(clock.now)
        for replica in replicas:
            if replica.lives and not replica.busy:
                replica.step()
    return records
