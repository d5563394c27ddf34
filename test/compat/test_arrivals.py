"""How a target makes room for requests that arrive, with SGLang's pools and batches reduced to counts."""

import math
from collections import deque
from itertools import permutations
from types import SimpleNamespace

import pytest
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from sglang_nebula.compat import restores
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.kv.records import PoolRecords
from sglang_nebula.target.arrivals import Arrivals

WIDTH = 5
GROWTH = 20 + 2 * WIDTH  # the tokens that each request has left, and two rounds ahead


class Reply:
    row = prefix_len = retraction_count = 0
    is_finished = retracted_stain = False
    last_node = lora_id = None

    def __init__(self, length, num_host_tokens=0, num_computed=0):
        """It has one token of output, so it needs no prefill once it has the KV of all the others."""
        self.seqlen, self.extend_end, self.most_reusable_tokens = length, num_computed, length - 1
        self.kv = SimpleNamespace(req_pool_idx=None)
        self.request = SimpleNamespace(
            tokens=range(length),
            sampling=SimpleNamespace(prompt_length=length - 1),
            num_restorable_tokens=num_host_tokens,
            rounds_left=math.inf,
            pages_to_read=range,
        )

    def outlook(self):
        return SimpleNamespace(most_left=20)

    def init_next_round_input(self, cache, cow_mamba):
        pass

    def reset_for_retract(self):
        self.retraction_count += 1


class Batch:
    forward_mode = ForwardMode.EXTEND

    def __init__(self, reqs, rows=None, *others):
        self.reqs, self._rows = list(reqs), rows

    def prepare_for_extend(self):
        for reply in self.reqs:
            reply.kv.req_pool_idx = self._rows.free.pop()

    def filter_batch(self, keep_indices):
        self.reqs = [self.reqs[index] for index in keep_indices]

    def merge_batch(self, other):
        self.reqs += other.reqs

    def is_empty(self):
        return not self.reqs


class Scheduler(TargetScheduler):
    num_free_slots, page_size = 1000, 1
    chunked_req = _unmerged = compute_stream = token_to_kv_pool_allocator = model_config = spec_algorithm = None
    enable_overlap = is_hybrid_swa = enable_priority_scheduling = enable_priority_preemption = False
    schedule_low_priority_values_first, priority_scheduling_preemption_threshold = False, 10
    runner = SimpleNamespace(lora_manager=None)

    def __init__(self):
        rows = [4, 3, 2, 1]
        self.req_to_token_pool = SimpleNamespace(free=rows, available_size=rows.__len__)
        self.tree_cache = SimpleNamespace(lock=id, unlock=id)
        self.new_token_ratio_tracker = SimpleNamespace(current=1.0)
        self.running_batch, self.waiting_queue = Batch([]), []


class Target:
    admits = True  # by length

    def __init__(self):
        self.scheduler, self.joined, self.to_prefill, self._copies = Scheduler(), [], [], deque()
        model = SimpleNamespace(verify_width=WIDTH, slots=lambda *args: None, has_state=False)
        transfers = SimpleNamespace(
            restore=lambda pages, slots, stream, on_end, of_states: self._copies.append(on_end), pool=PoolRecords(None)
        )
        self.arrivals = Arrivals(self.scheduler, model, transfers, lambda reply, chosen: self.admits, self._arrived)

    def step(self, *arriving):
        self.arrivals.waiting += arriving
        self.arrivals.advance(0.0)
        while self._copies:
            self._copies.popleft()(0.0)

    def _arrived(self, reply, was_restored, joins, now):
        (self.joined if joins else self.to_prefill).append(reply)


@pytest.fixture
def target(monkeypatch):
    target = Target()
    rows = target.scheduler.req_to_token_pool.free
    monkeypatch.setattr(restores, "ScheduleBatch", SimpleNamespace(init_new=Batch))
    monkeypatch.setattr(restores, "release_kv_cache", lambda reply, cache, **_: rows.append(reply.kv.req_pool_idx))
    return target


