"""A dataset's file: JSON, JSON Lines, or a prompt on each line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sglang_nebula.tools.dataset.formats import Parser
from sglang_nebula.tools.dataset.records import DatasetError, Record

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a BOM each
_JSON = (".json", ".jsonl", ".ndjson")
_UNSUPPORTED = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".yaml", ".yml", ".gz", ".zip")


@dataclass(frozen=True)
class Dataset:
    path: Path
    records: list[Record]
    left_out: Counter[str]

    @property
    def notes(self) -> list[str]:
        return [f"{self.path}: left out {what}: {count:,}" for what, count in self.left_out.items() if count]

    def busiest(self, count: int) -> "Dataset":
        """So many successive requests that came in the shortest time. Without times, all."""
        if len(self.records) <= count or any(each.sent_at is None for each in self.records):
            return self
        records = sorted(self.records, key=lambda each: each.sent_at or 0.0)
        times = [each.sent_at or 0.0 for each in records]
        first = min(range(len(times) - count + 1), key=lambda at: times[at + count - 1] - times[at])
        return Dataset(self.path, records[first : first + count], self.left_out)

    def without_repeats(self) -> "Dataset":
        """Records of a trace are all kept, since even equal ones may stand for different texts."""
        firsts: dict[object, Record] = {}
        for record in self.records:
            firsts.setdefault(object() if record.trace else (record.turns, record.tools), record)
        repeats = Counter({"repeats of an earlier prompt": len(self.records) - len(firsts)})
        return Dataset(self.path, list(firsts.values()), self.left_out + repeats)


def read_dataset(path: Path) -> Dataset:
    """A request for each record: its last question, with all that was said before."""
    if (suffix := path.suffix.lower()) in _UNSUPPORTED:
        raise DatasetError(f"{path} is a {suffix} file: save it as JSON Lines, or as text with a prompt on each line")
    text, left_out = _read_text(path), Counter[str]()
    is_json = suffix in _JSON or (suffix != ".txt" and text.startswith(("{", "["), _after_space(text, 0)))
    try:
        values = _json_values(text) if is_json else _lines(text)
        records = [Parser(f"line {line} of {path}", left_out).parse(value) for line, value in values]
    except (json.JSONDecodeError, RecursionError) as error:
        hint = "" if suffix in _JSON else "; if it has a prompt on each line, name it .txt"
        raise DatasetError(f"{path} is neither JSON nor JSON Lines: {error}{hint}") from error
    if not any(records):
        raise DatasetError(f"{path} has no prompts")
    return Dataset(path, list(filter(None, records)), left_out)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DatasetError(f"line {line} of {path} is not valid {error.encoding}: save it as UTF-8") from error


def _lines(text: str) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if prompt := line.lstrip("\ufeff").strip():
            yield number, prompt


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space
    return space.end()


def _json_values(text: str) -> Iterator[tuple[int, object]]:
    """Of an array, or of one value after another, each with the line on which it starts."""
    decoder = json.JSONDecoder()
    position, in_array, line, counted = _after_space(text, 0), False, 1, 0
    while position < len(text) or in_array:
        if text.startswith("]" if in_array else "[", position):
            position, in_array = _after_space(text, position + 1), not in_array
            continue
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A record that is cut short fails only where the next one starts.
            if line < error.lineno:
                raise json.JSONDecodeError(f"in the record from line {line}, {error.msg}", text, error.pos) from None
            raise
        yield line, value
        position = _after_space(text, end)
        if in_array and text.startswith(",", position):
            position = _after_space(text, position + 1)
        elif in_array and not text.startswith("]", position):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
