"""The part of a target's Scheduler that counts its KV slots, and takes them for the rounds to come."""

import math
from typing import Any

from sglang.srt.managers.scheduler import Scheduler

from sglang_nebula.compat import decode_slots
from sglang_nebula.compat.reply import Reply


class SlotScheduler(Scheduler):
    running_batch: Any
    chunked_req: Reply | None
    _num_slots_aside = 0
    _has_decayed = False  # SGLang's estimate of the tokens to come, in this step

    @property
    def num_free_slots(self) -> int:
        allocator = self.token_to_kv_pool_allocator
        free = allocator.full_available_size() if self.is_hybrid_swa else allocator.available_size()
        return int(free) + self.num_cached_slots

    @property
    def num_promised_slots(self) -> int:
        """For the rest of a prompt in mid-prefill. SGLang takes them without a check."""
        return int(self.chunked_req.seqlen - self.chunked_req.extend_end) if self.chunked_req else 0

    @property
    def num_cached_slots(self) -> int:
        """Those of the free ones that hold a prefix."""
        return int(self.tree_cache.full_evictable_size())

    @property
    def num_free_window_slots(self) -> float:
        """Sliding-window layers may have a smaller pool of their own."""
        if not self.is_hybrid_swa:
            return math.inf
        return int(self.token_to_kv_pool_allocator.swa_available_size() + self.tree_cache.swa_evictable_size())

    def set_aside(self, num_rows: int, num_slots: int) -> None:
        """Keep SGLang off the first rows and slots. Call it before any is in use."""
        self._num_slots_aside = num_slots
        self.token_to_kv_pool_allocator.alloc(num_slots)
        del self.req_to_token_pool.free_slots[:num_rows]

    def flush(self) -> None:
        """No request may hold slots."""
        self.tree_cache.reset()
        self.token_to_kv_pool_allocator.clear()
        if self._num_slots_aside:
            self.token_to_kv_pool_allocator.alloc(self._num_slots_aside)
        else:
            self.req_to_token_pool.clear()  # and with it the recurrent states that the radix cache had
        self.grammar_manager.clear()

    def has_slots(self, replies: list[Reply], width: int) -> bool:
        """For `width` tokens after those that are committed, and after a plain step that may be in flight."""
        return width < int(min([each.kv.kv_allocated_len - each.kv.kv_committed_len for each in replies]))

    def can_take_slots(self) -> bool:
        self.running_batch.filter_batch()
        if not self._has_room_for_rounds():
            decode_slots.slide_windows(self.running_batch, spares_unwritten=False)
            return self._has_room_for_rounds()
        return True

    def _has_room_for_rounds(self) -> bool:
        batch, promised = self.running_batch, self.num_promised_slots
        is_short = promised and batch.new_tokens_required_next_decode() + promised > self.num_free_slots
        return not is_short and bool(batch.check_decode_mem())

    def take_slots(self) -> None:
        """For two rounds of every running request, or many if there is room. When there is none, SGLang retracts."""
        if not self.take_spare_slots():
            super().update_running_batch(self.running_batch)
            self._has_decayed = True

    def take_spare_slots(self) -> bool:
        """For many rounds of every running request. Returns whether there was plenty of room."""
        self.running_batch.filter_batch()
        decode_slots.slide_windows(self.running_batch, spares_unwritten=True)
        num_free_slots = min(self.num_free_slots - self.num_promised_slots, self.num_free_window_slots)
        return decode_slots.take_many(self.running_batch, num_free_slots)
