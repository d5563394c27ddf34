"""From a dataset to a workload's requests: their lengths, the prefixes that they share, and their times."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from random import Random
from typing import Any

from sglang_nebula.tools.dataset.files import Dataset
from sglang_nebula.tools.dataset.records import TRACE_BLOCK_TOKENS, DatasetError, Record
from sglang_nebula.tools.sim.workload import Job, Segment


def recorded_jobs(
    dataset: Dataset, load_tokenizer: Callable[[], Any], most: int, new_tokens: int, context: int | None, seed: int
) -> tuple[tuple[Job, ...], float | None]:
    """The earliest `most`, or a sample if the file has no times, and their rate.

    A reply of unknown length has `new_tokens`. What does not fit the `context` is counted in `dataset.left_out`.
    """
    tokenizer, kept = cache(load_tokenizer), list[tuple[Record, int, int, list[Any]]]()
    for record in _in_order(dataset, seed):
        if len(kept) == most:
            break
        if trace := record.trace:
            length, output = trace.prompt_tokens, record.new_tokens or new_tokens
            units: list[Any] = [(each,) for each in trace.hashes[: (length - 1) // TRACE_BLOCK_TOKENS]]
        else:
            ids, output = record.prompt_ids(tokenizer()), record.reply_tokens(tokenizer(), new_tokens)
            length, units = max(len(ids), 1), ids[:-1]  # a server always computes the last token
        if context and length + output > context:
            dataset.left_out[f"requests that are longer than the model's {context:,} tokens"] += 1
        else:
            kept.append((record, length, output, units))
    if not kept:
        raise DatasetError(f"no request of {dataset.path} fits in the model's {context:,} tokens")
    times = [(record.sent_at or 0.0) - (kept[0][0].sent_at or 0.0) for record, *_ in kept]
    rate = (len(times) - 1) / times[-1] if times[-1] else None
    prefixes = _shared_prefixes([units for *_, units in kept])
    parts = zip(kept, prefixes, times, strict=True)
    return tuple(Job(each[1], each[2], prefix, time * (rate or 0.0)) for each, prefix, time in parts), rate


def _in_order(dataset: Dataset, seed: int) -> list[Record]:
    untimed = [each for each in dataset.records if each.sent_at is None]
    if not untimed:
        return sorted(dataset.records, key=lambda each: each.sent_at or 0.0)
    if len(untimed) < len(dataset.records):
        raise DatasetError(f'{untimed[0].place}: it has no "timestamp" that can be read, and other records have one')
    return Random(seed).sample(untimed, len(untimed))  # files are often sorted by subject


def _shared_prefixes(prompts: Sequence[list[Any]]) -> list[tuple[Segment, ...]]:
    """A prompt is a list of tokens, or of a trace's hashes, each in a tuple."""
    paths: list[list[Segment]] = [[] for _ in prompts]
    ids, pending = count(), [(list(range(len(prompts))), 0)]
    while pending:
        members, start = pending.pop()
        branches = defaultdict(list)
        for member in members:
            if len(prompts[member]) > start:
                branches[prompts[member][start]].append(member)
        for first, branch in branches.items():
            if len(branch) > 1:
                end = _common_length([prompts[member] for member in branch])
                segment = Segment(next(ids), (end - start) * (TRACE_BLOCK_TOKENS if isinstance(first, tuple) else 1))
                for member in branch:
                    paths[member].append(segment)
                pending.append((branch, end))
    return list(map(tuple, paths))


def _common_length(prompts: list[list[Any]]) -> int:
    first, last = min(prompts), max(prompts)
    return next((at for at, unit in enumerate(first) if unit != last[at]), len(first))
