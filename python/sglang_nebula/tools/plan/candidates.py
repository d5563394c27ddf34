"""The deployments that a fleet allows, of each kind."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, get_args

from sglang_nebula.cluster.budget import POOL_KV_GAIN
from sglang_nebula.profiles.format import PairProfile
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.tools.plan.fleet import ONE_MACHINE, Cards, Fleet
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.workload import Workload

# SGLang's own come first, and so win a tie.
Kind = Literal["plain", "colocated", "pipelined", "auto", "pooled", "spexis"]
KINDS: tuple[Kind, ...] = get_args(Kind)
DEPTHS = range(1, 9)
_POOL_STEP = 1.25  # between the numbers of drafters that are tried


class Candidate(NamedTuple):
    """A deployment but for its limits on batches and on running requests."""

    kind: Kind
    profile: PairProfile
    layout: Layout
    target_gpus: range
    draft_gpus: range = range(0)

    @property
    def gpus(self) -> set[int]:
        return {*self.target_gpus, *self.draft_gpus}


def default_layout(num_workers: int, depth: int = DEPTHS[-1]) -> Layout:
    """What a server does with no flags, on devices that have room for both models."""
    return Layout(
        draft_placement="auto",
        draft_workers=0,
        target_workers=num_workers,
        depth=depth,
        adaptive_depth=True,
        selective=True,
        overlap="auto",
    )


def launched_layout(profile: PairProfile, devices: int, depth: int = DEPTHS[-1]) -> Layout:
    """What a server does with no flags. Where KV is scarce, that is a pool with a quarter of the devices."""
    together = default_layout(devices // profile.target.devices, depth)
    targets = (devices - max(devices // 4, profile.draft.devices)) // profile.target.devices
    drafters = (devices - targets * profile.target.devices) // profile.draft.devices
    apart = replace(together, draft_placement="pool", draft_workers=drafters, target_workers=targets)
    kept, gained = (
        each.target_workers * Scenario(profile, each, Workload()).kv_tokens(TARGET) for each in (together, apart)
    )
    return apart if targets > 0 and gained >= POOL_KV_GAIN * kept else together


@dataclass(frozen=True)
class Space:
    """All targets of a deployment are on one kind of card, and so are all its drafters."""

    fleet: Fleet
    depths: Sequence[int] = DEPTHS
    draft_load: float = 0.0
    exit_layer: int | None = None  # of the adapter that Spexis would use

    def candidates(self, kind: Kind) -> Iterator[Candidate]:
        for cards in self.fleet.cards:
            if kind in ("pipelined", "spexis"):
                yield from self._pipelines(kind, cards)
                continue
            for ranks in self.fleet.target_sizes(cards):
                if kind != "pooled":
                    yield from self._replicas(kind, cards, ranks)
                if kind == "pooled" or (kind == "auto" and not (self.fleet.profile.head or self.draft_load)):
                    yield from self._pools(kind, cards, ranks)

    def _replicas(self, kind: Kind, cards: Cards, ranks: int) -> Iterator[Candidate]:
        if (profile := self.fleet.costs(cards, ranks, cards)) is None or (kind == "auto" and self.draft_load):
            return
        count, draft = len(cards.gpus) // ranks, profile.draft.architecture
        layout, layouts = Layout(policy="plain", draft_workers=0, target_workers=count, depth=1), list[Layout]()
        if kind == "plain":
            layouts = [layout]
        elif kind == "auto" and not profile.head:
            # With GPUs to spare, a server would take `auto` to mean a pool on those.
            has_all = count * ranks == self.fleet.size
            layouts = [
                replace(default_layout(count, max(self.depths)), draft_placement="auto" if has_all else "target")
            ]
        elif profile.device == "cuda" and (draft is None or ranks in draft.splits):  # SGLang splits its drafter too
            layout = replace(layout, policy="colocated", draft_placement="target" if kind == "auto" else "pool")
            layouts = [replace(layout, depth=depth) for depth in self.depths]
        yield from (Candidate(kind, profile, each, cards.gpus[: count * ranks]) for each in layouts)

    def _pools(self, kind: Kind, cards: Cards, ranks: int) -> Iterator[Candidate]:
        size, total = self.fleet.profile.draft.devices, len(cards.gpus)
        spared = {math.ceil(_POOL_STEP**power) * size for power in range(1 + int(math.log(total, _POOL_STEP)))}
        splits = [(cards, count, total - count * ranks) for count in {(total - each) // ranks for each in spared}]
        splits += [(other, total // ranks, len(other.gpus)) for other in self.fleet.cards if other is not cards]
        for drafting, targets, spare in splits:
            if targets < 1 or spare < size or not (profile := self.fleet.costs(cards, ranks, drafting)):
                continue
            counts = Layout(draft_workers=spare // size, target_workers=targets, overlap="auto")
            layouts = [replace(counts, depth=depth) for depth in self.depths]
            if kind == "auto":
                layouts = [replace(counts, depth=max(self.depths), adaptive_depth=True, selective=True)]
            draft_gpus = drafting.gpus[: counts.draft_workers * size]  # a server gives its drafters the first
            target_gpus = cards.gpus[len(draft_gpus) * (drafting is cards) :][: targets * ranks]
            yield from (Candidate(kind, profile, each, target_gpus, draft_gpus) for each in layouts)

    def _pipelines(self, kind: Literal["pipelined", "spexis"], cards: Cards) -> Iterator[Candidate]:
        """One target on all the cards of a machine."""
        fleet, shape, total = self.fleet, self.fleet.profile.target.architecture, len(cards.gpus)
        if (
            self.draft_load
            or total > ONE_MACHINE
            or fleet.profile.device == "cpu"
            or not (shape and shape.can_pipeline)
        ):
            return
        sizes = fleet.target_sizes(cards)
        profiles = (fleet.costs(cards, each, cards) for each in (fleet.profile.target.devices, *reversed(sizes)))
        profile = next(filter(None, profiles), None)
        for ranks, stages in product(sizes, range(2, min(total, shape.layers) + 1)):
            has_exit = kind != "spexis" or self.exit_layer in (None, shape.layers // stages)
            if profile and stages * ranks == total and has_exit:
                layout = Layout(policy=kind, pp_size=stages, tp_size=ranks, interconnect=fleet.interconnect)
                yield Candidate(kind, profile, layout, cards.gpus)
