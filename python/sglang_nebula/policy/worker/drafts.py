"""A target's side of drafting: its asks, the replies, and what happens when one is late.

A *lookahead* (SPECTRE) is asked for beside a verification. It assumes that all proposals will pass, guesses the
target's own token, and drafts on from there.
"""

import math
from collections import defaultdict

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.settings import Policy, round_load
from sglang_nebula.policy.worker.patience import Patience
from sglang_nebula.policy.worker.ready import ReadyQueue
from sglang_nebula.policy.worker.speculation import Speculation
from sglang_nebula.policy.worker.target_request import DRAFTING, READY, SentAsk, TargetRequest
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.leases import DraftRoute
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.routes import Outbox
from sglang_nebula.protocol.stage import DRAFT

_ASKED_BY_ROUTER = 0  # the number of such an ask


class Drafts:
    def __init__(
        self, policy: Policy, speculation: Speculation, queue: ReadyQueue[TargetRequest], counters: Counters
    ) -> None:
        self.awaited: dict[TargetRequest, None] = {}
        self.late_at = math.inf  # no later than the first of their deadlines
        self._policy = policy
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

    def begin_round(self, request: TargetRequest, now: float) -> None:
        """It has no batch in flight. It waits for proposals if it wants any, and is otherwise ready."""
        depth = request.depth_at(len(request.tokens))
        if depth and (ask := self._ask(request, None, depth, now)):
            self._await(request, ask)
        else:
            self._make_ready(request, now)

    def look_ahead(self, request: TargetRequest, now: float) -> None:
        if depth := request.depth_at(len(request.tokens) + len(request.proposals) + 1):
            self._ask(request, request.proposals, depth + 1, now)

    def expect(self, request: TargetRequest, seconds: float, now: float) -> None:
        """The router has asked for it."""
        allowed_s = max((each.allowed_s(seconds) for each in self._patience.values()), default=0.0)
        request.ask = SentAsk(_ASKED_BY_ROUTER, now, now + seconds, now + allowed_s)

    def continue_after(self, request: TargetRequest, accepted: int, now: float) -> None:
        """Its verdict has been committed, or it has joined with its KV in place."""
        if (ask := request.ask) is None:
            self.begin_round(request, now)
        elif ask.num_assumed is not None and accepted < ask.num_assumed:
            self._roll_back(request, ask.num_assumed, now)
        elif ask.reply is None:
            self._await(request, ask)
        elif self._settle(request, ask, *ask.reply, now):
            self._speculation.drafted([request])

    def receive(self, proposals: Proposals, requests: dict[int, TargetRequest], now: float) -> None:
        drafted, asked_at = [], None
        rows = zip(proposals.leases, proposals.numbers, proposals.tokens, proposals.confidences, strict=True)
        for lease, number, tokens, confidences in rows:
            if not ((request := requests.get(lease)) and (ask := request.ask) and ask.number == number):
                continue
            asked_at = ask.asked_at
            if request.state is not DRAFTING:
                ask.reply, ask.expected_at = (tokens, confidences), now
            elif self._settle(request, ask, tokens, confidences, now):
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
                self.begin_round(request, now)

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
        messages: Outbox = list(self._asks.items())
        self._asks.clear()
        return messages

    def _ask(self, request: TargetRequest, assumed: list[int] | None, depth: int, now: float) -> SentAsk | None:
        route = request.route
        if route is None or (patience := self._patience.get(route.worker)) is None:
            return None
        lag, catch_up_s = len(request.tokens) - route.num_kv_tokens, 0.0
        if lag > 2 * self._policy.depth + 2:
            catch_up_s = self._speculation.drafters[route.worker].costs.typical_s(Load(0, 0, lag))
        self._number += 1
        self._send(request, route, assumed or [], depth)
        expected_at, late_at = now + patience.latency_s + catch_up_s, now + patience.allowed_s(catch_up_s)
        request.ask = SentAsk(self._number, now, expected_at, late_at, None if assumed is None else len(assumed))
        return request.ask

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

    def _settle(
        self, request: TargetRequest, ask: SentAsk, tokens: list[int], confidences: list[float], now: float
    ) -> bool:
        """Returns whether the request has got proposals that selection may cut."""
        self.forget(request)
        if ask.num_assumed is not None:
            if len(tokens) < 2 or tokens[0] != request.tokens[-1]:
                self._roll_back(request, ask.num_assumed, now)
                return False
            tokens, confidences = tokens[1:], confidences[1:]
            self._counters.reused_lookaheads += 1
            self._speculation.overlap.settled(ask.num_assumed, reused=True)
        room = max(request.max_length - len(request.tokens) - 1, 0)
        request.proposals, request.confidences = tokens[:room], confidences[:room]
        self._make_ready(request, now)
        return bool(request.confidences)

    def _roll_back(self, request: TargetRequest, num_assumed: int, now: float) -> None:
        request.ask = None
        self._counters.rolled_back_lookaheads += 1
        self._speculation.overlap.settled(num_assumed, reused=False)
        if self._speculation.overlap.steps_plainly:
            self._make_ready(request, now)
        else:
            self.begin_round(request, now)

    def _make_ready(self, request: TargetRequest, now: float) -> None:
        request.state = READY
        self._queue.add(request, now)
