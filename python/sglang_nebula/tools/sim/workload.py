"""The requests of a run, and when they come."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from random import Random
from typing import NamedTuple

_CONCENTRATION = 2.0  # the sum of the beta distribution's two parameters
_LONGEST = 4  # times the mean, where lengths are spread


def draw_chance(mean: float, rng: Random) -> float:
    """One proposal's own chance of being accepted, which its drafter is taken to know exactly."""
    return rng.betavariate(mean * _CONCENTRATION, (1 - mean) * _CONCENTRATION) if 0 < mean < 1 else mean


class Segment(NamedTuple):
    """A stretch of a prefix that several prompts have: a node of their radix tree."""

    id: int
    tokens: int


class Job(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    prefix: tuple[Segment, ...] = ()  # shorter than the prompt
    due: float = 0.0  # in a dataset with times: after the first request, in mean gaps between two


@dataclass(frozen=True, kw_only=True)
class Workload:
    requests: int = 512
    prompt_tokens: int = 16
    new_tokens: int = 128
    acceptance: float = 0.7  # the chance for each proposal, given that those before it passed
    rate: float | None = None  # arrivals a second, Poisson or at the dataset's pace; otherwise all arrive at once
    clients: int | None = None  # each sends its next request when its last one ends
    phases: tuple[int, ...] = ()  # numbers of clients, each for `phase_seconds`, in place of `requests`
    phase_seconds: float = 10.0
    draft_load: float = 0.0  # the draft model's own requests, as a share of what one drafter could serve
    length_spread: float = 0.0  # the sigma of log-normal lengths around those above
    recorded: tuple[Job, ...] = ()  # a dataset's requests. The lengths above are then their means.
    stride: int = 1  # only one of every so many arrivals, as a replica gets them in turn
    seed: int = 0

    @property
    def most_at_once(self) -> int:
        return max(self.phases) if self.phases else min(self.clients or self.requests, self.requests)

    @property
    def is_timed(self) -> bool:
        return bool(self.recorded and self.recorded[-1].due)

    @property
    def context(self) -> int:
        """Of a typical running request."""
        return self.prompt_tokens + self.new_tokens // 2

    @cached_property
    def longest(self) -> int:
        """Of any request, with its output."""
        if self.phases and self.length_spread:
            return _LONGEST * (self.prompt_tokens + self.new_tokens)
        return max(job.prompt_tokens + job.new_tokens for job in self._sample)

    @cached_property
    def attended(self) -> float:
        """The mean number of tokens before a token of a prompt."""
        lengths = [job.prompt_tokens for job in self._sample]
        return sum(each * each for each in lengths) / sum(lengths) / 2

    @cached_property
    def reusable_share(self) -> float:
        """Of the prompts' tokens, those that an earlier prompt has too."""
        segments = [segment for job in self._sample for segment in job.prefix]
        repeated = sum(each.tokens for each in segments) - sum(each.tokens for each in set(segments))
        return repeated / sum(job.prompt_tokens for job in self._sample)

    def asked_tokens(self, job: Job) -> int:
        """Its `max_new_tokens`. With a spread, that says little about its length."""
        return self.new_tokens * _LONGEST if self.length_spread else job.new_tokens

    def jobs(self) -> Iterator[Job]:
        """Without end."""
        return islice(self._all_jobs(), 0, None, self.stride if self.rate and self.is_timed else 1)

    def _all_jobs(self) -> Iterator[Job]:
        """A dataset starts over with prefixes of its own, so that no prompt comes twice."""
        rng, sigma = Random(f"{self.seed} lengths"), self.length_spread

        def draw(mean: int) -> int:
            return max(round(mean * min(rng.lognormvariate(-(sigma**2) / 2, sigma), _LONGEST)), 1) if sigma else mean

        while not self.recorded:
            yield Job(draw(self.prompt_tokens), draw(self.new_tokens))
        yield from self.recorded
        for first in count(len(self.recorded), len(self.recorded)):  # there are fewer segments than requests
            for job in self.recorded:
                prefix = tuple(Segment(first + each.id, each.tokens) for each in job.prefix)
                yield job._replace(prefix=prefix, due=first + job.due)

    def arrivals(self) -> list[float]:
        """Of the requests that do not wait for an earlier one to end, or of the phases and then of their end."""
        if self.phases:
            return [index * self.phase_seconds for index in range(len(self.phases) + 1)]
        if self.rate and self.is_timed:
            return [job.due / self.rate for job in islice(self.jobs(), self.requests)]
        rng, times = Random(self.seed), [0.0]
        for _ in range(self.most_at_once - 1):
            times.append(times[-1] + sum(rng.expovariate(self.rate) for _ in range(self.stride)) if self.rate else 0.0)
        return times

    def accepted(self, proposed: int, rng: Random) -> int:
        count = 0
        while count < proposed and rng.random() < self.acceptance:
            count += 1
        return count

    @cached_property
    def _sample(self) -> list[Job]:
        if self.recorded:
            return list(self.recorded[: None if self.phases else self.requests])
        return list(islice(self.jobs(), self.requests if self.length_spread else 1))
