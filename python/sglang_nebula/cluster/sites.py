"""A *site* is where workers' processes are started: this machine, or a Ray cluster."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from sglang_nebula.cluster.hub import Address, Hub
from sglang_nebula.cluster.processes import Process, describe_exit, spawn, stop
from sglang_nebula.cluster.ranks import RankProcesses
from sglang_nebula.cluster.template import Template
from sglang_nebula.cluster.turns import Turns
from sglang_nebula.kv.proxy import Permit


class Call(NamedTuple):
    """Each rank runs `function((argument, info), meeting_place, *arenas[, turn])`, which takes descriptors."""

    function: str
    argument: object
    environment: Mapping[str, str]  # beyond the site's own


class RankInfo(NamedTuple):
    """What a site tells one rank."""

    address: Address
    rank: int
    devices: tuple[str, ...]  # the worker's, named so that those of two machines differ
    node: str | None = None  # the address of its Ray node
    permit: Permit | None = None  # in place of the arena's descriptor


class WorkerHandle(Protocol):
    """One generation of a worker."""

    @property
    def pids(self) -> Sequence[int]: ...

    @property
    def info(self) -> RankInfo | None:
        """Of its first rank, once it has a place."""

    def fate(self) -> str | None:
        """How it ended, once it can no longer touch an arena."""

    def kill(self) -> None: ...

    def wait(self) -> object: ...


def new_meeting_place() -> int:
    """The descriptor of an anonymous file, in which the ranks that are handed it set up their collectives."""
    return os.memfd_create("nebula-rendezvous")


class LocalWorker(RankProcesses):
    """Children of this process."""

    def __init__(
        self,
        call: Call,
        infos: Sequence[RankInfo],
        descriptors: Sequence[Sequence[int]],
        environment: Mapping[str, str],
        template: Template | None = None,
    ) -> None:
        self.info = infos[0]
        members: list[Process] = []
        place = new_meeting_place()
        try:
            for info, own in zip(infos, descriptors, strict=True):
                argument, handed = (call.argument, info), [place, *own]
                forked = template and template.spawn(call.function, argument, handed)
                members.append(forked or spawn(call.function, argument, {**environment, **call.environment}, handed))
        except OSError:
            for member in members:
                stop(member)
            raise
        finally:
            os.close(place)
        super().__init__(members)

    def fate(self) -> str | None:
        return None if (code := self.poll()) is None else describe_exit(code)


class LocalSite:
    def __init__(self, environment: Mapping[str, str], modules: Sequence[str], first: Sequence[Sequence[str]]) -> None:
        """With `modules`, workers are forked from a template. `first` has the devices of those that start together."""
        self._template = Template(modules) if modules else None
        self._environment = environment
        self._first = first
        self._turns = {name: Turns() for name in set(map(self._turn_of, first))}

    def start(
        self, hub: Hub[Any], worker_id: str, call: Call, devices: tuple[str, ...], arenas: Sequence[Sequence[int]]
    ) -> WorkerHandle:
        """`arenas` has those of each rank: one for each of its models that has any."""
        descriptors = [list(own) for own in arenas]
        address = hub.invite(worker_id, len(descriptors))
        infos = [RankInfo(address, rank, devices) for rank in range(address.ranks)]
        with ExitStack() as stack:
            if self._turns and arenas[0]:
                descriptors[0].append(turn := self._turns[self._turn_of(devices)].join())
                stack.callback(os.close, turn)
            return self.start_ranks(call, infos, descriptors)

    def start_ranks(self, call: Call, infos: Sequence[RankInfo], descriptors: Sequence[Sequence[int]]) -> LocalWorker:
        return LocalWorker(call, infos, descriptors, self._environment, self._template)

    def end_turns(self) -> None:
        """Later workers join a running server, whose workers cannot wait for them."""
        while self._turns:
            self._turns.popitem()[1].close()

    def close(self) -> None:
        if self._template:
            self._template.close()

    def _turn_of(self, devices: Sequence[str]) -> str:
        """One name for a worker and those that share a device with it."""
        return min((name for each in self._first if not set(each).isdisjoint(devices) for name in each), default="")
