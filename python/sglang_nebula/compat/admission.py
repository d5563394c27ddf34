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

    return Gated
