"""A target's side of drafting: its asks, the replies, and what happens when one is late.

A *lookahead* is asked for beside a verification. Its reply is a table with a draft for each of several outcomes.

A *queued* draft is asked for beside a verification too, of the drafter inside the target. It runs behind that
verification on the device, and reads the outcome there. The drafter promises its proposals at once, so the next
verification can be launched behind it in turn.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.settings import Policy, round_load
from sglang_nebula.policy.worker.features import SlotTeller
from sglang_nebula.policy.worker.ngrams import LONG_MATCH, SHORTEST_MATCH, Ngrams
from sglang_nebula.policy.worker.patience import Patience
from sglang_nebula.policy.worker.ready import ReadyQueue
from sglang_nebula.policy.worker.speculation import Speculation
from sglang_nebula.policy.worker.target_request import DRAFTING, READY, SentAsk, TargetRequest
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.leases import DraftRoute
from sglang_nebula.protocol.rounds import Asks, Chain, Lookahead, Proposals
from sglang_nebula.protocol.routes import Outbox
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.tokens import Tokens

_ASKED_BY_ROUTER = 0  # the number of such an ask
_NO_DRAFT = [Chain(0, 0, [], [])]  # a reply after which the request takes a plain step


class Drafts:
    def __init__(
        self, policy: Policy, speculation: Speculation, queue: ReadyQueue[TargetRequest], counters: Counters
    ) -> None:
        self.awaited: dict[TargetRequest, None] = {}
        self.late_at = math.inf  # no later than the first of their deadlines
        self.slot_teller: SlotTeller | None = None  # for a head
        self._policy = policy
        self._ngrams = Ngrams() if policy.looks_up else None
        self._speculation = speculation
        self._queue = queue
        self._counters = counters
        self._patience: dict[str, Patience] = {}
        self._on_this_device: set[str] = set()
        self._asks: defaultdict[str, Asks] = defaultdict(Asks)
        self._number = _ASKED_BY_ROUTER + 1

    def set_drafters(self) -> None:
        drafters, devices = self._speculation.drafters, set(self._speculation.own.spec.devices)
        self._on_this_device = {name for name, each in drafters.items() if devices.intersection(each.spec.devices)}
        load = round_load(DRAFT, 1, self._policy.depth)
        self._patience = {
            name: self._patience.get(name) or Patience(self._counters, each.costs.compute_s(load))
            for name, each in drafters.items()
        }

    @property
    def needs_this_device(self) -> bool:
        """Whether a drafter that shares the device is at work for us. Two passes at once would slow both."""
        sharing = self._on_this_device
        return bool(sharing) and any(each.route and each.route.worker in sharing for each in self.awaited)

    def is_available(self, request: TargetRequest, now: float) -> bool:
        if self._policy.regroups_every_round:
            return bool(self._patience)
        patience = self._patience.get(request.route.worker) if request.route else None
        return patience is not None and now >= patience.paused_until

    def prepare(self, request: TargetRequest) -> None:
        """Have its drafter compute the prompt's KV while the target does."""
        route = request.route
        if route and route.num_kv_tokens < len(request.tokens) - 1 and route.worker not in self._on_this_device:
            self._send(request, route, [], 0)

    def begin_rounds(self, requests: Iterable[TargetRequest], now: float) -> None:
        """They have no batch in flight. Each waits for proposals if it wants any, and is otherwise ready."""
        usual_lag, awaited, expected = 2 * self._policy.depth + 2, self.awaited, self._queue.expected
        rows: list[tuple[int, ...]] = []
        told: list[Tokens] = []
        drafter, shared = "", None
        for request in requests:
            tokens, route = request.tokens, request.route
            length = len(tokens)
            if not (route and (depth := request.depth_at(length)) and route.worker in self._patience):
                self._make_ready(request, now)
                continue
            if self._ngrams and self._look_up(request, LONG_MATCH):
                self._make_ready(request, now)
                continue
            if length - route.num_kv_tokens > usual_lag or route.num_told_tokens > length:
                self._await(request, self._ask(request, route, None, depth, now))
                continue
            if route.worker != drafter or shared is None:
                self._add_rows(drafter, rows, told)
                drafter, rows, told, shared = route.worker, [], [], self._new_ask(route.worker, 0.0, now)
                self.late_at = min(self.late_at, shared.late_at)
            start = route.num_told_tokens
            rows.append((route.lease, request.lease, shared.number, start, length - start, 0, depth))
            told.append(tokens[start:])
            route.num_told_tokens = route.num_kv_tokens = length
            request.state, request.ask = DRAFTING, shared
            awaited[request], expected[request] = None, shared.expected_at
        self._add_rows(drafter, rows, told)

    def look_ahead(self, request: TargetRequest, now: float) -> None:
        route, depth = request.route, request.depth_at(len(request.tokens) + len(request.proposals) + 1)
        if depth and route and route.worker in self._patience and not request.has_promised_proposals:
            ask = self._ask(request, route, request.proposals, depth, now)
            lookahead = Lookahead(self._speculation.plan.fan_out, self._speculation.chances(request))
            self._asks[route.worker].lookaheads[ask.number] = lookahead

    def ask_queued(self, request: TargetRequest, route: DraftRoute, now: float) -> int | None:
        """Returns the ask's number. If the drafter promises nothing, the request's next step is a plain one."""
        length = len(request.tokens) + 1
        if not (depth := request.depth_at(length)) or length + len(request.proposals) >= request.max_draft_length:
            return None
        self._number += 1
        request.ask = SentAsk(self._number, now, now, math.inf, reply=_NO_DRAFT)
        request.queued_number = self._number
        self._send(request, route, request.proposals, depth)
        return self._number

    def expect(self, request: TargetRequest, seconds: float, now: float) -> None:
        """The router has asked for it."""
        allowed_s = max((each.allowed_s(seconds) for each in self._patience.values()), default=0.0)
        request.ask = SentAsk(_ASKED_BY_ROUTER, now, now + seconds, now + allowed_s)

    def continue_after(
        self, requests: list[TargetRequest], counts: list[int], now: float, *, after_prefill: bool = False
    ) -> None:
        """Their verdicts have been committed, with `counts` accepted, or they have joined with their KV in place."""
        unasked, drafted = [], []
        for request, accepted in zip(requests, counts, strict=True):
            if (ask := request.ask) is None:
                unasked.append(request)
                continue
            ask.accepted = accepted
            if ask.reply is None:
                self._await(request, ask)
            elif self._settle(request, ask, ask.reply, now):
                drafted.append(request)
        # Where the others' drafts are made already, and on this device, a draft for these alone would hold all up.
        others = self._queue.ready if unasked and self._on_this_device else ()
        if any(each.has_promised_proposals or (after_prefill and each.proposals) for each in others):
            for request in unasked:
                self._make_ready(request, now)
        else:
            self.begin_rounds(unasked, now)
        self._speculation.drafted(drafted)

    def pick(self, request: TargetRequest, ask: SentAsk, table: list[Chain]) -> bool:
        """Give the request the draft for its last outcome, if the table has one."""
        self.forget(request)
        chain: Chain | None = table[0] if table else None
        if ask.num_assumed is not None:
            outcome = ask.accepted, request.tokens[-1]
            chain = next((each for each in table if (each.accepted, each.guess) == outcome), None)
            self._speculation.picked(request, ask.num_assumed, is_hit=chain is not None)
        if chain:
            room = max(request.max_length - len(request.tokens) - 1, 0)
            request.proposals, request.confidences = chain.tokens[:room], chain.confidences[:room]
            request.is_drafted_ahead = ask.num_assumed is not None
        return chain is not None

    def receive(self, proposals: Proposals, requests: dict[int, TargetRequest], now: float) -> None:
        drafted, asked_at, queue = [], None, self._queue
        rows = zip(proposals.leases, proposals.numbers, proposals.tokens, proposals.confidences, strict=True)
        for lease, number, tokens, confidences in rows:
            if (request := requests.get(lease)) is None:
                continue
            if number == request.queued_number and request.has_promised_proposals:
                count = len(request.proposals)
                request.proposals, request.confidences = tokens[:count], confidences[:count]
            if not ((ask := request.ask) and ask.number == number):
                continue
            asked_at, fits = ask.asked_at, len(request.tokens) + len(tokens) < request.max_length
            if request.state is DRAFTING and ask.num_assumed is None and fits:
                request.state, request.ask, request.proposals, request.confidences = READY, None, tokens, confidences
                del self.awaited[request]
                queue.add(request, now)
                if confidences:
                    drafted.append(request)
                continue
            table = [Chain(0, 0, tokens, confidences)] if ask.num_assumed is None else proposals.tables.get(lease, [])
            if request.state is not DRAFTING:
                ask.reply, ask.expected_at = table, now
            elif self._settle(request, ask, table, now):
                drafted.append(request)
        self._speculation.drafted(drafted)
        if (drafter := self._speculation.drafters.get(proposals.drafter)) and proposals.load:
            drafter.costs.observe_compute(proposals.load, proposals.seconds)
            if asked_at is not None:
                self._patience[proposals.drafter].replied(now - asked_at)

    def reroute(self, request: TargetRequest, route: DraftRoute | None, now: float) -> None:
        request.route, request.review_at_length = route, 0
        if request.ask and request.ask.reply is None:
            self.forget(request)
            if request.state is DRAFTING:
                self.begin_rounds([request], now)

    def expire(self, now: float) -> None:
        """Let each request whose draft is late take a plain step."""
        if now < self.late_at:
            return
        late = [each for each in self.awaited if each.ask and each.ask.late_at <= now]
        for drafter in dict.fromkeys(each.route.worker for each in late if each.route):
            if patience := self._patience.get(drafter):
                patience.missed(now)
        for request in late:
            self.forget(request)
            self._make_ready(request, now)
        self._counters.late_drafts += len(late)
        self.late_at = min((each.ask.late_at for each in self.awaited if each.ask), default=math.inf)

    def forget(self, request: TargetRequest) -> None:
        request.ask = None
        self.awaited.pop(request, None)

    def take(self) -> Outbox:
        if not self._asks:
            return []
        for asks in self._asks.values() if self.slot_teller else ():
            assert self.slot_teller
            self.slot_teller.add_to(asks)
        messages: Outbox = list(self._asks.items())
        self._asks.clear()
        return messages

    def _new_ask(self, drafter: str, catch_up_s: float, now: float) -> SentAsk:
        self._number += 1
        patience = self._patience[drafter]
        return SentAsk(self._number, now, now + patience.latency_s + catch_up_s, now + patience.allowed_s(catch_up_s))

    def _ask(
        self, request: TargetRequest, route: DraftRoute, assumed: list[int] | None, depth: int, now: float
    ) -> SentAsk:
        lag, catch_up_s = len(request.tokens) - route.num_kv_tokens, 0.0
        if lag > 2 * self._policy.depth + 2:
            catch_up_s = self._speculation.drafters[route.worker].costs.typical_s(Load(0, 0, lag))
        ask = request.ask = self._new_ask(route.worker, catch_up_s, now)
        ask.num_assumed = None if assumed is None else len(assumed)
        self._send(request, route, assumed or [], depth)
        return ask

    def _add_rows(self, drafter: str, rows: list[tuple[int, ...]], tokens: list[Tokens]) -> None:
        if rows:
            self._asks[drafter].add_rows(rows, tokens)

    def _send(self, request: TargetRequest, route: DraftRoute, assumed: list[int], depth: int) -> None:
        start = min(route.num_told_tokens, len(request.tokens))
        tokens = request.tokens[start:]
        tokens.extend(assumed)
        self._asks[route.worker].add(route.lease, request.lease, self._number, start, tokens, len(assumed), depth)
        route.num_told_tokens = len(request.tokens)
        if depth:
            route.num_kv_tokens = len(request.tokens)

    def _await(self, request: TargetRequest, ask: SentAsk) -> None:
        request.state = DRAFTING
        self.awaited[request] = None
        self._queue.expected[request] = ask.expected_at
        if ask.late_at < self.late_at:
            self.late_at = ask.late_at

    def _settle(self, request: TargetRequest, ask: SentAsk, table: list[Chain], now: float) -> bool:
        """Returns whether the request has got proposals that selection may cut."""
        has_draft = self.pick(request, ask, table)
        if self._ngrams:
            has_draft |= self._look_up(request, LONG_MATCH if has_draft else SHORTEST_MATCH)
        if has_draft or self._speculation.plan.steps_plainly:
            self._make_ready(request, now)
        else:
            self.begin_rounds([request], now)
        return bool(request.confidences)

    def _look_up(self, request: TargetRequest, least: int) -> bool:
        """Propose what followed an earlier match in the request's own tokens, if one is so long."""
        assert self._ngrams
        match = self._ngrams.find(request, request.depth_at(len(request.tokens)), least=least)
        if match.tokens:
            request.proposals, request.is_drafted_ahead = match.tokens, False
            request.confidences = match.confidences if self._policy.selective else []
            self._counters.looked_up_rounds += 1
        return bool(match.tokens)

    def _make_ready(self, request: TargetRequest, now: float) -> None:
        request.state = READY
        self._queue.add(request, now)
