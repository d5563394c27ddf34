"""What SGLang 1.0.1 moves or changes, and several modules use. The other such names are in this folder too."""

from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_LENGTH

__all__ = ["FINISH_LENGTH", "MAKES_SAMPLING_INFO", "new_batch"]

MAKES_SAMPLING_INFO = "sampling.sampling_batch_info.SamplingBatchInfo.from_schedule_batch"  # for a hook


def new_batch(batch_class: Any, requests: list[Any], scheduler: Any) -> Any:
    """`batch_class` is ScheduleBatch, or derives from it."""
    return batch_class.init_new(
        requests,
        scheduler.req_to_token_pool,
        scheduler.token_to_kv_pool_allocator,
        scheduler.tree_cache,
        scheduler.model_config,
        scheduler.enable_overlap,
        scheduler.spec_algorithm,
    )
