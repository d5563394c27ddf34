"""What the launcher asks SGLang in order to plan a pipeline."""

from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.distributed import get_pp_indices


def resolved_flags(server_args: Any) -> Any:
    return resolving_view(server_args)


def layers_of_stage(num_layers: int, stage: int, stages: int) -> tuple[int, int]:
    """Its first layer, and the one after its last. `SGLANG_PP_LAYER_PARTITION` applies."""
    start, end = get_pp_indices(num_layers, stage, stages)
    return start, end
