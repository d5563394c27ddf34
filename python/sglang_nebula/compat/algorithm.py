"""The speculative algorithm under which SGLang accepts runs of tokens and captures verify graphs."""

from collections.abc import Callable
from typing import Any, NoReturn

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from sglang_nebula.errors import LaunchError

NAME = "NEBULA"


class NebulaAlgorithm(CustomSpecAlgo):
    # SGLang calls these three on every algorithm, but its base class for plugins lacks them.
    create_future_map = SpeculativeAlgorithm.create_future_map

    def need_topk(self) -> bool:
        return False

    def carries_draft_hidden_states(self) -> bool:
        return False


def algorithm_flags(depth: int) -> dict[str, Any]:
    """SGLang's flags for verifying a chain of `depth` proposals."""
    return {
        "speculative_algorithm": NAME,
        "speculative_num_steps": depth,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": depth + 1,
    }


def most_draft_tokens(server_args: Any) -> int:
    """In a round of one of SGLang's own algorithms, some of which deepen their drafts as they run."""
    algorithm = SpeculativeAlgorithm.from_string(resolving_view(server_args).speculative_algorithm)
    return int(algorithm.resolve_max_speculative_num_draft_tokens(server_args))


def _unless_ours(original: Callable[[Any], None], server_args: Any) -> None:
    if resolving_view(server_args).speculative_algorithm != NAME:
        original(server_args)


# Checks that are about SGLang's own drafters, but that it makes of every algorithm that it does not know.
HOOKS: dict[str, Callable[..., Any]] = dict.fromkeys(
    (
        "arg_groups.lora_hook.check_lora_speculative_compatibility",
        "arg_groups.moe_hook.validate_deepep_v2_speculative_draft",
    ),
    _unless_ours,
)


def register_algorithm() -> None:
    @SpeculativeAlgorithm.register(NAME, supports_overlap=True, spec_class=NebulaAlgorithm)
    def _stock_scheduler_cannot_draft(server_args: Any) -> NoReturn:
        raise LaunchError(f"use --spec-mode nebula instead of --speculative-algorithm {NAME}")
