"""Replies on their way to clients, and what the router and the relay say about them."""

from msgspec import Struct

from sglang_nebula.protocol.leases import Resume
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.protocol.tokens import Tokens


class Output(Struct, array_like=True, tag=True):
    """SGLang's record of a batch's new tokens, with a request for each of its rows."""

    stage: Stage
    requests: list[int]
    body: bytes


class Label(Struct, array_like=True, tag=True):
    """The weight version of each request's output, from this many tokens on."""

    version: str
    starts: dict[int, int]  # by request


class Finished(Struct, array_like=True, tag=True):
    """The clients of these requests have their whole replies."""

    requests: list[int]
    outputs: list[Tokens] = []  # of each, from which the next turn of a session goes on


class Fence(Struct, array_like=True, tag=True):
    """Pass on nothing more from this generation of a worker, and say what the clients of these leases have."""

    worker: str
    generation: int
    requests: dict[int, int]  # by lease


class Sent(Struct, array_like=True):
    output: Tokens
    resume: Resume | None


class Fenced(Struct, array_like=True, tag=True):
    sent: dict[int, Sent]  # by lease


class Forget(Struct, array_like=True, tag=True):
    """The router has ended these requests itself."""

    requests: list[int]