@pytest.mark.parametrize(("other", "lacking"), [("in mid-prefill", 300 - 64), ("just prefilled", 0)])
def test_a_restore_leaves_the_slots_that_a_prefill_beside_it_will_take(target, other, lacking):
    scheduler, moved = target.scheduler, Reply(100, num_host_tokens=99)
    if other == "in mid-prefill":
        scheduler.chunked_req = Reply(300, num_computed=64)
    else:
        scheduler._unmerged = Batch([Reply(300, num_computed=300)])
    enough = (lacking + GROWTH) + (100 + scheduler.page_size + GROWTH)
    scheduler.num_free_slots = enough - 1
    target.step(moved)
    assert (list(target.arrivals.waiting), target.joined) == ([moved], [])
    scheduler.num_free_slots = enough
    target.step()
    assert target.joined == [moved]


def test_rounds_between_the_chunks_of_a_prompt_leave_it_the_slots_for_the_rest(target):
    scheduler = target.scheduler
    scheduler.chunked_req = Reply(300, num_computed=64)
    scheduler.running_batch = SimpleNamespace(
        reqs=[],
        tree_cache=None,
        filter_batch=list,
        check_decode_mem=lambda: True,
        new_tokens_required_next_decode=lambda: 10,
    )
    for scheduler.num_free_slots, fits in [(300 - 64 + 10, True), (300 - 64 + 9, False)]:
        assert scheduler.can_take_slots() == fits


def test_a_restore_waits_for_length_aware_admission_unless_its_lease_is_brief(target):
    lasting, brief = Reply(100, num_host_tokens=99), Reply(100, num_host_tokens=99)
    brief.request.rounds_left, target.admits = 1, False
    target.step(brief, lasting)
    assert (target.joined, list(target.arrivals.waiting)) == ([brief], [lasting])
    target.admits = True
    target.step()
    assert target.joined == [brief, lasting]


def test_a_request_that_is_partly_restored_gives_up_its_row_until_its_prefill(target):
    """If it were aborted while it waits, it would otherwise clear the sampling state of the row's next holder."""
    partial, whole = Reply(100, num_host_tokens=64), Reply(100, num_host_tokens=99)
    target.step(partial)
    target.step(whole)
    assert (target.to_prefill, target.joined) == ([partial], [whole])
    assert (partial.row, whole.row) == (0, 1)
    assert partial.retraction_count == 0


def with_priorities(target, *priorities):
    target.scheduler.enable_priority_scheduling = target.scheduler.enable_priority_preemption = True
    replies = [Reply(100, num_host_tokens=99) for _ in priorities]
    for number, (reply, priority) in enumerate(zip(replies, priorities, strict=True)):
        reply.priority, reply.request.request = priority, number
    return replies


def test_a_restore_waits_behind_a_prefill_or_a_restore_of_a_higher_priority(target):
    low, high, prefill = with_priorities(target, 0, 9, 5)
    target.scheduler.waiting_queue = [prefill]
    target.step(low, high)
    assert (target.joined, list(target.arrivals.waiting)) == ([high], [low])
    assert target.arrivals.advance(0.0) is None, "it does not lack memory, so nothing should be preempted for it"
    target.scheduler.waiting_queue = []
    target.step()
    assert target.joined == [high, low]


def test_a_restore_that_lacks_memory_says_so_and_keeps_lower_prefills_off_it(target):
    low, high = with_priorities(target, 0, 9)
    target.scheduler.num_free_slots = 50
    target.arrivals.waiting.append(high)
    assert target.arrivals.advance(0.0) is high
    assert [target.arrivals.outranks(each) for each in (low, high)] == [True, False]


def test_all_ranks_preempt_the_newest_of_the_lowest_priority_and_only_past_the_threshold(target):
    *running, near, far = with_priorities(target, 0, 0, 5, 10, 11)
    for order in permutations(running):
        target.scheduler.running_batch = Batch(order)
        assert [target.scheduler.victim_for(each) for each in ([near], [near, far])] == [None, running[1]]
