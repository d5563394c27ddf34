"""Decides which requests' grammars are ready for a step, and which have cost too much.

Ranks must decide alike, so the first rank's clock decides. The others wait only for work that it has seen end.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from http import HTTPStatus

from sglang_nebula.compat.reply import Agree, Outcome, Reply
from sglang_nebula.protocol.leases import Abort
from sglang_nebula.sampling.grammar import ThreadedGrammar

TOKEN_BUDGET_S = 1.0  # of CPU time, for one token of a grammar
# The same for all tokens of a round of SGLang's own drafters, in which no request can be left out.
ROUND_BUDGET_S = 0.25
_PATIENCE_S = 0.02  # for which a batch waits for masks, before it goes without their requests


class Grammars:
    def __init__(self, agree: Agree, *, is_first_rank: bool) -> None:
        self._agree, self._is_first_rank = agree, is_first_rank

    def prepare(self, chains: Mapping[Reply, Sequence[int]]) -> dict[Reply, Abort | None]:
        """Returns those whose masks are not ready: with None if they may yet be."""
        grammars: list[ThreadedGrammar] = [reply.grammar for reply in chains]
        begun = [reply.grammar for reply, chain in chains.items() if reply.grammar.begin(chain)]
        wait([each.job for each in begun if each.last_seconds < _PATIENCE_S], _PATIENCE_S)
        unready = {}
        for reply, outcome in zip(chains, self._agree([_outcome(each) for each in grammars]), strict=True):
            if outcome is True:
                reply.grammar.finish()
                continue
            unready[reply] = _failure(reply, outcome) if outcome else None
            if (
                self._is_first_rank and reply.grammar.seconds()[0] > _PATIENCE_S
            ):  # the others may have to wait for theirs
                reply.grammar.demote()
        return unready

    def masks_now(self, reply: Reply, proposals: list[int]) -> list[bytes]:
        """It waits for them. If they fail, there are none, and the reply ends at its next token."""
        grammar: ThreadedGrammar = reply.grammar
        if reply.to_finish or reply.is_finished:
            return []
        grammar.begin(proposals)
        assert grammar.job
        while not grammar.job.done() and grammar.seconds()[0] < ROUND_BUDGET_S:
            wait([grammar.job], _PATIENCE_S)
        (outcome,) = self._agree([_outcome(grammar) or _too_slow(ROUND_BUDGET_S, "a round")])
        if outcome is not True:
            reply.fail_at_next_token(_failure(reply, outcome))
            return []
        grammar.finish()
        return grammar.masks(proposals)


def _outcome(grammar: ThreadedGrammar) -> Outcome:
    assert grammar.job
    if not grammar.job.done():
        return grammar.seconds()[1] > TOKEN_BUDGET_S and _too_slow(TOKEN_BUDGET_S, "one token")
    error = grammar.job.exception()
    return True if error is None else str(error).partition("\n")[0] or type(error).__name__


def _too_slow(budget_s: float, work: str) -> str:
    return f"it took more than the limit of {budget_s:g} s of CPU time for {work}. Make it less ambiguous"


def _failure(reply: Reply, reason: Outcome) -> Abort:
    return Abort(f"The {reply.grammar_field} of this request cannot be followed: {reason}.", HTTPStatus.BAD_REQUEST)
