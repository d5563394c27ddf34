"""A target's step. SGLang's event loop calls `step`, launches what that has planned, and later calls `commit`."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch

from sglang_nebula.compat.reply import Outcome, Reply
from sglang_nebula.compat.scheduler import Prefill, TargetScheduler
from sglang_nebula.policy.forecast import Forecast
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.target import Batch
from sglang_nebula.policy.worker.target_request import CLOSED, TargetRequest
from sglang_nebula.protocol.leases import Abort, End
from sglang_nebula.protocol.rounds import Chain
from sglang_nebula.target.arrivals import Arrivals
from sglang_nebula.target.leaseholder import Leaseholder
from sglang_nebula.target.verifier import UNREAD, Extras, Result, Rounds, Verifier
from sglang_nebula.target.write_backs import WriteBacks
from sglang_nebula.worker.model import width_for
from sglang_nebula.worker.ranges import marked
from sglang_nebula.worker.services import Services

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


class Target(Leaseholder):
    def __init__(
        self,
        scheduler: TargetScheduler,
        verifier: Verifier,
        services: Services,
        policy: Policy,
        precisions: Sequence[float] = (),
    ) -> None:
        """`precisions` are a length predictor's."""
        about = services.mailbox, services.spec, services.usage, policy, Forecast(1, precisions)
        super().__init__(scheduler, *about, is_first_rank=services.ranks.index == 0)
        self._verifier = verifier
        self._model, self._transfers, self._ranks = services.model, services.transfers, services.ranks
        self._arrivals = Arrivals(scheduler, self._model, self._transfers, self.admits, self._arrived)
        self._write_backs = WriteBacks(scheduler, self._model, self._transfers, self.policy.holdings, self._replies)
        self._revoked: dict[Reply, Abort | None] = {}  # while their KV is being restored
        self._launches: deque[Launch] = deque()

    @marked("nebula.target_step")
    def step(self) -> bool:
        """Returns whether a batch has been planned. The one before it may still be running."""
        self._commit_if_needed()
        now = self._read_mail()
        while self._awaits_tables():  # or SGLang's loop would wait for the batch, and the rest would come too late
            now = self._read_mail()
        self._transfers.collect(now)
        if self._arrivals.waiting and (lacking := self._arrivals.advance(now)) and self.policy.may_compute:
            self._make_way([lacking])
        has_batch = self.plan(now)
        self._send(now)
        return has_batch

    def plan(self, now: float, *, may_compute: bool = True) -> bool:
        """A prefill goes first, as in SGLang, but rounds get a turn between the chunks of a long one."""
        may_compute = may_compute and self.policy.may_compute
        yields = self._rounds_are_due and self.policy.has_ready
        self._begin_plan()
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

    def admits(self, reply: Reply, chosen: Sequence[Reply]) -> bool:
        return not self._arrivals.outranks(reply) and super().admits(reply, chosen)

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
        replies, unfinished, whole = prefill.replies, prefill.unfinished, prefill.whole
        for reply in whole:
            self._assign_row(reply)
        self._count_prefill(prefill)
        requests = [each.request for each in whole]
        batch = self.policy.launch_prefill(requests, unfinished and unfinished.request, prefill.num_tokens, now)
        rows, extras = [each.row for each in replies], self._extras(replies, unfinished)
        work = Rounds(rows, prefill.ends, [], [], prefill.masks(), None, extras)
        self._launches.append(Launch(batch, replies, work, prefill))

    def _choose_rounds(self, now: float, *, may_compute: bool) -> list[TargetRequest]:
        """Requests that are ready, and have slots for their rounds."""
        if not (requests := self._next_batch(now)) or not may_compute:
            return []
        width = self._model.verify_width if self._scheduler.has_replicas or any(map(_PROPOSALS, requests)) else 1
        if self._scheduler.has_slots([self._replies[each] for each in requests], width):
            return requests
        return self._next_batch(now) if self._make_room() else []

    def _next_batch(self, now: float) -> list[TargetRequest]:
        """The policy's, without the requests whose grammars are not ready."""
        requests, aside = self.policy.next_batch(now), set[TargetRequest]()
        while self._constrained and (late := self._without_masks(self._constrained_chains(requests))):
            aside.update(each.request for each in late)
            requests = self.policy.next_batch(now, aside)
        return requests

    def _constrained_chains(self, requests: list[TargetRequest]) -> dict[Reply, list[int]]:
        return {reply: each.proposals for each in requests if (reply := self._replies[each]).has_grammar}

    def _agree_on_width(self, requests: list[TargetRequest]) -> int:
        """All replicas run the same kind of pass, since they share the experts. One with no requests does so here."""
        longest = max(self._mailbox.gather(max((1 + len(each.proposals) for each in requests), default=0)))
        width = width_for(self._model, longest) if longest > 1 else longest
        if width and not requests:
            with self._scheduler.computing():
                self._model.take_part(width)
            self._has_progressed = True
        return width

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
        self._scheduler.commit_rounds(live, to_send, num_tokens, len(live))
        return runs, [each for each in to_send if each.is_finished]

    def _revoke(self, reply: Reply, abort: Abort | None) -> None:
        if reply in self._arrivals.restoring:
            self._revoked[reply] = abort or self._revoked.get(reply)
            return
        if reply in self._arrivals.waiting:
            self._arrivals.waiting.remove(reply)
        super()._revoke(reply, abort)

    def _agree(self, outcomes: list[Outcome]) -> list[Outcome]:
        return self._ranks.share(outcomes)

    def _take_in(self, reply: Reply) -> None:
        self._arrivals.waiting.append(reply)

    def _let_go(self, reply: Reply) -> None:
        self._verifier.release(reply.row)

    def _is_restoring(self) -> bool:
        return bool(self._arrivals.restoring)

    def _write_back(self, now: float) -> None:
        self._release(self._write_backs.start(now))
        self._usage.num_parked = len(self._arrivals.waiting)
