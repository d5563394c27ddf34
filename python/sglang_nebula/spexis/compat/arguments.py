"""What the launcher asks SGLang in order to plan a pipeline."""

from inspect import signature
from typing import Any

from sglang.srt.distributed import get_pp_indices
from sglang.srt.model_loader.utils import get_model_architecture


def can_be_split(config: Any) -> bool:
    """Whether SGLang's code for the model takes hidden states from a stage before."""
    return "pp_proxy_tensors" in signature(get_model_architecture(config)[0].forward).parameters


def layers_of_stage(num_layers: int, stage: int, stages: int) -> tuple[int, int]:
    """Its first layer, and the one after its last. `SGLANG_PP_LAYER_PARTITION` applies."""
    start, end = get_pp_indices(num_layers, stage, stages)
    return start, end
