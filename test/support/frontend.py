"""Plays the coordinator's part around the core: host pages, a small prefix cache, and ending requests."""

from itertools import count, takewhile
from operator import eq

from sglang_nebula.core.messages import Heartbeat, Ready
from sglang_nebula.core.pages import PageLedger
from sglang_nebula.core.request import Request
from sglang_nebula.core.scheduler import Scheduler
from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import Stage


def ready(
    stage,
    *,
    batch_limit=8,
    num_slots=4096,
    num_rows=256,
    page_size=1,
    round_s=0.01,
    free_tokens=4096,
    link=1e9,
    device=None,
    **more,
):
    """A worker whose round of depth 4 takes `round_s`, and longer in proportion for passes past `free_tokens`.

    Its tokens have 1,000 bytes of KV.
    """
    step_s = round_s / 4 if stage is Stage.DRAFT else round_s
    profile = Profile(Curve((free_tokens,), (step_s,)), Curve((100,), (round_s,)), 0.0, 1000, link, link)
    return Ready(
        stage, batch_limit, num_slots, num_rows, page_size, profile, devices=(device,) if device else (), **more
    )


def layout(drafters, targets, devices=None, **spec):
    """Each worker has a device of its own, unless there are only so many `devices`."""
    counts = {Stage.DRAFT: drafters, Stage.TARGET: targets}
    return {
        f"{stage}-{index}": ready(stage, device=devices and str(index % devices), **spec)
        for stage in Stage
        for index in range(counts[stage])
    }


class Frontend:
    def __init__(self, policy, num_pages=4096, share_prompts=False, ledger=None):
        self.core = Scheduler(policy, ledger or PageLedger(num_pages))
        self.num_pages = num_pages
        self.free_pages = list(range(1, num_pages + 1))
        self.cache = {} if share_prompts else None  # prompt -> its pages, never evicted
        self.outputs = {}
        self.proposed = self.accepted = 0
        self._spare = {}
        self._epochs = count(1)

    def admit(self, prompt, new_tokens, now=0.0, speculate=True, rank=0, author=Stage.TARGET, **sampling):
        hits = [
            pages[: len(list(takewhile(bool, map(eq, prompt[:-1], tokens))))]
            for (owner, *tokens), pages in (self.cache or {}).items()
            if owner is author
        ]
        shared = max(hits, key=len, default=[])
        request = Request(
            next(self._epochs),
            list(prompt),
            shared + self._take(len(prompt) - len(shared)),
            len(prompt) + new_tokens,
            Sampling(prompt_length=len(prompt), **sampling),
            speculate,
            rank,
            author,
        )
        if spare := self._take(request.spare_pages_needed(self.core.policy)):
            self._spare[request.epoch] = spare
            request.compress(spare, self.core.policy)
        self.core.admit(request, now)
        return request

    def receive(self, worker_id, report, now):
        if not isinstance(report, Heartbeat):
            self.commit(self.core.receive(worker_id, report, now))

    def commit(self, verdicts):
        for verdict in verdicts:
            request = verdict.request
            self.proposed += verdict.proposed
            self.accepted += verdict.outcome.accepted
            if len(request.tokens) >= request.max_length:
                self.outputs[request.epoch] = request.tokens
                self.end(request)
                continue
            if verdict.ends_prefill and self.cache is not None:
                self._share(request)
            request.pages += self._take(request.pages_needed(self.core.policy) - len(request.pages))
        self.collect()

    def collect(self):
        self._give_back([])

    def end(self, request, cache_output=False):
        self.core.remove(request.epoch)
        if cache_output and request.prefilled and self.cache is not None:
            self.cache.setdefault((request.author, *request.tokens), request.pages[: len(request.tokens)])
        cached = self._cached_pages()
        self._give_back([page for page in request.pages if page not in cached] + self._spare.pop(request.epoch, []))

    def assert_idle(self):
        assert not self.core.has_batches
        assert (self.core.pages.num_lingering, self.core._router.prefill_backlog) == (0, 0)
        working_set = self.core._working_set
        assert (working_set.size, working_set.num_parked, working_set.target_tokens, working_set.draft_tokens) == (
            0,
        ) * 4
        assert working_set.num_own == 0
        assert sorted([*self.free_pages, *self._cached_pages()]) == list(range(1, self.num_pages + 1))
        for worker in self.core.workers.values():
            assert (worker.slots_in_use, worker.rows_in_use, worker.slots_pinned, worker.rows_pinned) == (0,) * 4

    def _cached_pages(self):
        return {page for pages in (self.cache or {}).values() for page in pages}

    def _share(self, request):
        """As the radix cache does: keep the first copy of a prompt, and free the duplicate at once."""
        length = request.sampling.prompt_length
        own = request.pages[:length]
        kept = self.cache.setdefault((request.author, *request.tokens[:length]), own)
        cached = self._cached_pages()
        self._give_back([page for page in own if page not in cached])
        request.remap(kept + request.pages[length:])

    def _take(self, count):
        return [self.free_pages.pop() for _ in range(count)]

    def _give_back(self, pages):
        # Last in, first out: a page that is freed too early is reused at once.
        self.free_pages += self.core.pages.free(pages)
