"""The requests that a stage holds, and the jobs that a step makes of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.sampling.sampler import Sampler
from sglang_nebula.spexis.messages import Step, Work


@dataclass(eq=False, slots=True)
class Sequence:
    """A request on this stage."""

    row: Row
    sampling: Sampling
    tokens: list[int] = field(default_factory=list)  # committed


class Job(NamedTuple):
    """One member of a step. It lasts until the next step."""

    sequence: Sequence
    work: Work

    @property
    def yields_token(self) -> bool:
        return self.work.end >= len(self.sequence.tokens)

    @property
    def tokens(self) -> list[int]:
        """Those that it computes KV for: committed ones, or the newest guess."""
        work = self.work
        return work.assumed[-1:] or self.sequence.tokens[work.start : work.end]


def split_passes(jobs: list[Job]) -> tuple[list[Job], list[Job]]:
    """The jobs of a step's prefill pass, and those of its decode pass."""
    prefills: list[Job] = []
    rounds: list[Job] = []
    for job in jobs:
        (rounds if job.yields_token and job.work.end - job.work.start == 1 else prefills).append(job)
    return prefills, rounds


def sampler_for(jobs: list[Job], sampling: SamplingRows) -> Sampler:
    """For the token after each job's last."""
    return sampling.sampler(
        [job.sequence.row.index for job in jobs],
        [job.work.end for job in jobs],
        {index: [job.work.mask] for index, job in enumerate(jobs) if job.work.mask},
        [job.work.assumed for job in jobs],
    )


class SequenceTable:
    """The coordinator decides what fits, so running out of rows is a broken protocol."""

    def __init__(self, num_rows: int, sampling: SamplingRows | None) -> None:
        """It keeps `sampling` up to date. Only the first stage and the last have one."""
        self._sampling = sampling
        self._free_rows = list(range(num_rows, 0, -1))  # row 0 is where SGLang sends a graph's padding
        self._sequences: dict[int, Sequence] = {}

    def jobs_of(self, step: Step) -> list[Job]:
        released = [self._sequences.pop(epoch).row.index for epoch in step.released]
        self._free_rows += released
        joined = {epoch: Sequence(Row(self._free_rows.pop()), params) for epoch, params in step.joined.items()}
        self._sequences |= joined
        jobs = [Job(self._sequences[work.epoch], work) for work in step.work]
        if self._sampling:
            _update_sampling(self._sampling, released, list(joined.values()), jobs)
        for sequence, work in jobs:
            sequence.tokens += work.new_tokens
            row = sequence.row
            row.slots[work.slots_from :] = work.slots
            row.num_mapped = min(row.num_mapped, work.slots_from)
        return jobs


def _update_sampling(sampling: SamplingRows, released: list[int], joined: list[Sequence], jobs: list[Job]) -> None:
    """Before the sequences take their new tokens. Of those, only the output counts towards penalties."""
    for row in released:
        sampling.release(row)
    if joined:
        sampling.assign([each.row.index for each in joined], [each.sampling for each in joined], [()] * len(joined))
    sampling.count(
        [sequence.row.index for sequence, _ in jobs],
        [work.new_tokens[max(sequence.sampling.prompt_length - len(sequence.tokens), 0) :] for sequence, work in jobs],
    )
