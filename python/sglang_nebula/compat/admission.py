"""A last check on each request that SGLang's scheduler is about to admit."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.managers.schedule_policy import AddReqResult


def gated(adder_class: Any, admits: Callable[[Any, Sequence[Any]], bool]) -> Any:
    """One of SGLang's PrefillAdders that also asks `admits`, with the request and those chosen before it.

    A refusal, like SGLang's own, stands until memory is freed.
    """

    class Gated(adder_class):
        def _select_prefill_admission(self, req: Any, **options: Any) -> Any:
            admission = super()._select_prefill_admission(req, **options)
            if isinstance(admission, AddReqResult) or admits(req, self.can_run_list):
                return admission
            return AddReqResult.NO_TOKEN

        def preempt_to_schedule(self, *args: Any, **options: Any) -> Any:
            """SGLang lists its victims in the order of a set, which differs from rank to rank."""
            has_room = super().preempt_to_schedule(*args, **options)
            self.preempt_list.sort(key=lambda req: (req.rid, req.http_worker_ipc or ""))
            return has_room

    return Gated
