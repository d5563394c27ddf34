"""Prompts from ShareGPT and Spec-Bench files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sglang_nebula.sweep.errors import SweepError

_USERS = ("human", "user")
_NEXT_VALUE = re.compile(r"\S")


class Exchange(NamedTuple):
    prompt: str
    reply: str | None


def read_exchanges(path: Path) -> list[Exchange]:
    """The first thing that the user says in each record, without repeats. Some ShareGPT records have none."""
    try:
        data = path.read_bytes()
        records = list(_records(data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise SweepError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise SweepError(f"{path} is neither JSON nor JSON Lines: {error}") from error
    replies_by_prompt: dict[str, str | None] = {}
    for number, record in enumerate(records, 1):
        try:
            turns = _turns(record)
        except (KeyError, TypeError, AttributeError) as error:
            raise SweepError(
                f'record {number} of {path} has neither ShareGPT\'s "conversations" nor Spec-Bench\'s "turns" of text'
            ) from error
        if (
            first := next((at for at, (is_user, text) in enumerate(turns) if is_user and text.strip()), None)
        ) is not None:
            replies = [text for is_user, text in turns[first + 1 : first + 2] if not is_user]
            replies_by_prompt.setdefault(turns[first][1], replies[0] if replies else None)
    if not replies_by_prompt:
        raise SweepError(f"{path} has no prompts")
    return [Exchange(*each) for each in replies_by_prompt.items()]


def write_sharegpt(exchanges: list[Exchange], path: Path) -> None:
    """As SGLang reads it. It wants a reply even where it is told how many tokens to ask for."""
    records = [{"conversations": [{"value": prompt}, {"value": reply or ""}]} for prompt, reply in exchanges]
    path.write_text(json.dumps(records))


def _records(text: str) -> Iterator[object]:
    """Of an array, or of one value after another."""
    decoder, position = json.JSONDecoder(), 0
    while start := _NEXT_VALUE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]


def _turns(record: object) -> list[tuple[bool, str]]:
    """Whether the user speaks, and the text."""
    if not isinstance(record, dict):
        raise TypeError
    if isinstance(record.get("turns"), list):
        turns = [(True, text) for text in record["turns"]]
    else:
        turns = [
            (turn.get("from", turn.get("role")).strip().lower() in _USERS, turn.get("value", turn.get("content")))
            for turn in record["conversations" if "conversations" in record else "conversation"]
        ]
    if not all(isinstance(text, str) for _, text in turns):
        raise TypeError
    return turns
