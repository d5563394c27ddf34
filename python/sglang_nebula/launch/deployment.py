"""What the launcher decides, for the router and the workers to carry out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.router.supervisor import Limits
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    function: str  # that each rank runs, as `module:name`
    server_args: dict[str, Any]  # each worker is an SGLang runner of its own model; empty for n-gram lookup
    ranks: int
    weight_bytes: int  # of one rank, as are the next two
    token_bytes: int  # in an arena
    pool_bytes: int = 0  # on the device
    pool_tokens: int
    spare_pages: int  # at the end of its arenas, on which a worker times its link. With none it has no arena.
    max_length: int  # of one request
    max_batch: int  # at the full depth
    batch_limit: int | None  # None: from the profile, up to `max_batch`
    costs: Profile | None  # None: each worker measures its own
    num_arenas: int | None = None  # if not one for each rank. Ranks that keep the same rows share one.
    # If its pool is to take up what the weights really leave, the device memory for each token of it.
    slot_bytes: int | None = None
    spare_slots: int = 0  # that a pool needs beyond its longest request

    def length_within(self, num_slots: int) -> int:
        """Of the longest request, for a worker whose pool has turned out to have this size."""
        return min(self.max_length, num_slots - self.spare_slots)

    def fitting_tokens(self, weight_bytes: int) -> int:
        """For the pool of a worker whose weights have taken this much."""
        spare = (self.weight_bytes - weight_bytes) // self.slot_bytes if self.slot_bytes else 0
        return self.pool_tokens + spare


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    stage: Stage
    devices: tuple[str, ...]  # a GPU for each rank, or one share of the CPU's cores
    environment: dict[str, str]


def on_gpus(stage: Stage, names: Sequence[str], environment: dict[str, str]) -> WorkerPlan:
    """Its ranks see these GPUs and no others."""
    environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
    return WorkerPlan(stage=stage, devices=tuple(f"cuda:{name}" for name in names), environment=environment)


@dataclass(frozen=True)
class Service:
    """A further HTTP server, whose requests another stage than the targets answers."""

    name: str  # of its process
    function: str  # that its process runs, as `module:name`
    server_args: dict[str, Any]
    max_running_requests: int  # of the deployment's


@dataclass(frozen=True, kw_only=True)
class RayPlan:
    address: str | None  # None: start a cluster of this machine
    host: str  # where the router and the proxies listen
    resources: dict[Stage, dict[str, float]]  # of one worker, for each stage that has a model


@dataclass(frozen=True)
class Nodes:
    """The machines of a pipeline that has several."""

    # SGLang's flags that all nodes take from the first.
    SIZES: ClassVar = "max_total_tokens", "max_running_requests", "pp_max_micro_batch_size", "cuda_graph_max_bs_decode"

    count: int
    rank: int  # of this one
    host: str  # of the first
    port: int
    settings: dict[str, str]  # that must be the same on all

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Predictor:
    folder: Path
    precisions: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class HeadPlan:
    """What a head on the drafters needs of the targets."""

    algorithm: str  # SGLang's name
    layers: tuple[int, ...] | None  # whose hidden states it fuses. None is SGLang's three, and () the final states.
    width: int  # of a feature
    parts: int  # into which a target's ranks split its columns
    norm_eps: float
    is_tied: bool  # the target's embeddings, which the head borrows, are its output layer too
    mask_token: int = 0  # of DFlash


@dataclass(frozen=True, kw_only=True)
class Deployment:
    function: str = "sglang_nebula.router.main:run_router"  # that the central process runs
    policy: Policy
    limits: Limits
    stages: dict[Stage, StagePlan]
    workers: list[WorkerPlan]
    arena_tokens: int  # with no arena, those of the one KV pool
    max_running_requests: int
    target_vocab_size: int
    gpus: dict[str, int]  # the bytes for weights and KV on each visible one, by its name in CUDA_VISIBLE_DEVICES
    services: dict[Stage, Service]
    ray: RayPlan | None  # with one, `gpus` is empty: Ray chooses them
    predictor: Predictor | None = None
    head: HeadPlan | None = None
    avoided_gpus: frozenset[str] = frozenset()  # no worker is put on these unless they are named
    numa_nodes: dict[str, int] | None = None  # by device, if the user has chosen them
    nodes: Nodes | None = None

    @property
    def host(self) -> str | None:
        """Where workers on other machines reach the router."""
        return self.ray.host if self.ray else self.nodes.host if self.nodes else None

    @property
    def has_arenas(self) -> bool:
        return bool(self.stages[Stage.TARGET].spare_pages)

    def models_of(self, stage: Stage) -> tuple[Stage, ...]:
        """The stages whose models a worker of this stage holds, its own first."""
        holds_drafter = stage is Stage.TARGET and self.policy.draft_placement != "pool" and Stage.DRAFT in self.stages
        return (stage, Stage.DRAFT) if holds_drafter else (stage,)

    def running_limit(self, stage: Stage) -> int:
        """For the requests that this stage's model answers."""
        limits = {each: service.max_running_requests for each, service in self.services.items()}
        return limits.get(stage, self.max_running_requests - sum(limits.values()))

    def arena_pages(self, stage: Stage) -> int:
        return self.arena_tokens + self.stages[stage].spare_pages


@dataclass(frozen=True)
class Assignment:
    """What all of a worker's ranks are told."""

    deployment: Deployment
    worker: WorkerPlan
    costs: Profile | None  # None: it measures its own
    draft_costs: Profile | None = None  # the same for a drafter inside it

    def plan_of(self, stage: Stage) -> StagePlan:
        """With the flags that depend on the worker's devices."""
        plan, nodes = self.deployment.stages[stage], self.deployment.numa_nodes
        if not nodes:
            return plan
        return replace(
            plan, server_args=plan.server_args | {"numa_node": [nodes[each] for each in self.worker.devices]}
        )

    def of_its_drafter(self) -> "Assignment":
        return Assignment(self.deployment, replace(self.worker, stage=Stage.DRAFT), self.draft_costs)
