"""Prompts from ShareGPT and Spec-Bench files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_USERS = ("human", "user")
_MODELS = ("gpt", "assistant", "chatgpt", "bing", "bard", "model")
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a BOM each


class PromptFileError(ValueError):
    pass


class Exchange(NamedTuple):
    prompt: str
    reply: str | None


def read_exchanges(path: Path) -> list[Exchange]:
    """The first thing that the user says in each record, without repeats. Some ShareGPT records have none."""
    text = _read_text(path)
    replies_by_prompt: dict[str, str | None] = {}
    try:
        for position, record in _records(text):
            if (turns := _turns(record)) is None:
                raise PromptFileError(
                    f"line {text.count(chr(10), 0, position) + 1} of {path}: the record that starts there has neither "
                    'ShareGPT\'s "conversations" nor Spec-Bench\'s "turns" of text'
                )
            said = [(speaker, words) for speaker, words in turns if words.strip()]
            if (first := next((at for at, (speaker, _) in enumerate(said) if speaker in _USERS), None)) is not None:
                replies = (words for speaker, words in said[first + 1 : first + 2] if speaker in _MODELS)
                replies_by_prompt.setdefault(said[first][1], next(replies, None))
    except (json.JSONDecodeError, RecursionError) as error:
        raise PromptFileError(f"{path} is neither JSON nor JSON Lines: {error}") from error
    if not replies_by_prompt:
        raise PromptFileError(f"{path} has no prompts")
    return [Exchange(*each) for each in replies_by_prompt.items()]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise PromptFileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PromptFileError(f"line {line} of {path} is not valid {error.encoding}: save it as UTF-8") from error


def _records(text: str) -> Iterator[tuple[int, object]]:
    """Of an array, or of one value after another, each with where it starts."""
    decoder = json.JSONDecoder()

    def after_space(position: int) -> int:
        space = _SPACE.match(text, position)
        assert space
        return space.end()

    position, in_array = after_space(0), False
    while position < len(text) or in_array:
        if text.startswith("]" if in_array else "[", position):
            position, in_array = after_space(position + 1), not in_array
            continue
        try:
            record, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A record that is cut short fails only where the next one starts.
            if (line := text.count("\n", 0, position) + 1) < error.lineno:
                raise json.JSONDecodeError(f"in the record from line {line}, {error.msg}", text, error.pos) from None
            raise
        yield position, record
        position = after_space(end)
        if in_array and text.startswith(",", position):
            position = after_space(position + 1)
        elif in_array and not text.startswith("]", position):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, position)


def _turns(record: object) -> list[tuple[str, str]] | None:
    """Who speaks, and what they say. None if this is no conversation."""
    if not isinstance(record, dict):
        return None
    try:
        if isinstance(record.get("turns"), list):
            turns = [(_USERS[0], words) for words in record["turns"]]
        else:
            turns = [
                (turn.get("from", turn.get("role")).strip().lower(), _words(turn))
                for turn in record["conversations" if "conversations" in record else "conversation"]
            ]
    except (KeyError, TypeError, AttributeError):
        return None
    if not all(isinstance(words, str | None) for _, words in turns):
        return None
    return [(speaker, words or "") for speaker, words in turns]


def _words(turn: dict[str, Any]) -> Any:
    """A turn that has only a speaker is empty. One with other fields may have its text under a name we do not know."""
    return None if len(turn) == 1 else turn["value" if "value" in turn else "content"]
