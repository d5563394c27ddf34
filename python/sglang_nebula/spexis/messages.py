"""What the ranks of a pipeline say to each other. Hidden states go apart from these, from device to device."""

from msgspec import Struct

from sglang_nebula.protocol.routes import ToWorker
from sglang_nebula.protocol.sampling import Logprobs


class Judged(Struct, array_like=True, tag=True):
    """The last stage's result for a step, by row."""

    tokens: list[int] = []  # none if it has skipped the step, whose rows all followed wrong guesses
    logprobs: dict[int, list[Logprobs]] = {}
    prompt_logprobs: bytes = b""  # SGLang's lists for a prefill, in msgpack


class Guessed(Struct, array_like=True, tag=True):
    """The first stage's result for a step."""

    tokens: list[int] = []  # by row that wanted a guess
    confidences: list[float] = []
    ends_within: list[int] = []  # by row, from a length predictor


class Agreed(Struct, array_like=True, tag=True):
    """How work that the ranks time has gone on the first."""

    outcomes: list[bool | str]


class Turn(Struct, array_like=True, tag=True):
    """All that the first rank has heard since its last one."""

    now: float
    mail: list[ToWorker]
    verdicts: list[Judged]
