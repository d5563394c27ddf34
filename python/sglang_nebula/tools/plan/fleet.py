"""An operator's GPUs, and a model pair's costs on any of them."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from sglang_nebula.profiles.estimate import Shape, estimate_model
from sglang_nebula.profiles.format import Architecture, ModelProfile, PairProfile, ProfileError
from sglang_nebula.profiles.hardware import DATA_SHEETS, card_in, interconnect_of
from sglang_nebula.profiles.scaling import model_of
from sglang_nebula.profiles.splitting import with_ranks
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

ONE_MACHINE = 8  # the most GPUs of one target


def usual_sizes(shape: Architecture) -> list[int]:
    """The powers of two, up to one machine, that a model can be split over."""
    return [each for each in shape.splits if each.bit_count() == 1 and each <= ONE_MACHINE]


class Cards(NamedTuple):
    """The GPUs of one kind."""

    name: str | None  # of its data sheet. None: the profile's.
    gpus: range
    dollars_an_hour: float | None = None  # each


@dataclass(frozen=True)
class Fleet:
    profile: PairProfile
    cards: tuple[Cards, ...]
    interconnect: str | None = None  # in place of each card's own

    def __post_init__(self) -> None:
        has_shapes = self.profile.target.architecture and self.profile.draft.architecture
        for each in self.cards:
            if not self._is_profiled(each) and not (has_shapes and self.profile.device == "cuda"):
                raise ProfileError(
                    f"the profile is for {self.profile.hardware}, and has too little to estimate {each.name} from: "
                    "plan with --model-path and --speculative-draft-model-path instead"
                )

    @property
    def size(self) -> int:
        return sum(len(each.gpus) for each in self.cards)

    def describe(self) -> str:
        return " and ".join(
            f"{len(each.gpus)} {f'x {each.name.upper()}' if each.name else 'devices'}" for each in self.cards
        )

    def dollars_an_hour(self, gpus: set[int]) -> float | None:
        if any(each.dollars_an_hour is None for each in self.cards):
            return None
        return sum((each.dollars_an_hour or 0.0) * len(gpus.intersection(each.gpus)) for each in self.cards)

    def target_sizes(self, cards: Cards) -> list[int]:
        """Powers of two, and the profile's own. If the model's heads are not known, only that is sure to launch."""
        target = self.profile.target
        if target.architecture is None or self.profile.device == "cpu":
            return [target.devices] if target.devices <= len(cards.gpus) else []
        usual = usual_sizes(target.architecture)
        own = {target.devices}.intersection(target.architecture.splits)
        return sorted(each for each in own.union(usual) if each <= len(cards.gpus))

    def costs(self, targets: Cards, ranks: int, drafters: Cards) -> PairProfile | None:
        """None if a model does not fit."""
        pair, link = self.profile, interconnect_of(self.profile, self.interconnect)
        try:
            if not self._is_profiled(targets):
                sheet = DATA_SHEETS[str(targets.name)]
                link = link if self.interconnect else sheet.interconnect
                target = self._estimate(TARGET, targets, ranks)
                pair = replace(
                    pair, target=target, origin="estimated", hardware=sheet.name, interconnect=sheet.interconnect
                )
            is_relinked = ranks > 1 and pair.origin == "estimated" and pair.interconnect not in (None, link)
            if ranks != pair.target.devices or is_relinked:
                pair = with_ranks(pair, ranks, link)
            if not self._is_profiled(drafters):
                pair = replace(pair, draft=self._estimate(DRAFT, drafters, pair.draft.devices), origin="estimated")
        except ProfileError:
            return None
        return pair if pair.target.kv_tokens > 0 else None

    def _is_profiled(self, cards: Cards) -> bool:
        return cards.name in (None, card_in(self.profile.hardware))

    def _estimate(self, stage: Stage, cards: Cards, ranks: int) -> ModelProfile:
        model = model_of(self.profile, stage)
        assert model.architecture
        shape = Shape(model.model, model.weight_bytes, model.kv_bytes_per_token, model.architecture, self.profile.head)
        return estimate_model(stage, shape, DATA_SHEETS[str(cards.name)], self.profile.depth, ranks)
