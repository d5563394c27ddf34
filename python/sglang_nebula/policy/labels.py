"""The weight version under which each token of a reply was committed.

Targets say where a label begins, and the relay keeps the record, so it outlasts moves and failovers. Nothing is said
or kept until a client calls `/update_weight_version`.
"""

from collections.abc import Iterable

from sglang_nebula.policy.worker.target_request import TargetRequest
from sglang_nebula.protocol.leases import Lease
from sglang_nebula.protocol.routes import RELAY, Outbox
from sglang_nebula.protocol.streams import Label

Span = tuple[str, int, int]  # a version, and the start and the end of its output tokens


class Labeller:
    """A target's side. Send what it returns before any later output of those requests."""

    def __init__(self) -> None:
        self._version: str | None = None

    def configured(self, version: str | None, held: Iterable[TargetRequest]) -> Outbox:
        if version == self._version:
            return []
        self._version = version
        return self.granted(held)

    def granted(self, leases: Iterable[Lease | TargetRequest]) -> Outbox:
        if self._version is None:
            return []
        starts = {each.request: len(each.tokens) - each.sampling.prompt_length for each in leases}
        return [(RELAY, Label(self._version, starts))] if starts else []


class Labels:
    """The relay's side."""

    def __init__(self) -> None:
        self._changes: dict[int, list[tuple[int, str]]] = {}  # by request: where each version starts

    def __contains__(self, request: int) -> bool:
        return request in self._changes

    def add(self, label: Label) -> None:
        """After a failover, tokens that no client had are committed again, and lose their old labels."""
        for request, start in label.starts.items():
            changes = [each for each in self._changes.get(request, ()) if each[0] < start]
            if not changes or changes[-1][1] != label.version:
                changes.append((start, label.version))
            self._changes[request] = changes

    def spans(self, request: int, launch_version: str, num_tokens: int) -> list[Span]:
        """Of a whole reply. One with no tokens has one empty span, as in SGLang."""
        spans = [(launch_version, 0, num_tokens)]
        for start, version in self._changes[request]:
            last_version, last_start, _ = spans[-1]
            if start == 0:
                spans = [(version, 0, num_tokens)]
            elif start < num_tokens and version != last_version:
                spans[-1:] = (last_version, last_start, start), (version, start, num_tokens)
        return spans

    def forget(self, requests: Iterable[int]) -> None:
        for request in requests:
            self._changes.pop(request, None)
