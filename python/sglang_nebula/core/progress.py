"""The progress path: moves members of prepared batches toward running, and never plans."""

from collections.abc import Sequence

from sglang_nebula.core.messages import Span, Work
from sglang_nebula.core.outbox import Outbox
from sglang_nebula.core.pages import ABANDONED, CLAIMED, EMPTY, VALID, WRITING, PageLedger
from sglang_nebula.core.request import Ticket
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET


class Progress:
    """Sends each ticket its RESTORE once the host has the KV, then its INPUT once the predecessor is done."""

    def __init__(self, pages: PageLedger, policy: Policy, outbox: Outbox) -> None:
        self._pages = pages
        self._policy = policy
        self._outbox = outbox
        self._due: list[Ticket] = []
        self._awaiting_host: dict[Ticket, None] = {}

    def revisit(self, *tickets: Ticket) -> None:
        self._due += tickets

    def advance(self) -> None:
        due, self._due = self._due, []
        for ticket in due:
            if ticket.dropped or ticket.write_back is not None:
                continue
            if ticket.restore is None and not self._send_restore(ticket):
                self._awaiting_host[ticket] = None
                continue
            request, worker = ticket.request, ticket.batch.worker
            if ticket.ends_turn and (request.in_flight or request.turn is not worker.stage):
                continue
            # INPUT would start it on a busy device.
            if not (worker.neighbours and any(each.running for each in worker.neighbours)):
                self._send_input(ticket)

    def computed(self, ticket: Ticket, claim: Span, end: int) -> None:
        """The worker is writing back the positions before `end`. Give up the claim on the rest."""
        stage, kept = ticket.batch.worker.stage, end - claim.start if end > claim.start else 0
        ticket.written = claim.pages[:kept]
        self._pages.mark(stage, ticket.written, WRITING)
        if kept < len(claim.pages):
            self._pages.mark(stage, claim.pages[kept:], EMPTY)

    def abandon(self, ticket: Ticket) -> None:
        """The ticket's worker is fenced. Until it is dead, its copies may go on."""
        worker = ticket.batch.worker
        if ticket.write_back and ticket.batch in (worker.prepared, worker.running):
            ticket.written = ticket.write_back.pages
        self._pages.mark(worker.stage, ticket.written, ABANDONED)
        ticket.dropped = True
        self._wake_waiters()

    def written(self, ticket: Ticket, state: int = VALID) -> None:
        """The ticket's copies are over, and have left its pages in `state`."""
        request, stage = ticket.request, ticket.batch.worker.stage
        if ticket.written:
            self._pages.mark(stage, ticket.written, state)
        if not request.removed and (lane := ticket.lane).on_host < len(lane.pages):
            lane.on_host = self._pages.reach(stage, lane.pages, lane.on_host, len(lane.pages), VALID)
        request.pinned_pages -= ticket.pinned_pages
        if request.removed:
            self._pages.num_lingering -= ticket.pinned_pages
        if self._awaiting_host:
            self._wake_waiters()

    def _pin(self, ticket: Ticket, pages: Sequence[int]) -> None:
        ticket.batch.pins.pages.append(pages)
        ticket.pinned_pages += len(pages)
        ticket.request.pinned_pages += len(pages)

    def _wake_waiters(self) -> None:
        self._due += self._awaiting_host
        self._awaiting_host.clear()

    def _send_restore(self, ticket: Ticket) -> bool:
        request, stage, resident = ticket.request, ticket.batch.worker.stage, ticket.resident
        pages, start, planned = ticket.lane.pages, resident.valid, ticket.step.start
        end = planned if planned > start else start
        if start < planned and ticket.lane.on_host < planned:
            end = self._pages.reach(stage, pages, max(start, ticket.lane.on_host), planned, VALID)
            # Wait only for a copy in flight, which ends or is abandoned. Any other gap is recomputed.
            if end < planned and self._pages.state(stage, pages[end]) == WRITING:
                return False
        ticket.restore = Span(request.epoch, start, pages[start:end])
        if end > start:
            self._pin(ticket, ticket.restore.pages)
            self._outbox.restores[ticket.batch].append(ticket.restore)
            resident.valid = end
        return True

    def _send_input(self, ticket: Ticket) -> None:
        request, stage, resident = ticket.request, ticket.batch.worker.stage, ticket.resident
        lane, chunk_end = ticket.lane, ticket.step.chunk_end
        length, pages = len(lane.tokens), lane.pages
        end = ticket.end = chunk_end or length
        proposals = request.proposals if stage is TARGET and not chunk_end else []
        trusted, assumed = resident.valid, None
        if ticket.step.looks_ahead:
            assumed = request.proposals
            depth = 1 + request.depth_at(len(request.tokens) + len(assumed) + 1, self._policy)
            # Their drafter has the KV of all proposals but the last, which is computed for its logits anyway.
            reach = end + len(assumed) - 1
            trusted = reach if resident is request.proposer and trusted == end else min(trusted, reach)
        else:
            depth = request.depth_at(len(request.tokens), self._policy) if stage is DRAFT and not chunk_end else 0
        ticket.depth = depth + len(proposals)

        write_end = end + len(proposals)
        if len(pages) < write_end:
            raise RuntimeError(f"epoch {request.epoch} has {len(pages)} host pages of {write_end}")
        # Whatever is recomputed is offered again, which fills a gap left by a writer that was dropped.
        write_start, claimed = lane.on_host, []
        if write_start < write_end:
            offer_from = max(min(lane.offered, resident.valid), write_start)
            write_start = self._pages.reach(stage, pages, offer_from, write_end, CLAIMED)
            claimed = self._pages.claim(stage, pages[write_start:write_end])
            self._pin(ticket, claimed)
        ticket.write_back = Span(request.epoch, write_start, claimed)

        new_tokens = lane.tokens[resident.known_tokens :]
        self._outbox.inputs[ticket.batch].append(
            Work(request.epoch, new_tokens, trusted, end, depth, proposals, ticket.write_back, assumed=assumed)
        )
        resident.known_tokens = length
        resident.valid = lane.offered = end
        if end > lane.computed:
            lane.computed = end
