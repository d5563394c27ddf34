"""What SGLang 1.0.1 moves or changes, and both modes use. The other such names are in this folder too."""

from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_LENGTH
from sglang.srt.managers.scheduler import _make_abort_req as abort_message
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

__all__ = ["FINISH_LENGTH", "MAKES_SAMPLING_INFO", "abort_message", "new_batch", "slot_table_on_host"]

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


def slot_table_on_host(num_rows: int, max_length: int) -> Any:
    return ReqToTokenPool(num_rows, max_length, "cpu", False)
