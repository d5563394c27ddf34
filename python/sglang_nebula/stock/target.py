"""A target whose rounds SGLang plans and runs. Leases, KV, sampling and commits are as in any other."""

from functools import partial

import torch

from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.scheduler import Prefill
from sglang_nebula.stock.compat import StockScheduler
from sglang_nebula.stock.verifier import Round, StockVerifier
from sglang_nebula.target.target import Launch, Target
from sglang_nebula.target.verifier import Rounds


class StockTarget(Target):
    _scheduler: StockScheduler
    _verifier: StockVerifier

    def plan(self, now: float, *, may_compute: bool = True) -> bool:
        scheduler = self._scheduler
        self._begin_plan()
        planned = scheduler.plan_batch(may_admit=self.policy.may_compute)
        if isinstance(planned, Prefill):
            self._plan_prefill(planned, now)
        elif planned:
            batch = self.policy.launch_all([each.request for each in planned], now)
            work = Rounds([each.row for each in planned], batch.positions, [], [], {})
            self._launches.append(Launch(batch, planned, work))
        self._has_progressed |= planned == []
        return planned is not None

    def may_run_rounds(self) -> bool:
        return self.policy.may_compute and self._may_take_slots()

    def ends_in_flight(self, reply: Reply) -> bool:
        request = reply.request
        return not request.rounds_left or len(request.tokens) + request.num_unread_tokens >= request.max_length

    def admits(self, reply: Reply, chosen: list[Reply]) -> bool:  # type: ignore[override]
        """A batch has all running requests, so only admission can keep it small."""
        running = len(chosen) + sum(1 for _ in self._scheduler.admitted())
        return running < self.policy.batch_cap and super().admits(reply, chosen)

    def verify_with(self, run: Round, lengths: torch.Tensor) -> None:
        *earlier, launch = self._launches
        replies = enumerate(launch.replies)
        grammars = {index: partial(self._grammars.masks_now, each) for index, each in replies if each.has_grammar}
        is_behind = any(each.prefill is None for each in earlier)
        launch.result = self._verifier.verify_with(run, launch.work, grammars, lengths if is_behind else None)

    def _needs_result(self, launch: Launch) -> bool:
        """A grammar's masks and a minimum length both depend on where a request has got to."""
        if launch.prefill:
            return bool(launch.work.masks or launch.prefill.scores_prompts)
        return any(each.grammar is not None or each.is_short_of_minimum for each in launch.replies)
