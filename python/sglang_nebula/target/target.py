"""A target's step. SGLang's event loop calls `step`, launches what that has planned, and later calls `commit`."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch

from sglang_nebula.compat.reply import ClientKey, Reply
from sglang_nebula.compat.scheduler import Prefill, TargetScheduler
from sglang_nebula.policy.labels import Labeller
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.target import Batch, TargetPolicy
from sglang_nebula.policy.worker.target_request import CLOSED, TargetRequest
from sglang_nebula.protocol.leases import Abort, AddBlocks, End, Grant, Reroute, Revoke
from sglang_nebula.protocol.rounds import Chain, Proposals
from sglang_nebula.protocol.routes import RELAY, ROUTER, ToWorker
from sglang_nebula.protocol.streams import Output
from sglang_nebula.protocol.workers import Call, Configure, Flush
from sglang_nebula.target.arrivals import Arrivals
from sglang_nebula.target.lengths import Lengths
from sglang_nebula.target.verifier import UNREAD, Extras, Result, Rounds, Verifier
from sglang_nebula.target.write_backs import WriteBacks
from sglang_nebula.worker.model import width_for
from sglang_nebula.worker.ranges import marked
from sglang_nebula.worker.services import Services

_GRAMMAR_POLL_S = 0.002  # a grammar compiles on a thread that rings no socket
# Replies that are not streamed go to the relay together, at this interval. It bounds what a failover computes again.
_UNSTREAMED_S = 1.0
_GAUGES_S = 0.05
_PROPOSALS = attrgetter("proposals")


@dataclass(slots=True)
class Launch:
    """A batch, from its planning to its commit."""

    batch: Batch
    replies: list[Reply]
    work: Rounds
    prefill: Prefill | None = None
    result: Result | None = None
    tables: list[list[Chain]] | None = None  # to pick from on the device. Its `work` is then the last batch's.

    @property
    def is_plain(self) -> bool:
        return self.prefill is None and not (self.batch.load.proposals or self.batch.looks_ahead)


class Target:
    def __init__(
        self,
        scheduler: TargetScheduler,
        verifier: Verifier,
        services: Services,
        policy: Policy,
        precisions: Sequence[float] = (),
    ) -> None:
        """`precisions` are a length predictor's."""
        self.policy = TargetPolicy(policy, services.spec, services.usage)
        self._scheduler, self._verifier = scheduler, verifier
        self._spec, self._model, self._mailbox, self._transfers, self._ranks, self._usage = services
        self._arrivals = Arrivals(scheduler, self._model, self._transfers, self._arrived)
        self._lengths = (
            Lengths(scheduler, self._spec, precisions, self._usage.counters) if policy.length_aware else None
        )
        self._labeller = Labeller()
        self._replies: dict[TargetRequest, Reply] = {}
        self._write_backs = WriteBacks(scheduler, self._model, self._transfers, self.policy.holdings, self._replies)
        self._ids: dict[ClientKey, int] = {}  # the router's, by SGLang's
        self._revoked: dict[Reply, Abort | None] = {}  # while their KV is being restored
        self._launches: deque[Launch] = deque()
        self._has_progressed = self._rounds_are_due = False
        self._now = 0.0  # of this step, and the same on all ranks
        self._send_all_at = self._gauge_at = 0.0

    @marked("nebula.target_step")
    def step(self) -> bool:
        """Returns whether a batch has been planned. The one before it may still be running."""
        self._commit_if_needed()
        now = self._read_mail()
        while self._awaits_tables():  # or SGLang's loop would wait for the batch, and the rest would come too late
            now = self._read_mail()
        self._transfers.collect(now)
        if self._arrivals.waiting:
            self._arrivals.advance(now)
        has_batch = self.plan(now)
        self._send(now)
        return has_batch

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

    def plan(self, now: float, *, may_compute: bool = True) -> bool:
        """A prefill goes first, as in SGLang, but rounds get a turn between the chunks of a long one."""
        may_compute = may_compute and self.policy.may_compute
        yields = self._rounds_are_due and self.policy.has_ready
        if self._scheduler.outranks_any(self._scheduler.waiting_queue):
            self._scheduler.commit_now()  # a request cannot be preempted from a batch in flight
        if prefill := self._scheduler.plan_prefill(may_admit=may_compute and not yields):
            self._plan_prefill(prefill, now)
            return True
        if self._scheduler.has_joined_prefill:
            self._has_progressed = True
            return False
        self._has_progressed |= yields
        self._rounds_are_due = False
        if may_compute and self._launches and self._plan_successor(now):
            return True
        requests, width = self._choose_rounds(now, may_compute=may_compute), 0
        if self._scheduler.has_replicas and (width := self._agree_on_width(requests)) > 1:
            del requests[max(self._spec.token_limit // width, 1) :]
        if requests:
            self._plan_rounds(requests, now, width)
        return bool(requests)

    def verify(self) -> None:
        launch = self._launches[-1]
        if launch.tables is None:
            launch.result = self._verifier.verify(launch.work)
        else:
            launch.result = self._verifier.verify_successor(launch.work.positions, launch.tables)

    def sample(self, prefill: Callable[[], torch.Tensor]) -> torch.Tensor:
        launch = self._launches[-1]
        launch.result = self._verifier.sample(prefill, launch.work)
        return launch.result.verdicts

    @marked("nebula.commit")
    def commit(self) -> None:
        launch = self._launches.popleft()
        assert launch.result
        seconds = launch.result.stopwatch.seconds()
        now, seconds = self._ranks.share((time.monotonic(), seconds))
        verdicts = launch.result.host_verdicts.tolist()
        runs, finished = (self._commit_prefill if launch.prefill else self._commit_rounds)(launch, verdicts)
        if launch.result.hints is not None:
            for reply, hint in zip(launch.replies, launch.result.hints.tolist(), strict=True):
                reply.ends_within = hint
        expired = self.policy.commit(launch.batch, runs, {each.request for each in finished}, seconds, now)
        for reply in finished:
            self._close(reply, End.FINISHED)
        for request in expired:
            self._leave(self._replies[request], End.EXPIRED)
        self._send(now)
        # If all of its requests wait for drafts, or a drafter has the device, nothing can be planned before mail.
        is_waiting = len(self._replies) == len(self.policy.drafts.awaited) or self.policy.drafts.needs_this_device
        self._has_progressed |= bool(launch.prefill or finished) or not is_waiting

    def validated(self, reply: Reply) -> None:
        if reply.is_finished:
            self._close(reply, End.FINISHED)
        else:
            self._arrivals.waiting.append(reply)
            self._has_progressed = True

    def retracted(self, reply: Reply) -> None:
        self._usage.counters.retracted_requests += 1
        self._usage.counters.retracted_tokens += len(reply.request.tokens)
        self._close(reply, End.RETRACTED)
        self._write_back(self._now)  # before a prefill takes its row

    def admits(self, reply: Reply, chosen: Sequence[Reply]) -> bool:
        return self._lengths is None or self._lengths.admits(reply, chosen)

    @property
    def wake_at(self) -> float:
        polls = self._scheduler.is_compiling and self.policy.may_compute
        return min(self.policy.wake_at, time.monotonic() + _GRAMMAR_POLL_S if polls else math.inf)

    def _read_mail(self) -> float:
        """It may wait for some. Returns the time."""
        now, mail = self._mailbox.receive(*self._wait())
        self._commit_if_needed()
        self._now, self._has_progressed = now, False
        for sender, message in mail:
            self.receive(sender, message, now)
        return now

    def _awaits_tables(self) -> bool:
        """Whether the batch in flight lacks only drafts for a successor, and nothing else is to be done."""
        policy = self.policy
        if not policy.awaits_tables or self._scheduler.has_prefill or self._arrivals.waiting or self._has_progressed:
            return False
        return policy.tables_after() is None and self._now < policy.wake_at

    def _wait(self) -> tuple[float, Callable[[], bool] | None]:
        """Until when to wait for mail, and what else ends the wait."""
        if not self._launches:
            return 0.0 if self._has_progressed else self.wake_at, None
        policy = self.policy
        awaits_mail = policy.drafts.awaited or (policy.awaits_tables and policy.tables_after() is None)
        if policy.has_ready or self._scheduler.has_prefill or not awaits_mail:
            return 0.0, None
        # Proposals that come while the device is busy can be queued behind its batch.
        assert self._launches[0].result
        return self.wake_at, self._launches[0].result.stopwatch.has_ended

    def _commit_if_needed(self) -> None:
        if self._launches and self._needs_result(self._launches[0]):
            self._scheduler.commit_now()

    def _needs_result(self, launch: Launch) -> bool:
        """Whether to commit a batch before the next is planned, and not beside it."""
        work = launch.work
        if work.masks or (work.extras and work.extras.processors) or (launch.prefill and launch.prefill.scores_prompts):
            return True
        # Its requests' next drafts can begin sooner. After plain steps, the device's next batch matters more.
        assert launch.result
        return not launch.is_plain and self._ranks.share(launch.result.stopwatch.has_ended())

    def _opened(self, reply: Reply) -> None:
        self._replies[reply.request], self._ids[reply.key] = reply, reply.request.request

    def _arrived(self, reply: Reply, was_restored: bool, joins: bool, now: float) -> None:
        request = reply.request
        if was_restored:
            self.policy.restored(request, now)
        if reply in self._revoked:
            self._leave(reply, End.REVOKED, self._revoked.pop(reply))
        elif joins:
            self._assign_row(reply)
            self.policy.join(request, now)
        else:
            self._scheduler.enqueue(reply)

    def _assign_row(self, reply: Reply) -> None:
        sampling = reply.request.sampling
        self._verifier.assign(reply.row, sampling, reply.request.tokens[sampling.prompt_length :])
        self._model.describe_row(reply.row, reply.lora_id, reply.position_offset)

    def _extras(self, replies: list[Reply], unfinished: Reply | None = None) -> Extras | None:
        if not self._scheduler.has_extras:
            return None
        own = [(index, each) for index, each in enumerate(replies) if each is not unfinished]
        processors = {index: each.process_logits for index, each in own if each.custom_logit_processor}
        return Extras(dict(processors), [index for index, each in own if each.return_hidden_states])

    def _plan_prefill(self, prefill: Prefill, now: float) -> None:
        replies, unfinished = prefill.replies, prefill.unfinished
        whole = [each for each in replies if each is not unfinished]
        for reply in whole:
            self._assign_row(reply)
            self._usage.counters.prompt_tokens += len(reply.request.tokens)
            self._usage.counters.cached_tokens += reply.cached_tokens
        requests = [each.request for each in whole]
        batch = self.policy.launch_prefill(requests, unfinished and unfinished.request, prefill.num_tokens, now)
        masks = {index: each.masks([]) for index, each in enumerate(replies) if each.has_grammar and each in whole}
        work = Rounds(
            [each.row for each in replies], prefill.ends, [], [], masks, None, self._extras(replies, unfinished)
        )
        self._launches.append(Launch(batch, replies, work, prefill))
        self._rounds_are_due = unfinished is not None

    def _choose_rounds(self, now: float, *, may_compute: bool) -> list[TargetRequest]:
        """Requests that are ready, and have slots for their rounds."""
        if not (requests := self.policy.next_batch(now)) or not may_compute:
            return []
        width = self._model.verify_width if self._scheduler.has_replicas or any(map(_PROPOSALS, requests)) else 1
        if self._scheduler.has_slots([self._replies[each] for each in requests], width):
            return requests
        return self.policy.next_batch(now) if self._make_room() else []

    def _agree_on_width(self, requests: list[TargetRequest]) -> int:
        """All replicas run the same kind of pass, since they share the experts. One with no requests does so here."""
        longest = max(self._mailbox.gather(max((1 + len(each.proposals) for each in requests), default=0)))
        width = width_for(self._model, longest) if longest > 1 else longest
        if width and not requests:
            with self._scheduler.computing():
                self._model.take_part(width)
            self._has_progressed = True
        return width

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
        is_leaving = len(self._replies) > len(self.policy.holdings.by_lease)
        is_held = is_leaving or self._arrivals.restoring or scheduler.chunked_req
        self._has_progressed |= not is_held
        return not is_held or scheduler.can_take_slots()

    def _plan_rounds(self, requests: list[TargetRequest], now: float, width: int) -> None:
        replies = [self._replies[each] for each in requests]
        last_tokens = [UNREAD if each.num_unread_tokens else each.tokens[-1] for each in requests]
        proposals = [each.proposals for each in requests]
        masks = {index: each.masks(proposals[index]) for index, each in enumerate(replies) if each.grammar is not None}
        batch = self.policy.launch(requests, now)
        work = Rounds(
            [each.row for each in replies],
            batch.positions,
            last_tokens,
            proposals,
            masks,
            None,
            self._extras(replies),
            width,
        )
        self._launches.append(Launch(batch, replies, work))
        self._scheduler.plan_rounds(replies)

    def _plan_successor(self, now: float) -> bool:
        """The next round of the batch in flight, so that the device does not wait for its verdicts to be read."""
        last, scheduler = self._launches[-1], self._scheduler
        if (tables := self.policy.tables_after()) is None:
            return False
        width = 2 * self._model.verify_width - 1
        if not (scheduler.has_slots(last.replies, width) or scheduler.take_spare_slots()):
            return False
        work = last.work._replace(positions=last.batch.positions)
        self._launches.append(Launch(self.policy.launch_successor(now), last.replies, work, tables=tables))
        scheduler.plan_rounds(last.replies)
        return True

    def _commit_prefill(self, launch: Launch, verdicts: list[list[int]]) -> tuple[list[list[int]], list[Reply]]:
        assert launch.prefill
        assert launch.result
        tokens, tables = [verdict[0] for verdict in verdicts], launch.result.logprobs
        self._scheduler.commit_prefill(tokens, tables.read() if tables else {})
        if unfinished := launch.prefill.unfinished:
            self.policy.prefilled(unfinished.request, launch.prefill.ends[launch.replies.index(unfinished)])
        pairs = [pair for pair in zip(launch.replies, tokens, strict=True) if pair[0] is not unfinished]
        return [[token] for _, token in pairs], [reply for reply, _ in pairs if reply.is_finished]

    def _commit_rounds(self, launch: Launch, verdicts: list[list[int]]) -> tuple[list[list[int]], list[Reply]]:
        assert launch.result
        logprobs = launch.result.logprobs.read() if launch.result.logprobs else {}
        if launch.work.extras and (hidden_states := launch.result.hidden_states) is not None:
            for index, state in zip(launch.work.extras.hidden, hidden_states.tolist(), strict=True):
                launch.replies[index].add_hidden_state(state)
        runs, live, to_send, num_tokens = verdicts, [], [], 0
        answers = map(logprobs.get, range(len(runs)))
        for reply, run, request, answer in zip(launch.replies, runs, launch.batch.requests, answers, strict=True):
            del run[run[-1] + 1 :]
            if request.state is not CLOSED:
                if reply.commit(run, launch.batch.num_stock_proposals or len(request.proposals), answer):
                    to_send.append(reply)
                live.append(reply)
                num_tokens += len(run)
        self._scheduler.commit_rounds(live, to_send, num_tokens)
        return runs, [each for each in to_send if each.is_finished]

    def _revoke(self, reply: Reply, abort: Abort | None) -> None:
        if reply in self._arrivals.restoring:
            self._revoked[reply] = abort or self._revoked.get(reply)
            return
        self._scheduler.commit_now()
        if reply.request.state is not CLOSED:
            if reply in self._arrivals.waiting:
                self._arrivals.waiting.remove(reply)
            self._leave(reply, End.REVOKED, abort)

    def _leave(self, reply: Reply, end: End, abort: Abort | None = None) -> None:
        """It keeps its slots until its KV has been taken off them."""
        self._scheduler.withdraw(reply, abort)
        self._close(reply, End.FINISHED if abort else end, keeps_slots=True)

    def _close(self, reply: Reply, end: End, *, keeps_slots: bool = False) -> None:
        self._send_outputs()
        self._ids.pop(reply.key, None)
        self._verifier.release(reply.row)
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
        self._usage.num_parked = len(self._arrivals.waiting)

    def _write_back(self, now: float) -> None:
        for request in self._write_backs.start(now):
            self._scheduler.release(self._replies.pop(request))
            self._has_progressed = True
