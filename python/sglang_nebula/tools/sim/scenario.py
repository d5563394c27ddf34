"""What to run: a workload on a layout."""

import math
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from sglang_nebula.cluster.budget import DEFAULT_ARENA_BYTES, SHARED_GPU_BYTES, inner_draft_tokens
from sglang_nebula.draft_port.settings import DRAFT_PRIORITY, DRAFT_SHARE, with_port
from sglang_nebula.policy.costs import Curve, Load, Profile
from sglang_nebula.policy.settings import (
    MAX_RUNNING_REQUESTS,
    DraftPlacement,
    HeadKind,
    Overlap,
    Policy,
    headroom,
)
from sglang_nebula.policy.worker.plans import tokens_per_round
from sglang_nebula.profiles.architecture import at_context, most_states, slot_bytes
from sglang_nebula.profiles.format import PairProfile
from sglang_nebula.profiles.scaling import model_of, stage_costs
from sglang_nebula.profiles.splitting import Split
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.tools.sim.host_time import MEASURED, HostCosts
from sglang_nebula.tools.sim.workload import Workload

Arrangement = Literal["pooled", "colocated", "paired", "plain", "pipelined", "spexis"]
LengthAware = Literal["off", "observed", "predictor"]
UNLIMITED = 1 << 40
SGLANG_RESERVE = 4096  # tokens of a reply, at most, for which it keeps memory free
_FREE = Curve((1,), (0.0,))
_PAGE_SIZE = 32  # of a drafter. Handing out single slots would take a quarter of a run's time.
_READ_S, _RUN_S = 1e-4, 5e-6  # assumed for a NIXL transfer, and for each run of rows in it


