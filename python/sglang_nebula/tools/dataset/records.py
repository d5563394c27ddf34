"""One request of a dataset, and its tokens."""

import json
from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

TRACE_BLOCK_TOKENS = 512  # that each of Mooncake's hashes stands for


class DatasetError(ValueError):
    pass


class Turn(NamedTuple):
    role: str
    content: str


class Trace(NamedTuple):
    """A prompt whose text is not known. Two share a prefix as far as their hashes agree."""

    prompt_tokens: int
    hashes: tuple[int, ...]


class Record(Struct, frozen=True, kw_only=True):
    place: str  # for messages
    turns: tuple[Turn, ...] = ()  # all that comes before the reply
    tools: str = ""  # their definitions, in JSON
    is_raw: bool = False  # it goes to the model without the chat template
    trace: Trace | None = None
    reply: str | None = None
    new_tokens: int | None = None  # if the file has the reply's length
    max_new_tokens: int | None = None
    sent_at: float | None = None  # seconds

    @property
    def text(self) -> str:
        return "\n\n".join(turn.content for turn in self.turns)

    def with_earlier_requests(self) -> Iterator["Record"]:
        """Itself, and then the conversation as it stood before each earlier reply, the latest first."""
        yield self
        for end in range(len(self.turns) - 1, 0, -1):
            if (self.turns[end - 1].role, self.turns[end].role) == ("user", "assistant"):
                yield replace(self, turns=self.turns[:end], reply=self.turns[end].content)

    def prompt(self, tokenizer: Any) -> str:
        """As the model reads it."""
        if not self._is_templated(tokenizer):
            return self.text
        options = {"tools": json.loads(self.tools or "null"), "add_generation_prompt": True, "tokenize": False}
        try:
            return str(tokenizer.apply_chat_template([turn._asdict() for turn in self.turns], **options))
        except Exception as error:  # a template is a program
            raise DatasetError(f"{self.place}: the model's chat template refuses it: {error}") from error

    def prompt_ids(self, tokenizer: Any) -> list[int]:
        """Those of a trace are made up, and share what its hashes share."""
        if self.trace is None:
            return list(tokenizer.encode(self.prompt(tokenizer), add_special_tokens=not self._is_templated(tokenizer)))
        length, vocabulary = self.trace.prompt_tokens, range(tokenizer.vocab_size)
        ids = [id_ for each in self.trace.hashes for id_ in Random(each).choices(vocabulary, k=TRACE_BLOCK_TOKENS)]
        return ids[:length] + Random(self.place).choices(vocabulary, k=max(length - len(ids), 0))

    def reply_tokens(self, tokenizer: Any, default: int) -> int:
        known = self.new_tokens or (self.reply and len(tokenizer.encode(self.reply, add_special_tokens=False)))
        return min(length := known or default, self.max_new_tokens or length)

    def _is_templated(self, tokenizer: Any) -> bool:
        return bool(tokenizer.chat_template) and not self.is_raw
