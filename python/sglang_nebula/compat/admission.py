"""Our changes to SGLang's rule of admission."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.managers import schedule_policy
from sglang.srt.managers.schedule_policy import AddReqResult


def reserved_tokens() -> int:
    """The most of a request's `max_new_tokens` for which SGLang keeps memory free."""
    return int(schedule_policy.CLIP_MAX_NEW_TOKENS)


def lift_reserve() -> None:
    """In this process, unless the user has chosen its size."""
    if not envs.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION.is_set():
        schedule_policy.CLIP_MAX_NEW_TOKENS = 1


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

        def preempt_to_schedule(self, req: Any) -> bool:
            """A target chooses victims itself. SGLang counts only what one has reserved, and not what it holds."""
            return False

    return Gated
