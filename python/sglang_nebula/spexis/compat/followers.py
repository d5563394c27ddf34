"""Holds back waiting requests whose prompt is, in good part, being prefilled for another request right now.

The prefix cache learns of a prompt when its prefill ends. We admit ahead of the stages, so without this a burst
of requests with one system prompt would each compute it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from sglang_nebula.spexis.compat.commit import LiveRequest

_LEAST_SHARED = 16
_LOOK_AHEAD = 64  # requests of the queue


class Followers:
    """A follower shares half of what its leader has to compute. It follows only once, so it cannot starve."""

    def __init__(self) -> None:
        self.prefilling: set[LiveRequest] = set()
        self._leader_of: WeakKeyDictionary[Any, LiveRequest] = WeakKeyDictionary()

    def among(self, waiting: Sequence[Any]) -> list[Any]:
        # By a short piece of the shared part first, as prompts are long and mostly differ.
        index: defaultdict[int, dict[tuple[object, ...], LiveRequest]] = defaultdict(dict)
        for live in self.prefilling:
            if (half := (len(live.req.origin_input_ids) - live.req.prefix_len) // 2) >= _LEAST_SHARED:
                end = live.req.prefix_len + half
                index[end][_key(live.req, end)] = live
        for req in waiting[:_LOOK_AHEAD]:
            for end, by_key in index.items() if req not in self._leader_of else ():
                if (leader := by_key.get(_key(req, end))) and _can_reuse(req, leader.req, end):
                    self._leader_of[req] = leader
        return [req for req in waiting[:_LOOK_AHEAD] if self._leader_of.get(req) in self.prefilling]


def _key(req: Any, end: int) -> tuple[object, ...]:
    return req.extra_key, req.cache_salt, req.priority, *req.origin_input_ids[end - _LEAST_SHARED : end]


def _can_reuse(req: Any, leader: Any, end: int) -> bool:
    longest = req._compute_max_prefix_len(len(req.origin_input_ids))
    return bool(longest >= end and req.origin_input_ids[:end] == leader.origin_input_ids[:end])
