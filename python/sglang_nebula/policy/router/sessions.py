"""SGLang's sessions, in which a request names an earlier one and sends only the tokens that follow it.

The router keeps the tokens, so a turn is an ordinary request to any target, and finds its KV as a cached prefix.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from sglang_nebula.protocol.tokens import Tokens


class Link(NamedTuple):
    """A request's `session_params`."""

    session: str | None
    parent: str | None = None
    offset: int | None = None  # keep only this many of the parent's tokens
    replaces: bool = False  # the parent's later turns
    drops_output: bool = False  # the parent's


@dataclass(eq=False)
class Turn:
    request: int
    prompt: Tokens
    parent: "Turn | None"
    output: Tokens | None = None  # once it has finished


@dataclass
class _Session:
    is_streaming: bool  # each turn follows the last one that succeeded
    timeout_s: float
    used_at: float
    turns: dict[str | None, Turn] = field(default_factory=dict)  # by `rid`


class SessionError(ValueError):
    pass


class Sessions:
    def __init__(self, first_token: int | None) -> None:
        """A tokenizer puts `first_token` before each text, but only a session's first turn should have it."""
        self._first_token = first_token
        self._sessions: dict[str | None, _Session] = {}
        self._running: dict[int, tuple[_Session, Turn]] = {}

    def open(self, name: str, now: float, *, is_streaming: bool, timeout_s: float | None) -> bool:
        is_new = name not in self._sessions
        self._sessions.setdefault(name, _Session(is_streaming, timeout_s or math.inf, now))
        return is_new

    def close(self, name: str) -> None:
        self._sessions.pop(name, None)

    def expire(self, now: float) -> None:
        self._sessions = {name: each for name, each in self._sessions.items() if now - each.used_at <= each.timeout_s}

    def prompt_of(self, link: Link, tokens: Tokens) -> Tokens:
        """The whole of it. Raises SessionError."""
        if (parent := self._parent_of(link)) is not None:
            history = parent.prompt if link.drops_output or parent.output is None else parent.prompt + parent.output
            tokens = history[: link.offset or None] + tokens[bool(tokens and tokens[0] == self._first_token) :]
        if not tokens:
            raise SessionError("The prompt is empty, even with the session's earlier turns.")
        return tokens

    def begin(self, link: Link, rid: str | None, request: int, prompt: Tokens, now: float) -> list[int]:
        """After `prompt_of`. Returns the running requests that this one replaces."""
        session, parent = self._sessions[link.session], self._parent_of(link)
        outdated = [each for each in session.turns.values() if link.replaces and _descends(each, parent)]
        if link.replaces:
            session.turns = {
                name: each for name, each in session.turns.items() if each is parent or each not in outdated
            }
        session.turns[rid] = turn = Turn(request, prompt, None if session.is_streaming else parent)
        session.used_at, self._running[request] = now, (session, turn)
        return [each.request for each in outdated if each.output is None]

    def end(self, request: int, output: Tokens, *, has_failed: bool) -> None:
        if request not in self._running:
            return
        session, turn = self._running.pop(request)
        turn.output = output
        if session.is_streaming:
            session.turns = {name: each for name, each in session.turns.items() if (each is turn) != has_failed}

    def _parent_of(self, link: Link) -> Turn | None:
        if (session := self._sessions.get(link.session)) is None:
            raise SessionError(f"There is no open session {link.session}.")
        if session.is_streaming and (link.offset or link.replaces or link.drops_output):
            raise SessionError("A streaming session takes no offset, replace or drop_previous_output.")
        if session.is_streaming:
            parent = next(reversed(session.turns.values()), None)
        elif link.parent is None:
            return None
        elif (parent := session.turns.get(link.parent)) is None:
            raise SessionError(f"Session {link.session} has no request {link.parent}.")
        if parent and parent.output is None and not link.replaces:
            raise SessionError("The request that this one follows has not finished.")
        return parent


def _descends(turn: Turn | None, ancestor: Turn | None) -> bool:
    """Each turn does from itself, and from None."""
    while turn is not None and turn is not ancestor:
        turn = turn.parent
    return turn is ancestor