class ScenarioError(ValueError):
    pass


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The baselines get the devices that the two pools would take."""

    policy: Arrangement = "pooled"
    draft_placement: DraftPlacement = "pool"  # with any other, there are no draft workers
    draft_workers: int = 1
    target_workers: int = 1
    draft_batch: int | None = None  # None: from the profile
    target_batch: int | None = None
    depth: int = 4
    adaptive_depth: bool = False  # `depth` is then the limit
    selective: bool = False
    overlap: Overlap = "off"
    draft_priority: int = DRAFT_PRIORITY
    draft_share: float = DRAFT_SHARE
    restore_full: bool = False
    lease_rounds: int | Literal["auto"] | None = None  # None: 1 with full restores or in an ideal run, otherwise auto
    max_running: int | None = None
    prefill_chunk: int = 2048
    draft_speeds: tuple[float, ...] = (1.0,)  # relative to the profile, repeated across the workers
    target_speeds: tuple[float, ...] = (1.0,)
    # Of a pipeline. A plain one of a single stage is tensor parallelism alone.
    pp_size: int = 2
    tp_size: int = 1
    interconnect: str | None = None  # None: the profile's
    kv_tokens: int | None = None  # None: what the devices have room for
    drop_share: float | None = None  # None: from acceptance
    length_aware: LengthAware = "observed"
    reserve_tokens: int | None = None  # SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION, if that is set

    @property
    def reserve(self) -> int:
        """Of a pipeline. In one of ours, length-aware admission takes its place."""
        is_lifted = self.policy == "spexis" and self.length_aware != "off"
        return self.reserve_tokens or (1 if is_lifted else SGLANG_RESERVE)

    @property
    def is_pipeline(self) -> bool:
        return self.policy in ("pipelined", "spexis")

    @property
    def targets_hold_drafters(self) -> bool:
        return self.policy == "colocated" or self.draft_placement != "pool"


@dataclass(frozen=True)
class Scenario:
    profile: PairProfile
    layout: Layout
    workload: Workload
    ideal: bool = False  # start after prefill, with free state movement, unlimited device memory and no host time
    round_trip_s: float = 0.0  # of a network between every pooled worker and the host, for messages and for KV

    @property
    def depth(self) -> int:
        return 0 if self.layout.policy == "plain" else self.layout.depth

    @property
    def lease_rounds(self) -> int | None:
        """None if a lease lasts until a move pays."""
        given = self.layout.lease_rounds
        if self.layout.restore_full and given not in (None, 1):
            raise ScenarioError("--kv-restore full needs --lease-rounds 1")
        if given is None:
            return 1 if self.layout.restore_full or self.ideal else None
        return None if given == "auto" else given

    @property
    def pooled_head(self) -> HeadKind | None:
        head = self.profile.head if self.layout.policy == "pooled" else None
        return None if head is None else "block" if head.algorithm == "DFLASH" else "chain"

    @property
    def host_costs(self) -> HostCosts:
        return HostCosts() if self.ideal else MEASURED

    @property
    def split(self) -> Split:
        layout, workload = self.layout, self.workload
        return Split(layout.pp_size, layout.tp_size, layout.interconnect, workload.context, workload.attended)

    @property
    def devices(self) -> int:
        if self.layout.is_pipeline:
            return self.layout.pp_size * self.layout.tp_size
        return sum(self.num_workers(stage) * model_of(self.profile, stage).devices for stage in Stage)

    @property
    def own_tokens_per_s(self) -> float:
        """What the draft model's own clients ask for. A drafter's capacity is its rate in full batches."""
        workload, batch = self.workload, self.batch_limit(Stage.DRAFT)
        costs = stage_costs(self.profile, Stage.DRAFT, self.layout.draft_speeds[0])
        prompt_s = workload.prompt_tokens * costs.prefill(self.layout.prefill_chunk) / self.layout.prefill_chunk
        token_s = costs.compute_s(Load(batch, batch * workload.context)) / batch + prompt_s / workload.new_tokens
        return workload.draft_load / token_s

    def num_workers(self, stage: Stage) -> int:
        if stage is Stage.TARGET:
            return self.layout.target_workers
        return self.layout.draft_workers if self.layout.draft_placement == "pool" else 0

    def costs(self, stage: Stage, index: int = 0) -> Profile:
        speeds = self.layout.draft_speeds if stage is Stage.DRAFT else self.layout.target_speeds
        costs = stage_costs(self.profile, stage, speeds[index % len(speeds)])
        costs = at_context(costs, self.profile, stage, self.workload.context, self.workload.attended)
        if stage is Stage.TARGET and self.profile.device == "cuda":
            costs = replace(costs, verify_width=self.depth + 1)
        costs = replace(costs, shares_contexts=stage is Stage.DRAFT and self.profile.device == "cuda")
        costs = replace(costs, round_trip_s=self.round_trip_s)
        if stage is Stage.DRAFT and self.pooled_head:
            costs = self._with_feature_reads(costs)
        if self.ideal:
            return replace(costs, prefill=_FREE, restore_bytes_per_s=math.inf, write_back_bytes_per_s=math.inf)
        return costs

    def _with_feature_reads(self, costs: Profile) -> Profile:
        """A drafter waits for each batch's hidden states, which are taken to come at the speed of its host link."""
        assert self.profile.head
        token_s = self.profile.head.feature_bytes / costs.restore_bytes_per_s
        per_round = tokens_per_round(self.workload.acceptance, self.depth)

        def slower(curve: Curve, size_s: float, passes: int) -> Curve:
            pairs = zip(curve.sizes, curve.seconds, strict=True)
            return Curve(curve.sizes, tuple(seconds + (_READ_S + size * size_s) / passes for size, seconds in pairs))

        step = slower(costs.step, _RUN_S + per_round * token_s, self.depth)
        return replace(costs, step=step, prefill=slower(costs.prefill, token_s, 1))

    def batch_limit(self, stage: Stage) -> int:
        return self._limits(stage)[0]

    def _limits(self, stage: Stage) -> tuple[int, int]:
        given = self.layout.draft_batch if stage is Stage.DRAFT else self.layout.target_batch
        return self.policy().batch_limits(stage, self.costs(stage).step, given, UNLIMITED)

    def kv_tokens(self, stage: Stage) -> int:
        """In SGLang, two models on one device have room for equally many. Ours get what the server's budget gives."""
        draft, target = self.profile.draft, self.profile.target
        if self.ideal:
            return UNLIMITED
        draft_bytes, target_bytes = slot_bytes(draft), slot_bytes(target)
        room = target.kv_tokens * target_bytes
        if self.pooled_head and self.profile.head and stage is Stage.TARGET:
            return room // (target_bytes + self.profile.head.feature_bytes)
        if not self.layout.targets_hold_drafters:
            return model_of(self.profile, stage).kv_tokens
        is_budgeted = self.layout.policy == "pooled" and self.profile.device == "cuda"
        room = max(room - draft.weight_bytes - SHARED_GPU_BYTES * target.devices * is_budgeted, 0)
        tokens = room // (target_bytes + draft_bytes)
        if not is_budgeted:
            return tokens
        tokens = inner_draft_tokens(tokens, draft_bytes, target_bytes)
        return tokens if stage is Stage.DRAFT else (room - tokens * draft_bytes) // target_bytes

    @property
    def most_states(self) -> int:
        """The requests for whose recurrent states a target has room."""
        return most_states(self.profile.target, self.kv_tokens(Stage.TARGET), self.depth) or UNLIMITED

    @property
    def arena_tokens(self) -> int:
        """A server's default where that decides which prefixes are kept. KV that moves for nothing needs no arena."""
        if self.ideal or not self.workload.reusable_share:
            return 0 if self.ideal else UNLIMITED
        most = DEFAULT_ARENA_BYTES // sum(model_of(self.profile, stage).kv_bytes_per_token for stage in Stage)
        return min(2 * self.layout.target_workers * self.kv_tokens(Stage.TARGET), most)

    def requests_that_fit(self, kv_tokens: int) -> int:
        """Of the mean length. It is an error if the longest does not."""
        workload, spare = self.workload, headroom(self.depth)
        if (longest := workload.longest + spare) > kv_tokens:
            raise ScenarioError(f"a request needs KV for {longest} tokens, but a device has room for {kv_tokens}")
        return max(kv_tokens // (workload.prompt_tokens + workload.new_tokens + spare), 1)

    def policy(self) -> Policy:
        policy = Policy(
            depth=self.depth,
            adaptive=self.layout.adaptive_depth,
            selective=self.layout.selective,
            overlap="off" if self.pooled_head == "block" else self.layout.overlap,
            head=self.pooled_head,
            may_queue=self.layout.overlap != "off",
            draft_placement=self.layout.draft_placement,
            draft_context=self.kv_tokens(Stage.DRAFT) - headroom(self.depth),
            prefill_chunk=UNLIMITED if self.ideal else self.layout.prefill_chunk,
            lease_rounds=self.lease_rounds,
            plain_batch_limit=self.layout.target_batch,
            length_aware=self.layout.policy == "pooled" and self.layout.length_aware != "off",
            # When moving is free, there is no reason to keep a request where its KV is.
            restore_full=self.layout.restore_full or self.ideal,
        )
        if self.workload.draft_load:
            return with_port(policy, self.layout.draft_priority, self.layout.draft_share)
        return policy

    def pooled_workers(self) -> dict[str, Ready]:
        self.requests_that_fit(self.kv_tokens(Stage.TARGET))
        if self.layout.targets_hold_drafters and (self.lease_rounds or self.workload.draft_load):
            raise ScenarioError(
                "--ideal, --lease-rounds, --kv-restore full and --draft-load need --draft-placement pool"
            )
        if self.pooled_head and (self.lease_rounds == 1 or self.workload.draft_load):
            raise ScenarioError("a head on the drafters has neither leases of one round nor --draft-load")
        return {
            f"{stage}-{index}": self._spec(stage, index) for stage in Stage for index in range(self.num_workers(stage))
        }

    def _spec(self, stage: Stage, index: int) -> Ready:
        workload, cores, are_together = self.workload, self.profile.parallel_workers, self.layout.targets_hold_drafters
        rows = max((workload.requests, *workload.phases)) + (MAX_RUNNING_REQUESTS if workload.draft_load else 0)
        devices = (str(index % min(cores or UNLIMITED, self.layout.target_workers)),) if cores or are_together else ()
        batch_limit, token_limit = self._limits(stage)
        sizes = batch_limit, self.kv_tokens(stage), rows, _PAGE_SIZE
        drafter = self._spec(Stage.DRAFT, index) if are_together and stage is Stage.TARGET else None
        return Ready(stage, *sizes, self.costs(stage, index), token_limit, devices, drafter=drafter)
