"""Checks the invariants of docs/architecture.md, by their numbers there, from outside the core.

The auditor sees each command as it leaves, each copy as it lands, and each report as it arrives. The virtual
workers check the rest: that KV which they are told to trust is right (3, 5), and that no slot is reused (4).
"""

from collections import Counter

import msgspec

from sglang_nebula.core.messages import SKIP_PAGE, Command, Done, Input, Report, Restore, Written
from sglang_nebula.core.pages import VALID, PageLedger
from sglang_nebula.protocol.stage import Stage

_DECODERS = {kind: msgspec.msgpack.Decoder(kind) for kind in (Command, Report)}


def over_the_wire(message, kind):
    """Invariant 6: a message is typed, and shares nothing with its sender."""
    return _DECODERS[kind].decode(msgspec.msgpack.encode(message))


class Auditor(PageLedger):
    def __init__(self, num_pages):
        super().__init__(num_pages)
        self.answers = {}  # epoch -> the prompt and plain decoding's output
        self._streamed = {}  # epoch -> the prompt and the tokens of its verdicts
        self._views = {}  # epoch -> what a drafter sees of its answer
        self._drafts = set()
        self._verifying = {}  # epoch -> (worker, batch)
        self._writers = {}  # (stage, page) -> (worker, batch), until that can no longer write
        self._copies = {}  # (worker, batch) -> the pages that it may touch
        self._touched = Counter()
        self._landed, self._confirmed = {}, set()

    def admitted(self, request, answer):
        self.answers[request.epoch], self._streamed[request.epoch] = answer, list(request.tokens)
        self._views[request.epoch] = [*request.lanes[Stage.DRAFT].tokens, *answer[len(request.tokens) :]]

    def sent(self, worker, command, core):
        stage = worker.spec.stage
        for span in command.spans if isinstance(command, Restore) else ():
            assert all((stage, page) in self._confirmed for page in span.pages), "5: restoring a gap"
            self._touch(worker, command.batch, span.pages)
        for work in command.work if isinstance(command, Input) else ():
            pages = [page for page in work.write_back.pages if page != SKIP_PAGE]
            for page in pages:
                assert (stage, page) not in self._writers, "3: a second writer"
                assert (stage, page) not in self._confirmed, "3: writing over a valid page"
                self._writers[stage, page] = worker, command.batch
            self._touch(worker, command.batch, pages)
            request = core.requests[work.epoch]
            tokens = request.lanes[Stage.DRAFT].tokens
            if work.end == len(request.lanes[stage].tokens) and work.assumed is None:
                assert work.epoch not in self._verifying, "2, 7: a turn begins during a verification"
                chain = work.epoch, len(tokens), *tokens, *work.proposals
                assert not work.proposals or chain in self._drafts, "2: foreign draft"
                if stage is request.author:
                    self._verifying[work.epoch] = worker, command.batch

    def drafted(self, epoch, tokens, proposals, guessed):
        base = len(tokens) + guessed
        self._drafts.update((epoch, base, *tokens, *proposals[:count]) for count in range(1, len(proposals) + 1))

    def landed(self, worker, batch, epoch, page, kv):
        assert self._writers.get((worker.spec.stage, page)) == (worker, batch), "3: not the page's writer"
        tokens = (self._views if worker.spec.stage is Stage.DRAFT else self.answers)[epoch]
        assert list(kv) == tokens[: len(kv)], "3: a proposal's KV is written back"
        self._landed.setdefault((worker, batch), []).append(page)

    def arrived(self, worker, report):
        """A report that the core should believe, before it gets it."""
        key = worker, getattr(report, "batch", None)
        if isinstance(report, Done):
            self._verifying = {epoch: each for epoch, each in self._verifying.items() if each != key}
            # A worker never writes a page past what it has accepted.
            kept = worker.pages_to_write(report.batch)
            for page in self._copies.get(key, ()):
                if page not in kept and self._writers.get((worker.spec.stage, page)) == key:
                    del self._writers[worker.spec.stage, page]
        elif isinstance(report, Written):
            self._confirmed.update((worker.spec.stage, page) for page in self._landed.pop(key, ()))
            self._end_copies(key)

    def committed(self, request, tokens):
        streamed = self._streamed[request.epoch]
        streamed += tokens
        assert streamed == request.tokens == self.answers[request.epoch][: len(streamed)], "1: not the target's tokens"

    def fenced(self, worker):
        self._verifying = {epoch: each for epoch, each in self._verifying.items() if each[0] is not worker}

    def being_written(self, worker):
        return [page for (_, page), key in self._writers.items() if key[0] is worker and key not in self._landed]

    def gone(self, worker):
        for key in [key for key in self._copies if key[0] is worker]:
            self._end_copies(key)

    def mark(self, stage, pages, state):
        if state == VALID:
            assert all(page == SKIP_PAGE or (stage, page) in self._confirmed for page in pages), "3: valid, unwritten"
        super().mark(stage, pages, state)

    def free(self, pages=()):
        reusable = super().free(pages)
        assert not any(self._touched[page] for page in reusable), "4: a page is reused under a copy"
        self._confirmed.difference_update((stage, page) for stage in Stage for page in reusable)
        return reusable

    def _touch(self, worker, batch, pages):
        self._copies.setdefault((worker, batch), []).extend(pages)
        self._touched.update(pages)

    def _end_copies(self, key):
        for page in self._copies.pop(key, ()):
            self._touched[page] -= 1
            if self._writers.get((key[0].spec.stage, page)) == key:
                del self._writers[key[0].spec.stage, page]
