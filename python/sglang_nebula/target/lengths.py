"""Length-aware admission on a target: a request waits when it is predicted to cost more in retractions."""

from collections.abc import Sequence
from itertools import chain

from sglang_nebula.compat.admission import lift_reserve
from sglang_nebula.compat.reply import Reply
from sglang_nebula.compat.scheduler import TargetScheduler
from sglang_nebula.policy.forecast import Forecast
from sglang_nebula.policy.length_aware import LengthAwareAdmission
from sglang_nebula.protocol.counters import Counters
from sglang_nebula.protocol.workers import Ready


class Lengths:
    """It takes the place of SGLang's reserve, unless sliding windows have a pool that the forecast knows nothing of."""

    def __init__(self, scheduler: TargetScheduler, spec: Ready, forecast: Forecast, counters: Counters) -> None:
        self._scheduler, self._spec, self._counters = scheduler, spec, counters
        self._admission = LengthAwareAdmission(spec.num_slots, forecast)
        if not scheduler.is_hybrid_swa:
            lift_reserve()

    def ended(self, reply: Reply) -> None:
        """The forecast knows each request's own limit, so only a stop teaches it anything."""
        if reply.has_stopped_by_itself:
            self._admission.forecast.observe(reply.outlook().output)

    def admits(self, reply: Reply, chosen: Sequence[Reply], accuracy: float) -> bool:
        """`chosen` are in the same prefill or restore, and have no slots yet but for their cached prefixes."""
        if self._scheduler.outranks_any(reply):
            return True
        admitted = list(self._scheduler.admitted())
        running = chain((each.outlook() for each in admitted), (each.outlook(each.prefix_len) for each in chosen))
        held = (
            self._spec.num_slots
            - self._scheduler.num_free_slots
            + sum(each.seqlen - each.prefix_len for each in chosen)
        )
        newcomer = reply.outlook(reply.prefix_len)
        if self._admission.admits(newcomer, running, len(admitted) + len(chosen), held, accuracy, self._spec.profile):
            return True
        self._counters.delayed_requests += not reply.was_delayed
        reply.was_delayed = True
        return False
