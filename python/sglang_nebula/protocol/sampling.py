"""How a request chooses its tokens, and what it may ask about them."""

from msgspec import Struct


class LogprobQuery(Struct, frozen=True, array_like=True):
    top: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_from: int | None = None  # score the prompt's tokens after this position
    tempered: bool = True  # whether output logprobs are taken after the temperature


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a request chooses tokens. The defaults are plain greedy decoding."""

    prompt_length: int = 0  # penalties and the minimum length count only the tokens after it
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_new_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()  # forbidden until `min_new_tokens` are out
    logprobs: LogprobQuery | None = None
    skipped: int = 0  # tokens of the prompt that this worker is not told, which still count for positions

    @property
    def has_penalties(self) -> bool:
        return self.frequency_penalty != 0 or self.presence_penalty != 0 or self.repetition_penalty != 1


class Logprobs(Struct, array_like=True):
    """Of one position."""

    value: float
    top_values: list[float]
    top_ids: list[int]
    queried_values: list[float]
