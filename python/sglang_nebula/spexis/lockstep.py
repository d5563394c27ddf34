"""Keeps all ranks of a pipeline in step.

Each runs a whole Scheduler, and they make the same decisions because they get the same inputs in the same order. The
first rank sends the others all that it learns, and never waits for them to take it. The last stage tells it the tokens.
"""

from collections import deque
from typing import TypeVar

from sglang_nebula.cluster.sockets import Connection, Listener
from sglang_nebula.protocol.workers import Endpoint
from sglang_nebula.spexis.messages import Agreed, Guessed, Judged, Turn
from sglang_nebula.worker.ranks import Ranks

_WAIT_S = 1.0
M = TypeVar("M", Turn, Guessed, Judged, Agreed)


class Leader:
    """The first rank."""

    def __init__(self, ranks: Ranks, path: str, host: str | None) -> None:
        """It listens on `host` if there is one, and otherwise at `path`."""
        self.listener: Listener[Judged] = Listener(Judged)
        self._verdicts: deque[Judged] = deque()
        self._followers: list[str] = []
        ranks.share(self.listener.listen_on(host) if host else self.listener.listen_at(path))
        while len(self._followers) < ranks.count - 1:  # what is sent to one before it has connected is lost
            self.listener.wait(_WAIT_S)
            self._followers += [name for name, _ in self.listener.receive_from()]

    def share(self, message: M) -> M:
        for name in self._followers:
            self.listener.send_to(name, message)
        return message

    def report(self, verdict: Judged) -> None:
        raise AssertionError("the first stage is not the last")

    def take_verdicts(self) -> list[Judged]:
        self._read()
        verdicts, self._verdicts = list(self._verdicts), deque()
        return verdicts

    def await_verdict(self) -> Judged:
        """The next, on every rank."""
        while not self._verdicts:
            self.listener.wait(_WAIT_S)
            self._read()
        return self.share(self._verdicts.popleft())

    def _read(self) -> None:
        self._verdicts += (verdict for _, verdict in self.listener.receive_from())
        if self.listener.dropped_frames:
            raise ConnectionError("a message from the last stage was malformed")


class Follower:
    """Any other rank."""

    def __init__(self, ranks: Ranks, *, reports: bool) -> None:
        """One rank of the last stage `reports`."""
        self._reports = reports
        endpoint: Endpoint | None = ranks.share(None)
        assert endpoint
        self._connection: Connection[Turn | Guessed | Judged | Agreed]
        self._connection = Connection(endpoint, str(ranks.index), Turn | Guessed | Judged | Agreed)
        self._connection.send(Judged())

    def share(self, message: M) -> M:
        """The first rank's, in place of this one's."""
        connection = self._connection
        while (shared := next(connection.receive(), None)) is None and not connection.dropped_frames:
            if not connection.wait(_WAIT_S) and connection.is_broken:
                raise ConnectionError("the connection to the first stage has broken")
        if connection.dropped_frames or not isinstance(shared, type(message)):
            raise ConnectionError("this rank is out of step with the first")
        return shared

    def report(self, verdict: Judged) -> None:
        if self._reports:
            self._connection.send(verdict)

    def take_verdicts(self) -> list[Judged]:
        return []

    def await_verdict(self) -> Judged:
        return self.share(Judged())
