"""One rank's turn in a pipeline. To the router all ranks are one target, which has no arena and no drafter."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sglang_nebula.compat.reply import Outcome, Reply
from sglang_nebula.compat.scheduler import Prefill
from sglang_nebula.kv.streams import Stopwatch, upload
from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.forecast import Forecast
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import End
from sglang_nebula.protocol.routes import ROUTER
from sglang_nebula.protocol.workers import Ready
from sglang_nebula.spexis.chain import Chain, Row
from sglang_nebula.spexis.compat.scheduler import StageScheduler
from sglang_nebula.spexis.lockstep import Follower, Leader
from sglang_nebula.spexis.messages import Agreed, Judged, Turn
from sglang_nebula.spexis.scheduler import PipelineScheduler
from sglang_nebula.spexis.settings import PipelinePolicy
from sglang_nebula.spexis.stage import Choices, Passed, Stage
from sglang_nebula.target.leaseholder import Leaseholder
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.model import Segments
from sglang_nebula.worker.ranges import marked

_NO_CHOICES = Choices([], [], {})


@dataclass(slots=True)
class Launch:
    """A step, from its planning to its commit."""

    prefill: Prefill | None
    stopwatch: Stopwatch | None = None


class PipelineTarget(Leaseholder):
    _scheduler: StageScheduler

    def __init__(
        self,
        scheduler: StageScheduler,
        stage: Stage,
        lockstep: Leader | Follower,
        mailbox: Mailbox,
        spec: Ready,
        usage: Usage,
        policy: PipelinePolicy,
        precisions: Sequence[float],
    ) -> None:
        """`precisions` are a length predictor's."""
        forecast = Forecast(policy.stages, precisions)
        super().__init__(scheduler, mailbox, spec, usage, policy, forecast, is_first_rank=isinstance(lockstep, Leader))
        self._stage, self._lockstep, self._depth, self._predicts = stage, lockstep, policy.depth, bool(precisions)
        self._pipeline: PipelineScheduler[Reply] = PipelineScheduler(policy, spec, usage.counters)
        self._chains: dict[Reply, Chain[Reply]] = {}
        self._launches: deque[Launch] = deque()
        self._verdicts: deque[Judged] = deque()
        self._is_unguessed = False  # the newest step
        usage.drop_share = self._pipeline.selector.share

    @property
    def accuracy(self) -> float:
        return self._pipeline.accuracy

    @marked("nebula.target_step")
    def step(self) -> bool:
        """Returns whether a batch has been planned. Guesses follow the verdicts, which may have made them useless."""
        now, mail = self._mailbox.read(0.0 if self._has_progressed else self.wake_at)
        turn = self._lockstep.share(Turn(now, [each for _, each in mail], self._lockstep.take_verdicts()))
        self._now, self._has_progressed = turn.now, False
        self._verdicts += turn.verdicts
        while self._verdicts:
            self._scheduler.commit_oldest()
        for message in turn.mail:
            self.receive(ROUTER, message, turn.now)
        if self._is_unguessed and self._launches:
            self._guess()
        self._is_unguessed = False
        has_batch = self._pipeline.has_room and self._plan()
        self._has_progressed |= has_batch and (self._is_unguessed or self._pipeline.has_room)
        self._send(turn.now)
        return has_batch

    def verify(self) -> None:
        rows, shard, stopwatch = self._pipeline.in_flight[-1], self._stage.shard, self._start_stopwatch()
        if all(row.is_lost for row in rows):
            shard.skip(len(rows))
            self._lockstep.report(Judged())
        else:
            places = [row.chain.request.row for row in rows], [row.position - 1 for row in rows], [1] * len(rows)
            segments = Segments(*places, upload([row.token for row in rows], shard.device))
            passed = shard.pass_on(segments, is_prefill=False)
            if judged := self._stage.finish(passed, self._choices(rows) if self._stage.is_last else _NO_CHOICES):
                self._lockstep.report(judged)
                for row, token in zip(rows, judged.tokens, strict=True):
                    row.truth = token
        stopwatch.stop()

    def prefill(self, run: Callable[[], tuple[Passed, bytes]]) -> None:
        """`run` also returns the prompts' logprobs."""
        prefill, stopwatch = self._launches[-1].prefill, self._start_stopwatch()
        assert prefill
        passed, prompt_logprobs = run()
        choices = Choices([each.row for each in prefill.replies], prefill.ends, prefill.masks())
        if judged := self._stage.finish(passed, choices):
            judged.prompt_logprobs = prompt_logprobs
            self._lockstep.report(judged)
        stopwatch.stop()

    @marked("nebula.commit")
    def commit(self) -> None:
        launch, size = self._launches.popleft(), len(self._pipeline.in_flight[0])
        judged = self._verdicts.popleft() if self._verdicts else self._lockstep.await_verdict()
        answered = self._commit_prefill(launch.prefill, judged) if launch.prefill else self._commit_rows(judged)
        self._stage.count([reply.row for reply, _ in answered], [(token,) for _, token in answered])
        for reply, token in answered:
            request = reply.request
            request.num_kv_tokens, request.rounds_left = len(request.tokens), request.rounds_left - 1
            request.tokens.append(token)
            if reply.is_finished:
                self._close(reply, End.FINISHED)
            elif not request.rounds_left:
                self._leave(reply, End.EXPIRED)
        assert launch.stopwatch
        members = len(launch.prefill.replies) if launch.prefill else size
        self._usage.ran(members, size, launch.stopwatch.seconds(), time.monotonic())
        self._usage.drop_share = self._pipeline.selector.share
        self._write_back(self._now)

    def _start_stopwatch(self) -> Stopwatch:
        stopwatch = self._launches[-1].stopwatch = Stopwatch(self._stage.shard.device)
        return stopwatch

    def _choices(self, rows: list[Row[Reply]]) -> Choices:
        """Each row is the newest of its chain."""
        replies, assumed = [row.chain.request for row in rows], [row.chain.assumed for row in rows]
        masks = {
            index: reply.masks(assumed[index])[len(assumed[index]) :]
            for index, reply in enumerate(replies)
            if reply.grammar is not None
        }
        return Choices([each.row for each in replies], [row.position for row in rows], masks, assumed)

    @marked("nebula.guess")
    def _guess(self) -> None:
        rows, indices = self._pipeline.in_flight[-1], self._pipeline.to_guess()
        if not (indices or self._predicts):
            return
        choices = self._choices([rows[index] for index in indices]) if self._stage.is_first else _NO_CHOICES
        guessed = self._lockstep.share(self._stage.guess(indices, choices))
        self._pipeline.take_guesses(indices, guessed.tokens, guessed.confidences)
        for row, hint in zip(rows, guessed.ends_within, strict=False):
            if not row.is_void:
                row.chain.request.ends_within = hint

    def _plan(self) -> bool:
        """A prefill goes first, as in SGLang, but running requests get a step between the chunks of a long one."""
        scheduler, pipeline, may_compute = self._scheduler, self._pipeline, not self.policy.is_paused
        yields = self._rounds_are_due and pipeline.has_ready
        self._begin_plan()
        if prefill := scheduler.plan_prefill(may_admit=may_compute and not yields):
            self._plan_prefill(prefill)
            return True
        self._rounds_are_due = False
        self._has_progressed |= yields
        chains = self._next_batch() if may_compute else []
        if chains and not scheduler.has_slots([each.request for each in chains], self._depth):
            chains = self._next_batch() if self._make_room() else []
        if chains:
            pipeline.launch(chains)
            scheduler.plan_rounds([each.request for each in chains])
            self._launches.append(Launch(None))
            self._is_unguessed = self._predicts or bool(pipeline.to_guess())
        return bool(chains)

    def _next_batch(self) -> list[Chain[Reply]]:
        """Without the requests whose grammars are not ready."""
        aside: set[Reply] = set()
        while True:
            chains = self._pipeline.next_batch(self.policy.batch_cap, aside)
            constrained = {each.request: each.next_assumed for each in chains if each.request.has_grammar}
            if not (late := self._without_masks(constrained)):
                return chains
            aside |= late

    def _plan_prefill(self, prefill: Prefill) -> None:
        if whole := prefill.whole:
            requests = [each.request for each in whole]
            outputs: list[Sequence[int]] = [each.tokens[each.sampling.prompt_length :] for each in requests]
            self._stage.assign([each.row for each in whole], [each.sampling for each in requests], outputs)
            seconds = self._spec.profile.compute_s(Load(0, 0, prefill.num_tokens))
            self.policy.holdings.started(requests, [0] * len(requests), seconds)
        self._count_prefill(prefill)
        self._pipeline.launch([])
        self._launches.append(Launch(prefill))

    def _commit_prefill(self, prefill: Prefill, judged: Judged) -> list[tuple[Reply, int]]:
        self._pipeline.commit([])
        self._scheduler.take_prompt_logprobs(judged.prompt_logprobs)
        self._scheduler.commit_prefill(judged.tokens, judged.logprobs)
        pairs = zip(prefill.replies, judged.tokens, strict=True)
        answered = [(reply, token) for reply, token in pairs if reply is not prefill.unfinished]
        for reply, token in answered:
            request = reply.request
            self._chains[reply] = Chain(reply, token, len(request.tokens) + 1, request.max_length, reply.speculates)
            self._pipeline.join(self._chains[reply])
            self.policy.holdings.write_soon(request)  # the report lets those that share its prompt in
        return answered

    def _commit_rows(self, judged: Judged) -> list[tuple[Reply, int]]:
        """In a reply's statistics, a round is a run of right guesses and the token after them."""
        answered, to_send, num_rounds = [], [], 0
        for verdict in self._pipeline.commit(judged.tokens):
            reply, token = verdict.chain.request, verdict.chain.last_token
            if reply.commit([token], None, judged.logprobs.get(verdict.index)):
                to_send.append(reply)
            if reply.is_finished or not verdict.goes_on:
                reply.count_round(verdict.num_earlier + verdict.goes_on, verdict.num_earlier + verdict.is_followed)
                num_rounds += 1
            answered.append((reply, token))
        self._scheduler.commit_rounds([reply for reply, _ in answered], to_send, len(answered), num_rounds)
        return answered

    def _agree(self, outcomes: list[Outcome]) -> list[Outcome]:
        return self._lockstep.share(Agreed(outcomes)).outcomes

    def _take_in(self, reply: Reply) -> None:
        self._scheduler.enqueue(reply)

    def _let_go(self, reply: Reply) -> None:
        self._stage.release(reply.row)
        if chain := self._chains.pop(reply, None):
            self._pipeline.remove(chain)

    def _write_back(self, now: float) -> None:
        """There is nothing to copy, so leases end at once."""
        self._release(self.policy.holdings.plan_write_back(now, 0)[1])
