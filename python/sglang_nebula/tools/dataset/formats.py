"""From a JSON value in any of the known formats to a Record. Whatever is left out is counted."""

import json
import math
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from sglang_nebula.tools.dataset.records import TRACE_BLOCK_TOKENS, DatasetError, Record, Trace, Turn

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "customer", "client", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "agent", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MOST_TOKENS = 1 << 24
_UNIX_SECONDS = 1e9, 1e10  # as milliseconds from the start of a trace, these would be weeks


class Parser:
    def __init__(self, place: str, left_out: Counter[str]) -> None:
        self._place, self._left_out = place, left_out

    def parse(self, value: object) -> Record | None:
        """None if it holds no request."""
        fields = {"prompt": value} if isinstance(value, str) else value
        if not isinstance(fields, dict):
            raise self._error("a record must be an object or a string")
        is_raw = str(fields.get("url")).endswith("/v1/completions")
        if "url" in fields and "body" in fields and not str(fields["url"]).endswith("/completions"):
            raise self._error(f"{fields['url']} is neither /v1/chat/completions nor /v1/completions")
        fields = fields | fields["body"] if isinstance(fields.get("body"), dict) else fields
        known: dict[str, Any] = {
            "place": self._place,
            "sent_at": self._time(fields.get("timestamp")),
            "new_tokens": self._count(fields, "output_length"),
            "max_new_tokens": self._count(fields, "max_completion_tokens") or self._count(fields, "max_tokens"),
        }
        if (turns := self._turns(fields)) is None:
            return self._traced(fields, known)
        asked = [index for index, turn in enumerate(turns) if turn.role in ("user", "tool")]
        if not asked:
            self._left_out["records in which the user says nothing"] += 1
            return None
        turns, later = turns[: asked[-1] + 1], turns[asked[-1] + 1 :]
        turns += [turn for turn in later if turn.role == "system"]
        reply = "\n\n".join(turn.content for turn in later if turn.role == "assistant") or None
        tools = fields.get("tools") or fields.get("functions")
        self._left_out["definitions of tools that are not a list"] += bool(tools) and not isinstance(tools, list)
        self._left_out['further replies that "n" asks for'] += (
            max(fields["n"] - 1, 0) if type(fields.get("n")) is int else 0
        )
        defined = json.dumps(tools) if tools and isinstance(tools, list) else ""
        return Record(turns=tuple(turns), reply=reply, tools=defined, is_raw=is_raw, **known)

    def _traced(self, fields: dict[str, Any], known: dict[str, Any]) -> Record | None:
        if (length := self._count(fields, "input_length")) is None:
            names = '"messages", "conversations", "turns", "prompt", "body" or "input_length"'
            raise self._error(f"the record that starts there has none of {names}")
        hashes = fields.get("hash_ids") or []
        if not (isinstance(hashes, list) and all(type(each) is int for each in hashes)):
            raise self._error('"hash_ids" must be a list of whole numbers')
        if len(hashes) > length // TRACE_BLOCK_TOKENS + 1:
            raise self._error(
                f'it has {len(hashes)} "hash_ids" for {length} tokens; Mooncake has one for every {TRACE_BLOCK_TOKENS}'
            )
        if not length or known["new_tokens"] == 0:
            self._left_out["records with a length of 0"] += 1
            return None
        return Record(trace=Trace(length, tuple(hashes)), **known)

    def _turns(self, fields: dict[str, Any]) -> list[Turn] | None:
        """Those that say something. None if the record has no text."""
        if name := next((each for each in ("messages", "conversations", "conversation") if each in fields), None):
            turns = [self._turn(each) for each in self._list(fields, name)]
        elif "turns" in fields:
            questions = [text for each in self._list(fields, "turns") if (text := self._text(each)).strip()]
            self._left_out["follow-up questions, as the file lacks the replies before them"] += len(questions[1:])
            turns = [Turn("user", each) for each in questions[:1]]
        elif "prompt" in fields:
            prompt, reply = fields["prompt"], fields.get("completion", fields.get("response"))
            is_chat = isinstance(prompt, list) and all(isinstance(each, dict) and "role" in each for each in prompt)
            turns = list(map(self._turn, prompt)) if is_chat else [Turn("user", self._text(prompt))]
            turns += [Turn("assistant", self._text(reply))] if isinstance(reply, str) else []
        else:
            return None
        system = Turn("system", self._text(fields.get("system", fields.get("system_prompt"))))
        return [turn for turn in (system, *turns) if turn.content.strip()]

    def _turn(self, turn: object) -> Turn:
        if not (isinstance(turn, dict) and isinstance(speaker := turn.get("from", turn.get("role")), str)):
            raise self._error('a turn needs a "role", or ShareGPT\'s "from"')
        if (role := _ROLES.get(speaker.strip().lower())) is None:
            raise self._error(f'the speaker "{speaker}" is unknown: call it {", ".join(_SPEAKERS)}')
        name = next((each for each in ("value", "content", "text") if each in turn), None)
        calls = turn.get("tool_calls") or turn.get("function_call")
        if not (name or calls or len(turn) == 1):
            raise self._error('a turn needs a "content", or ShareGPT\'s "value"')
        text = self._text(turn.get(name)) + (json.dumps(calls, ensure_ascii=False) if calls else "")
        # As models that think write it. Their templates take it out of earlier turns.
        thought = self._text(turn.get("reasoning_content"))
        return Turn(role, f"<think>\n{thought}\n</think>\n\n{text}" if thought else text)

    def _text(self, content: object) -> str:
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            texts = [part.get("text") for part in content if part.get("type", "text") in _TEXT_PARTS]
            self._left_out["images and other parts that are not text"] += len(content) - len(texts)
            return "\n".join(map(self._text, texts))
        if not isinstance(content, str | None):
            raise self._error(f"expected text, not {json.dumps(content)[:40]}")
        return (content or "").encode(errors="replace").decode()  # JSON allows half of a surrogate pair

    def _list(self, fields: dict[str, Any], name: str) -> list[Any]:
        if not isinstance(values := fields[name], list):
            raise self._error(f'"{name}" must be a list')
        return values

    def _count(self, fields: dict[str, Any], name: str) -> int | None:
        if (value := fields.get(name)) is None:
            return None
        if type(value) not in (int, float) or not 0 <= value <= _MOST_TOKENS or value % 1:
            raise self._error(f'"{name}" must be a whole number from 0 to {_MOST_TOKENS:,}, not {json.dumps(value)}')
        return int(value)

    def _time(self, value: object) -> float | None:
        """Milliseconds, as Mooncake has them, Unix time, or ISO 8601."""
        if value is None:
            return None
        try:
            if isinstance(value, int | float) and math.isfinite(value):
                return value if _UNIX_SECONDS[0] <= value < _UNIX_SECONDS[1] else value / 1e3
            time = datetime.fromisoformat(str(value))
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            self._left_out["timestamps that are neither a number nor an ISO 8601 time"] += 1
            return None

    def _error(self, cause: str) -> DatasetError:
        return DatasetError(f"{self._place}: {cause}")
