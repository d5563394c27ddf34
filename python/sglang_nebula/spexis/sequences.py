"""The requests that a worker holds, and the device slots that they occupy."""

from dataclasses import dataclass, field

from sgl_kernel_nebula.kv_copy import page_slots
from sglang_nebula.core.messages import Member, Work
from sglang_nebula.protocol.sampling import Sampling


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """A request on this worker. Its lists only grow, so a running batch may read them as the next is prepared."""

    row: int  # in the device's table of slots by position
    sampling: Sampling
    tokens: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    num_mapped: int = 0  # slots that the device's table already has


@dataclass(frozen=True, slots=True)
class Job:
    """One member of a batch."""

    sequence: Sequence
    work: Work
    ends_turn: bool  # whether the work reaches the last committed token

    @property
    def end(self) -> int:
        """Where its first new token goes."""
        return self.work.end + len(self.work.assumed or ())

    @property
    def position(self) -> int:
        """The same in the whole request, of which a drafter may see less."""
        return self.end + self.sequence.sampling.skipped

    @property
    def output(self) -> list[int]:
        sampling = self.sequence.sampling
        return self.tokens(max(sampling.prompt_length - sampling.skipped, 0), self.end)

    def tokens(self, start: int, end: int) -> list[int]:
        """Committed ones, then assumed ones. The sequence may have been told more since this job was given."""
        known = self.work.end
        assumed = (self.work.assumed or [])[max(start - known, 0) : max(end - known, 0)]
        return self.sequence.tokens[start : min(end, known)] + assumed


class SequenceTable:
    """Hands out rows and slots. The coordinator decides what fits, so running out is a broken protocol."""

    def __init__(self, num_slots: int, num_rows: int, page_size: int) -> None:
        self._page_size = page_size
        # Row 0 and page 0 are where SGLang sends a graph's padding.
        self._free_rows = list(range(num_rows, 0, -1))
        self._free_pages = list(range(num_slots // page_size, 0, -1))
        self._sequences: dict[int, Sequence] = {}

    def __getitem__(self, epoch: int) -> Sequence:
        return self._sequences[epoch]

    def __len__(self) -> int:
        return len(self._sequences)

    def reserve(self, member: Member) -> None:
        if member.sampling is not None:
            self._sequences[member.epoch] = Sequence(self._free_rows.pop(), member.sampling)
        slots = self._sequences[member.epoch].slots
        missing_pages = -(-(member.num_slots - len(slots)) // self._page_size)
        slots += page_slots([self._free_pages.pop() for _ in range(missing_pages)], self._page_size)

    def release(self, epoch: int) -> None:
        sequence = self._sequences.pop(epoch)
        self._free_rows.append(sequence.row)
        self._free_pages += [slot // self._page_size for slot in reversed(sequence.slots[:: self._page_size])]
