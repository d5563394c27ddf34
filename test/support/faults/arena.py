"""A host arena of symbolic KV, which checks every copy."""

from collections import Counter

from sglang_nebula.protocol.leases import BLOCK_TOKENS


class Arena:
    def __init__(self, num_tokens):
        self.pages = [None] * (1 + num_tokens // BLOCK_TOKENS * BLOCK_TOKENS)
        self._writers = {}  # by page
        self._readers = {}  # the pages that each worker is reading

    def begin_write(self, worker, pages):
        for page in pages:
            assert page not in self._writers, "one writer: a page has a second"
            assert not any(each[page] for each in self._readers.values()), "reuse: a page is written under a restore"
            self._writers[page], self.pages[page] = worker, None

    def end_write(self, pages, kv):
        for page, value in zip(pages, kv, strict=True):
            del self._writers[page]
            self.pages[page] = value

    def begin_read(self, worker, pages):
        assert self._writers.keys().isdisjoint(pages), "reuse: a page is restored under a write-back"
        self._readers.setdefault(worker, Counter()).update(pages)

    def end_read(self, worker, pages):
        self._readers[worker].subtract(pages)
        return [self.pages[page] for page in pages]

    def drop_copies(self, worker):
        """It is dead. What it was writing is left torn."""
        self._writers = {page: each for page, each in self._writers.items() if each is not worker}
        self._readers.pop(worker, None)

    def wipe(self):
        self.pages = [None] * len(self.pages)
