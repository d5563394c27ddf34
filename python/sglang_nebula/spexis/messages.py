"""What the coordinator and the stages say to each other.

An *epoch* names one admission of one request. It is never reused: a retracted request comes back under a new
one, so nothing said about its earlier life can reach it.
"""

from collections.abc import Sequence

from msgspec import Struct

from sglang_nebula.protocol.sampling import Logprobs, Sampling


class Work(Struct, array_like=True, gc=False):
    """Compute KV for the positions `start` to `end`. If no committed token follows those, choose the next token."""

    epoch: int
    new_tokens: Sequence[int]  # the committed tokens that the stages have not been told
    start: int
    end: int
    assumed: list[int]  # the guesses that follow the committed tokens, up to `end`
    slots_from: int  # the position of the first of `slots`
    slots: list[int]  # those that the stages have not been told
    wants_guess: bool = False
    mask: bytes | None = None  # the next tokens that a grammar allows: a bit each


class Step(Struct, array_like=True, tag=True):
    """A batch for every stage, to run after the one before."""

    id: int
    released: list[int]  # epochs
    joined: dict[int, Sampling]  # by epoch
    work: list[Work]


class Guess(Struct, array_like=True, gc=False):
    """The first stage's result for a row that is not a prefill."""

    epoch: int
    token: int | None = None  # None unless the work wanted a guess
    confidence: float = 0.0
    ends_within: int = 0  # the predicted bound on the tokens that remain, or 0 if no end is expected


class Outcome(Struct, array_like=True, gc=False):
    """The last stage's result for a row."""

    epoch: int
    token: int | None = None  # None for a prefill chunk that stops short of the last token
    logprobs: Logprobs | None = None
    prompt_logprobs: dict[int, Logprobs] = {}  # by the position of the token scored


class Guessed(Struct, array_like=True, tag=True):
    """The first stage has passed a step on."""

    step: int
    guesses: list[Guess]
    seconds: float


class Judged(Struct, array_like=True, tag=True):
    """The last stage has finished a step. Its seconds include the wait for the stages before."""

    step: int
    outcomes: list[Outcome]
    seconds: float


Report = Guessed | Judged
