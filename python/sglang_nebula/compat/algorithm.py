"""The speculative algorithm under which SGLang accepts runs of tokens and captures verify graphs."""

from typing import Any, NoReturn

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


def register_algorithm() -> None:
    @SpeculativeAlgorithm.register(NAME, supports_overlap=True, spec_class=NebulaAlgorithm)
    def _stock_scheduler_cannot_draft(server_args: Any) -> NoReturn:
        raise LaunchError(f"use --spec-mode nebula instead of --speculative-algorithm {NAME}")
