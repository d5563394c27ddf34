"""A drafter's work beside a verification, and what becomes of it.

A *lookahead* assumes that all proposals will pass, guesses the target's own token, and drafts on from there. It is
settled once both it and the verdict are in, or sooner if the verdict alone rules it out.
"""

from sglang_nebula.protocol.counters import Counters
from sglang_nebula.core.messages import Outcome
from sglang_nebula.core.outbox import Outbox
from sglang_nebula.policy.worker.overlap import OverlapControl
from sglang_nebula.core.request import Lookahead, Request
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import TARGET


class Lookaheads:
    def __init__(self, policy: Policy, control: OverlapControl, outbox: Outbox, counters: Counters) -> None:
        self._policy = policy
        self._control = control
        self._outbox = outbox
        self._counters = counters

    def judged(self, request: Request, ahead: Lookahead, accepted: int) -> None:
        """The verdict has been committed."""
        ticket = ahead.ticket
        if ticket.write_back is None:
            request.lookahead = None
            self._outbox.drop(ticket)  # an ordinary draft can be planned as quickly
            return
        ahead.is_judged = True
        ticket.resident.valid = ticket.end + accepted  # this truncates the KV of all that was wrongly assumed
        if accepted < ahead.assumed or request.turn is TARGET:
            self._settle(request, ahead, None)
        elif ahead.outcome:
            self._settle(request, ahead, ahead.outcome)
        else:
            request.in_flight = ticket  # it stands for the drafter's turn

    def drafted(self, request: Request, ahead: Lookahead, outcome: Outcome) -> None:
        ahead.outcome = outcome
        if ahead.is_judged:
            self._settle(request, ahead, outcome)

    def _settle(self, request: Request, ahead: Lookahead, outcome: Outcome | None) -> None:
        request.lookahead = request.in_flight = None
        if outcome is not None and len(outcome.tokens) > 1 and outcome.tokens[0] == request.tokens[-1]:
            kept = slice(1, 1 + request.depth_at(len(request.tokens), self._policy))
            request.propose(outcome.tokens[kept], outcome.confidences[kept], ahead.ticket.resident)
            ahead.ticket.resident.valid = len(ahead.ticket.lane.tokens)
            self._counters.reused_lookaheads += 1
        else:
            request.turn = TARGET if self._control.steps_plainly else request.turn
            self._counters.rolled_back_lookaheads += 1
        self._control.settled(ahead.assumed, reused=request.proposer is not None)
