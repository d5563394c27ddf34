"""Slots in SGLang's pool for KV that comes from the host, and how the requests go on once it is there."""

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.allocation import alloc_req_slots
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from sglang_nebula.compat.admission import reserved_tokens
from sglang_nebula.compat.moving import new_batch
from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.protocol.workers import Needs


class RestoreGroup:
    """Requests whose KV is restored in one copy. Each lacks the positions from a start to an end."""

    def __init__(self, scheduler: TargetScheduler, others: list[Reply], width: int, needs: Needs) -> None:
        """`others` hold slots already. A round adds `width` tokens at most."""
        self.members: list[tuple[Reply, int, int]] = []
        self._scheduler, self._width, self._needs = scheduler, width, needs
        self._promised = scheduler.new_token_ratio_tracker.current * sum(map(self._growth, others))
        if chunked := scheduler.chunked_req:
            self._promised += scheduler.num_promised_slots + self._growth(chunked)
        self._is_alone = not (others or chunked)
        self._promised_in_window = len(others) * 2 * width
        self._adapters = {each.lora_id for each in (*others, chunked) if each}

    def match(self, reply: Reply) -> int:
        """The number of its tokens that the device's radix cache has."""
        reply.init_next_round_input(self._scheduler.tree_cache, cow_mamba=False)
        return int(reply.prefix_len)

    def add(self, reply: Reply, end: int) -> bool:
        """Directly after its `match`. False if there is no room for it and for what it will add."""
        scheduler = self._scheduler
        if len(self.members) >= scheduler.req_to_token_pool.available_size():
            return False
        if (lora := scheduler.runner.lora_manager) and not lora.validate_lora_batch({*self._adapters, reply.lora_id}):
            return False
        reply.lock = scheduler.tree_cache.lock(reply.last_node)
        needed = reply.seqlen - reply.prefix_len + scheduler.page_size
        in_window = end - self._window_start(reply, end) + scheduler.page_size + 2 * self._width
        lacks_room = self._promised + needed + self._growth(reply) * (not self._is_alone) > scheduler.num_free_slots
        if lacks_room or self._promised_in_window + in_window > scheduler.num_free_window_slots:
            scheduler.tree_cache.unlock(reply.lock)
            reply.lock = None
            return False
        self._promised, self._is_alone = self._promised + needed + self._growth(reply), False
        self._promised_in_window += in_window
        self._adapters.add(reply.lora_id)
        self.members.append((reply, reply.prefix_len, end))
        return True

    def take_slots(self) -> None:
        """As for a prefill of one token more, since SGLang cannot plan an empty one."""
        scheduler, replies = self._scheduler, [reply for reply, _, _ in self.members]
        # With `retracted_stain` set, SGLang leaves `cached_tokens` for the real prefill to count.
        stains = [reply.retracted_stain for reply in replies]
        for reply, start, end in self.members:
            if (first := self._window_start(reply, end)) > start:
                self._take_slots_before_window(reply, first)
            reply.extend_end, reply.retracted_stain = end + 1, True
        self._batch = new_batch(ScheduleBatch, replies, scheduler)
        self._batch.prepare_for_extend()
        for (reply, _, end), stain in zip(self.members, stains, strict=True):
            reply.row, reply.kv.kv_committed_len, reply.retracted_stain = reply.kv.req_pool_idx, end, stain
            # SGLang expects a prefill's pass to leave a state for the radix cache, and to end at a branch of that.
            reply.kv.mamba_last_track_seqlen = reply.swa_branching_seqlen = None

    def finish(self, joining: list[Reply]) -> None:
        """These run at once. The KV of the others goes to the radix cache, where their prefills will find it."""
        scheduler, batch, stays = self._scheduler, self._batch, set(joining)
        for reply in (each for each in batch.reqs if each not in stays):
            stain = reply.retracted_stain
            release_kv_cache(reply, scheduler.tree_cache, checkpoint=True)
            reply.reset_for_retract()
            reply.row = 0  # another request may take its row, and with it the row's sampling state
            reply.retraction_count, reply.is_retracted, reply.retracted_stain = reply.retraction_count - 1, False, stain
        batch.filter_batch(keep_indices=[index for index, each in enumerate(batch.reqs) if each in stays])
        if scheduler.running_batch.is_empty():
            scheduler.running_batch = batch
        elif joining:
            scheduler.running_batch.merge_batch(batch)
        scheduler.running_batch.batch_is_full = False

    def _window_start(self, reply: Reply, end: int) -> int:
        return max(self._needs.window_start(end, self._scheduler.page_size), int(reply.prefix_len))

    def _take_slots_before_window(self, reply: Reply, end: int) -> None:
        """In the pool of the full layers alone, as if a prefill had come this far and its window had moved on."""
        cache, table, start = self._scheduler.tree_cache, self._scheduler.req_to_token_pool, reply.prefix_len
        allocator = self._scheduler.token_to_kv_pool_allocator.full_attn_allocator
        if (shortfall := end - start - allocator.available_size()) > 0:
            cache.evict_for_alloc(EvictParams(num_tokens=shortfall))
        (row,) = alloc_req_slots(table, [reply], cache)
        if start:
            table.write((row, slice(0, start)), cache.prefix_device_indices(reply))
        table.write((row, slice(start, end)), allocator.alloc(end - start))
        reply.prefix_len = reply.kv.kv_allocated_len = reply.kv.kv_committed_len = end
        reply.kv.set_evicted_seqlen(ComponentType.SWA, end)

    def _growth(self, reply: Reply) -> float:
        """The slots that it may yet need under this lease, estimated as SGLang's admission does."""
        most = min(reply.outlook().most_left, reserved_tokens(), reply.request.rounds_left * self._width)
        return float(most + 2 * self._width)
