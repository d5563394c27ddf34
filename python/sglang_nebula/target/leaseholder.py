"""What every worker that answers requests does with its leases, however it runs its batches."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from sglang_nebula.compat.reply import ClientKey, Outcome, Reply
from sglang_nebula.compat.scheduler import Prefill, TargetScheduler
from sglang_nebula.policy.forecast import Forecast
from sglang_nebula.policy.labels import Labeller
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.target import TargetPolicy
from sglang_nebula.policy.worker.target_request import CLOSED, TargetRequest
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import Abort, AddBlocks, End, Grant, Reroute, Revoke
from sglang_nebula.protocol.rounds import Proposals
from sglang_nebula.protocol.routes import RELAY, ROUTER, ToWorker
from sglang_nebula.protocol.streams import Output
from sglang_nebula.protocol.workers import Call, Configure, Flush, Ready
from sglang_nebula.target.grammars import Grammars
from sglang_nebula.target.lengths import Lengths
from sglang_nebula.worker.mailbox import Mailbox

_GRAMMAR_POLL_S = 0.002  # a grammar is compiled and followed on threads that ring no socket
# Replies that are not streamed go to the relay together, at this interval. It bounds what a failover computes again.
_UNSTREAMED_S = 1.0
_GAUGES_S = 0.05


class Leaseholder(ABC):
    def __init__(
        self,
        scheduler: TargetScheduler,
        mailbox: Mailbox,
        spec: Ready,
        usage: Usage,
        policy: Policy,
        forecast: Forecast,
        *,
        is_first_rank: bool,
    ) -> None:
        self.policy = TargetPolicy(policy, spec, usage)
        self._scheduler, self._mailbox, self._spec, self._usage = scheduler, mailbox, spec, usage
        self._lengths = Lengths(scheduler, spec, forecast, usage.counters) if policy.length_aware else None
        self._labeller, self._grammars = Labeller(), Grammars(self._agree, is_first_rank=is_first_rank)
        self._constrained: set[Reply] = set()  # those with a grammar
        self._unmasked: list[Reply] = []  # that wait for their first mask, before they get any memory
        self._awaits_masks = False
        self._replies: dict[TargetRequest, Reply] = {}
        self._ids: dict[ClientKey, int] = {}  # the router's, by SGLang's
        self._has_progressed = self._rounds_are_due = False
        self._now = 0.0  # of this step, and the same on all ranks
        self._send_all_at = self._gauge_at = 0.0

    @property
    def accuracy(self) -> float:
        """The chance that each step of the forecast gives a request a token."""
        return 1.0

    def receive(self, sender: str, message: ToWorker, now: float) -> None:
        match message:
            case Proposals() | Reroute() | AddBlocks():
                self.policy.receive(message, now)
            case Configure():
                self.policy.receive(message, now)
                held = self.policy.holdings.by_lease.values()
                self._mailbox.send_all(self._labeller.configured(message.weight_version, held))
            case Grant():
                self._mailbox.send_all(self._labeller.granted(message.leases))
                for lease in message.leases:
                    self._scheduler.open(self.policy.add(lease, now), lease, self._opened)
            case Revoke():
                for lease_id, abort in message.leases.items():
                    if request := self.policy.holdings.by_lease.get(lease_id):
                        self._revoke(self._replies[request], abort)
            case Flush():
                self._scheduler.flush()
            case Call():
                with self._mailbox.excused():
                    answer = self._scheduler.call(message)
                self._mailbox.send(ROUTER, answer)

    def validated(self, reply: Reply) -> None:
        if reply.is_finished:
            self._close(reply, End.FINISHED)
            return
        if reply.has_grammar:
            self._constrained.add(reply)
            self._unmasked.append(reply)
        else:
            self._take_in(reply)
        self._has_progressed = True

    def retracted(self, reply: Reply) -> None:
        self._count_retraction(reply)
        self._close(reply, End.RETRACTED)
        self._write_back(self._now)  # before a prefill takes its row

    def admits(self, reply: Reply, chosen: Sequence[Reply]) -> bool:
        return self._lengths is None or self._lengths.admits(reply, chosen, self.accuracy)

    @property
    def wake_at(self) -> float:
        polls = (self._scheduler.is_compiling or self._awaits_masks) and self.policy.may_compute
        return min(self.policy.wake_at, time.monotonic() + _GRAMMAR_POLL_S if polls else math.inf)

    @abstractmethod
    def _agree(self, outcomes: list[Outcome]) -> list[Outcome]:
        """The first rank's."""

    @abstractmethod
    def _take_in(self, reply: Reply) -> None:
        """SGLang has checked it, and it needs memory."""

    @abstractmethod
    def _let_go(self, reply: Reply) -> None:
        """Its lease has ended."""

    @abstractmethod
    def _write_back(self, now: float) -> None:
        """Start the copies that are due, and `_release` the requests that are done with their slots."""

    def _is_restoring(self) -> bool:
        return False

    def _opened(self, reply: Reply) -> None:
        self._replies[reply.request], self._ids[reply.key] = reply, reply.request.request
        reply.agree = self._agree

    def _begin_plan(self) -> None:
        """Call it before each prefill is planned."""
        self._awaits_masks = False
        if self._unmasked:
            late = self._without_masks({each: [] for each in self._unmasked})
            for reply in (each for each in self._unmasked if each not in late):
                self._take_in(reply)
                self._has_progressed = True
            self._unmasked = [each for each in self._unmasked if each in late]
        if refused := self._scheduler.take_refused():
            self._make_way([refused])

    def _without_masks(self, chains: Mapping[Reply, Sequence[int]]) -> set[Reply]:
        """Those of these requests that must sit this step out. It ends the ones whose grammars have failed."""
        unready = self._grammars.prepare(chains) if chains else {}
        for reply, abort in unready.items():
            if abort:
                self._revoke(reply, abort)
                self._has_progressed = True
            self._awaits_masks |= not abort
        return set(unready)

    def _make_way(self, wanting: Sequence[Reply]) -> bool:
        """These lack memory. Returns whether some is being freed: by a lower priority, or by a request that has ended.

        One goes at a time, since what it frees is known only then: it may share a prefix.
        """
        scheduler = self._scheduler
        if not scheduler.victim_for(wanting) or self._is_memory_held():
            return False
        num_leases = len(self.policy.holdings.by_lease)
        scheduler.commit_now()
        if len(self.policy.holdings.by_lease) == num_leases and (victim := scheduler.victim_for(wanting)):
            self._count_retraction(victim)
            self._leave(victim, End.RETRACTED)
        self._has_progressed = True
        return True

    def _count_retraction(self, reply: Reply) -> None:
        self._usage.counters.retracted_requests += 1
        self._usage.counters.retracted_tokens += len(reply.request.tokens)

    def _is_memory_held(self) -> bool:
        """By requests that are not running, and soon will be, or will be gone."""
        is_leaving = len(self._replies) > len(self.policy.holdings.by_lease)
        return is_leaving or self._is_restoring() or self._scheduler.chunked_req is not None

    def _count_prefill(self, prefill: Prefill) -> None:
        for reply in prefill.whole:
            self._usage.counters.prompt_tokens += len(reply.request.tokens)
            self._usage.counters.cached_tokens += reply.cached_tokens
        self._rounds_are_due = prefill.unfinished is not None

    def _make_room(self) -> bool:
        """Get slots for all running requests. False if that must wait."""
        if may_take := self._may_take_slots():
            self._scheduler.take_slots()
            self._has_progressed = True
        return may_take

    def _may_take_slots(self) -> bool:
        """Not while too few are free and others hold some, since only running requests can be retracted."""
        scheduler = self._scheduler
        if scheduler.can_take_slots():
            return True
        scheduler.commit_now()
        is_held = self._is_memory_held()
        self._has_progressed |= not is_held
        return scheduler.can_take_slots() or not (is_held or self._make_way(list(scheduler.admitted())))

    def _revoke(self, reply: Reply, abort: Abort | None) -> None:
        self._scheduler.commit_now()
        if reply.request.state is not CLOSED:
            self._leave(reply, End.REVOKED, abort)

    def _leave(self, reply: Reply, end: End, abort: Abort | None = None) -> None:
        """It keeps its slots until its KV has been taken off them."""
        self._scheduler.withdraw(reply, abort)
        self._close(reply, End.FINISHED if abort else end, keeps_slots=True)

    def _close(self, reply: Reply, end: End, *, keeps_slots: bool = False) -> None:
        self._send_outputs()
        self._ids.pop(reply.key, None)
        self._let_go(reply)
        reply.abandon_grammar()
        if reply in self._constrained:
            self._constrained.remove(reply)
            self._unmasked = [each for each in self._unmasked if each is not reply]
        resume = None if end is End.FINISHED else reply.hand_over()
        self.policy.close(reply.request, end, resume, keeps_slots=keeps_slots)
        if self._lengths:
            self._lengths.ended(reply)

    def _send_outputs(self) -> None:
        for keys, body in self._scheduler.take_outputs():
            self._mailbox.send(RELAY, Output(self._spec.stage, [self._ids[key] for key in keys], body))

    def _send(self, now: float) -> None:
        """The asks first, since a drafter may be waiting."""
        self._mailbox.send_all(self.policy.drafts.take())
        if now >= self._send_all_at:
            self._send_all_at = now + _UNSTREAMED_S
            self._scheduler.stream(self._scheduler.running())
        self._send_outputs()
        self._write_back(now)
        if progress := self.policy.holdings.take_progress():
            self._mailbox.send(RELAY, progress)
        if now >= self._gauge_at or not self._replies:
            self._gauge_at = now + _GAUGES_S
            self._usage.num_used_slots = self._spec.num_slots - self._scheduler.num_free_slots
            self._usage.num_cached_slots = self._scheduler.num_cached_slots

    def _release(self, requests: Iterable[TargetRequest]) -> None:
        for request in requests:
            self._scheduler.release(self._replies.pop(request))
            self._has_progressed = True
