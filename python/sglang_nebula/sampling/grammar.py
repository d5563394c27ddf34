"""The masks of a grammar along a chain of proposals, computed on a thread.

One token of a client's grammar can take any time, and a backend's call cannot be interrupted. So a worker's loop only
notes the tokens that it commits, and all calls to the backend are made here, where that loop need not wait for them.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import get_ident, get_native_id
from typing import Any, NamedTuple

_MOST_THREADS = 64
_LOWEST_PRIORITY = 19


class _Threads:
    """A thread that has been demoted cannot be promoted again, so further jobs then go to a new pool."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_MOST_THREADS, "grammar")

    def demote(self, thread: int) -> None:
        self.pool.shutdown(wait=False)
        self.pool = ThreadPoolExecutor(_MOST_THREADS, "grammar")
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread, _LOWEST_PRIORITY)


_THREADS = _Threads()


class GrammarError(ValueError):
    """The request cannot go on."""


class _Masks(NamedTuple):
    masks: list[bytes]
    has_ended: bool  # the grammar, where the masks stop
    seconds: float


class _Call(NamedTuple):
    """One to the backend that is under way."""

    thread: int
    clock: int  # of that thread's CPU time
    job_began: float
    began: float


class ThreadedGrammar:
    """Stands in for one of SGLang's grammars. Call `begin`, then `finish` once `job` is done, and then `masks`."""

    finished = False  # SGLang sets it

    def __init__(self, grammar: Any, vocab_size: int, output: Iterable[int]) -> None:
        self.job: Future[_Masks] | None = None
        self.last_seconds = 0.0  # of CPU time, for the latest finished job
        self._grammar, self._vocab_size, self._tokens = grammar, vocab_size, list(output)
        self._start = 0  # the tokens that the job has been given
        self._proposals: list[int] = []
        self._masks: list[bytes] = []
        self._ending: list[int] | None = None  # a whole output that ends the grammar
        self._call: _Call | None = None
        self._is_abandoned = False
        self._demoted: object = None  # a job

    def accept_token(self, token: int) -> None:
        self._tokens.append(token)

    def is_terminated(self) -> bool:
        return self._ending is not None and self._tokens[: len(self._ending)] == self._ending

    def seconds(self) -> tuple[float, float]:
        """The CPU time so far, of the job that is running and of the token that it is working on."""
        if call := self._call:
            with contextlib.suppress(OSError):  # its thread has just ended
                now = time.clock_gettime(call.clock)
                return now - call.job_began, now - call.began
        return 0.0, 0.0

    def begin(self, proposals: Sequence[int]) -> bool:
        """Returns False if the job for this chain has begun already."""
        if self.job and self._is_for(proposals):
            return False
        committed, self._start, self._proposals = self._tokens[self._start :], len(self._tokens), list(proposals)
        self.job = _THREADS.pool.submit(self._run, self.job, committed, self._proposals)
        return True

    def finish(self) -> None:
        """It waits for the job."""
        assert self.job
        self._masks, has_ended, self.last_seconds = self.job.result()
        if has_ended:
            self._ending = self._tokens[: self._start] + self._proposals[: len(self._masks)]

    def masks(self, proposals: Sequence[int]) -> list[bytes]:
        """The allowed tokens, a bit each, at the next position and after each proposal.

        The list stops where the grammar ends, or at a proposal that it forbids, which the target cannot accept.
        """
        assert self._is_for(proposals)
        return self._masks[len(self._tokens) - self._start :]

    def demote(self) -> None:
        """The job that is running gets only the CPU time that others leave."""
        if (call := self._call) and self._demoted is not self.job:
            self._demoted = self.job
            _THREADS.demote(call.thread)

    def abandon(self) -> None:
        """It makes no further call to the backend, but one that is under way runs to its end."""
        self._is_abandoned = True
        self.demote()

    def _is_for(self, proposals: Sequence[int]) -> bool:
        """Some of the job's proposals may have been committed since."""
        return [*self._tokens[self._start :], *proposals] == self._proposals

    def _run(self, earlier: Future[_Masks] | None, committed: list[int], proposals: list[int]) -> _Masks:
        if earlier:
            earlier.result()
        grammar, began = self._grammar, time.thread_time()
        try:
            for token in committed:
                if not grammar.is_terminated():
                    self._begin_token()
                    grammar.accept_token(token)
            masks, has_ended = self._masks_along(proposals)
        finally:
            self._call = None
        if masks and allows_only(masks[0], (), self._vocab_size):
            raise GrammarError("it allows no next token")
        return _Masks(masks, has_ended, time.thread_time() - began)

    def _masks_along(self, proposals: list[int]) -> tuple[list[bytes], bool]:
        """The grammar is left as it was."""
        grammar, advanced = self._grammar, 0
        table = grammar.allocate_vocab_mask(vocab_size=self._vocab_size, batch_size=len(proposals) + 1, device="cpu")
        masks: list[bytes] = []
        while table is not None and not grammar.is_terminated():
            self._begin_token()
            grammar.fill_vocab_mask(table, advanced)
            masks.append(table[advanced].numpy().tobytes())
            if advanced == len(proposals) or not _allows(masks[-1], proposals[advanced]):
                break
            grammar.accept_token(proposals[advanced])
            advanced += 1
        has_ended = grammar.is_terminated()
        if advanced:
            grammar.rollback(advanced)
        return masks, has_ended

    def _begin_token(self) -> None:
        if self._is_abandoned:
            raise GrammarError("its request has ended")
        now = time.thread_time()
        self._call = _Call(
            get_native_id(), time.pthread_getcpuclockid(get_ident()), self._call.job_began if self._call else now, now
        )


def allows_only(mask: bytes, tokens: Iterable[int], vocab_size: int) -> bool:
    """Whether it forbids all others."""
    others = bytearray(mask[: -(-vocab_size // 8)])
    for token in (*tokens, *range(vocab_size, 8 * len(others))):
        if token // 8 < len(others):
            others[token // 8] &= 0xFF ^ (1 << token % 8)
    return others == bytes(len(others))


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
