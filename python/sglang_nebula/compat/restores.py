"""Slots in SGLang's pool for KV that comes from the host, and how the requests go on once it is there."""

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.schedule_policy import CLIP_MAX_NEW_TOKENS
from sglang.srt.mem_cache.common import release_kv_cache

from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.scheduler import TargetScheduler


class RestoreGroup:
    """Requests whose KV is restored in one copy. Each lacks the positions from a start to an end."""

    def __init__(self, scheduler: TargetScheduler, others: list[Reply], width: int) -> None:
        """`others` hold slots already. A round adds `width` tokens at most."""
        self.members: list[tuple[Reply, int, int]] = []
        self._scheduler, self._width = scheduler, width
        self._promised = scheduler.new_token_ratio_tracker.current * sum(map(self._growth, others))
        if chunked := scheduler.chunked_req:  # SGLang takes the slots for its next chunk without a check
            self._promised += chunked.seqlen - chunked.extend_end + self._growth(chunked)
        self._is_alone = not (others or chunked)

    def match(self, reply: Reply) -> int:
        """The number of its tokens that the device's radix cache has."""
        reply.init_next_round_input(self._scheduler.tree_cache)
        return int(reply.prefix_len)

    def add(self, reply: Reply, end: int) -> bool:
        """Directly after its `match`. False if there is no room for it and for what it will add."""
        scheduler = self._scheduler
        if len(self.members) >= scheduler.req_to_token_pool.available_size():
            return False
        reply.lock = scheduler.tree_cache.lock(reply.last_node)
        needed = reply.seqlen - reply.prefix_len + scheduler.page_size
        if self._promised + needed + self._growth(reply) * (not self._is_alone) > scheduler.num_free_slots:
            scheduler.tree_cache.unlock(reply.lock)
            reply.lock = None
            return False
        self._promised, self._is_alone = self._promised + needed + self._growth(reply), False
        self.members.append((reply, reply.prefix_len, end))
        return True

    def take_slots(self) -> None:
        """As for a prefill of one token more, since SGLang cannot plan an empty one."""
        scheduler, replies = self._scheduler, [reply for reply, _, _ in self.members]
        # With `retracted_stain` set, SGLang leaves `cached_tokens` for the real prefill to count.
        stains = [reply.retracted_stain for reply in replies]
        for reply, _, end in self.members:
            reply.extend_end, reply.retracted_stain = end + 1, True
        self._batch = ScheduleBatch.init_new(
            replies,
            scheduler.req_to_token_pool,
            scheduler.token_to_kv_pool_allocator,
            scheduler.tree_cache,
            scheduler.model_config,
            scheduler.enable_overlap,
            scheduler.spec_algorithm,
        )
        self._batch.prepare_for_extend()
        for (reply, _, end), stain in zip(self.members, stains, strict=True):
            reply.row, reply.kv.kv_committed_len, reply.retracted_stain = reply.kv.req_pool_idx, end, stain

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

    def _growth(self, reply: Reply) -> float:
        """The slots that it may yet need under this lease, estimated as SGLang's admission does."""
        most = min(reply.outlook().most_left, CLIP_MAX_NEW_TOKENS, reply.request.rounds_left * self._width)
        return float(most + 2 * self._width)
