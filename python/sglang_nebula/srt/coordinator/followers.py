"""Finds waiting requests whose prompt is, in good part, being prefilled for another request right now.

The prefix cache learns of a prompt when its prefill ends. We admit ahead of the workers, so without this a burst
of requests with one system prompt would each compute it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

_LEAST_SHARED = 16
_LOOK_AHEAD = 64  # requests of the queue


def find_followers(waiting: Sequence[Any], prefilling: Iterable[Any]) -> list[Any]:
    """A follower shares half of what its leader has to compute, so it waits at most twice as long as it saves."""
    # By a short piece of the shared part first, as prompts are long and mostly differ.
    leaders: defaultdict[int, defaultdict[tuple[int, ...], list[Any]]] = defaultdict(lambda: defaultdict(list))
    for req in prefilling:
        if (half := (len(req.origin_input_ids) - req.prefix_len) // 2) >= _LEAST_SHARED:
            end = req.prefix_len + half
            leaders[end][_piece(req, end)].append(req)
    return [
        req
        for req in waiting[:_LOOK_AHEAD]
        if any(
            req.origin_input_ids[:end] == leader.origin_input_ids[:end]
            for end, by_piece in leaders.items()
            for leader in by_piece.get(_piece(req, end), ())
        )
    ]


def _piece(req: Any, end: int) -> tuple[int, ...]:
    return tuple(req.origin_input_ids[end - _LEAST_SHARED : end])
