"""The loop of one rank of a stage. Every stage gets every step, and runs them in order."""

import gc
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

from sglang_nebula.cluster.hub import Address
from sglang_nebula.cluster.sockets import Connection
from sglang_nebula.kv.streams import Stream
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.workers import Heartbeat, Ready
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.spexis.messages import Report, Step, Work
from sglang_nebula.spexis.sequences import Job, Sequence, SequenceTable
from sglang_nebula.worker.heartbeat import HEARTBEAT_S, start_heartbeats


class StageWorker:
    def __init__(
        self,
        compute: Callable[[list[Job]], Any],
        report: type[Report] | None,
        sampling: SamplingRows | None,
        stream: Stream,
    ) -> None:
        """What `compute` returns goes into the `report`. One rank of the first stage has one, and one of the last."""
        self._compute = compute
        self._report = report
        self._sampling = sampling
        self._stream = stream
        self._busy_since = math.inf

    def serve(self, address: Address, rank: int, spec: Ready) -> NoReturn:
        sequences = SequenceTable(spec.num_rows, self._sampling)
        connection: Connection[Step] = address.connect(Step, rank)
        # Without this, each full collection walks everything that was imported, and stalls a step.
        gc.freeze()
        connection.send(spec)
        start_heartbeats(address, rank, lambda now, probe: Heartbeat(max(now - self._busy_since, 0.0), probe, now=now))
        while not connection.dropped_frames:
            connection.wait(HEARTBEAT_S)
            for step in connection.receive():
                self._busy_since = began = time.monotonic()
                results = self._compute(sequences.jobs_of(step))
                self._stream.record().synchronize()
                self._busy_since = math.inf
                if self._report:
                    connection.send(self._report(step.id, results, time.monotonic() - began))
        raise ConnectionError("a step or its report was lost, and the coordinator would wait for it for ever")

    # What the timer calls, before `serve`.

    def rehearse_round(self, rows: list[Row], context: int, depth: int, sampling: Sampling) -> None:
        if self._sampling:
            self._sampling.assign([row.index for row in rows], [sampling] * len(rows), [()] * len(rows))
        tokens = [0] * context
        works = [Work(row.index, (), context - 1, context, [], 0, [], wants_guess=depth > 0) for row in rows]
        self._compute([Job(Sequence(row, sampling, tokens), work) for row, work in zip(rows, works, strict=True)])

    def rehearse_prefill(self, row: Row, num_tokens: int) -> None:
        """A chunk that stops short of the last token."""
        sequence = Sequence(row, Sampling(), [0] * (num_tokens + 1))
        self._compute([Job(sequence, Work(row.index, (), 0, num_tokens, [], 0, []))])
