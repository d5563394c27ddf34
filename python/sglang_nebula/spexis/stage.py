"""The loop of one stage of a pipeline. Every stage gets every step, and runs them in order."""

import time
from functools import partial

from sglang_nebula.cluster.sockets import Link
from sglang_nebula.core.messages import Command, Guessed, Judged, Ready, Step, Work
from sglang_nebula.kv.streams import Stream
from sglang_nebula.worker.control import Threads
from sglang_nebula.worker.loop import Compute
from sglang_nebula.worker.sequences import Job, Sequence


class StageWorker:
    def __init__(
        self, link: Link, spec: Ready, compute: Compute, stream: Stream, report: type[Guessed | Judged] | None
    ) -> None:
        """One rank of the first stage reports, and one of the last."""
        self._link = link
        self._compute = compute
        self._stream = stream
        self._report = report
        self._sequences: dict[int, Sequence] = {}
        self._free_rows = list(range(spec.num_rows, 0, -1))  # row 0 is where SGLang sends a graph's padding
        self.threads = Threads(link, spec, self._on_command)

    def _on_command(self, command: Command) -> None:
        assert isinstance(command, Step)
        self.threads.to_compute(partial(self._run, command))

    def _run(self, step: Step) -> None:
        began = time.perf_counter()
        self._free_rows += [self._sequences.pop(epoch).row for epoch in step.released]
        self._sequences |= {epoch: Sequence(self._free_rows.pop(), params) for epoch, params in step.joined.items()}
        outcomes = self._compute([self._job(work) for work in step.work])
        self._stream.record().synchronize()
        if self._report:
            report = self._report(step.batch, outcomes, time.perf_counter() - began)
            self.threads.to_control(partial(self._link.send, report))

    def _job(self, work: Work) -> Job:
        sequence, slots = self._sequences[work.epoch], work.write_back
        sequence.tokens += work.new_tokens
        sequence.slots[slots.start :] = slots.pages
        sequence.num_mapped = min(sequence.num_mapped, slots.start)
        return Job(sequence, work, ends_turn=work.end == len(sequence.tokens))
