"""Length-aware admission, as a last check on each request that SGLang is about to admit."""

from collections.abc import Sequence
from itertools import chain
from typing import Any
from weakref import WeakSet

from sglang.srt.managers.schedule_batch import FINISH_ABORT

from sglang_nebula.compat.moving import FINISH_LENGTH
from sglang_nebula.policy.forecast import Forecast, Outlook
from sglang_nebula.policy.length_aware import LengthAwareAdmission
from sglang_nebula.spexis.fleet import PipelineFleet


class LengthAware:
    def __init__(self, fleet: PipelineFleet) -> None:
        deployment, self._pipeline = fleet.deployment, fleet.pipeline
        precisions = deployment.predictor.precisions if deployment.predictor else ()
        self._rule = LengthAwareAdmission(deployment.arena_tokens, Forecast(fleet.pipeline.policy.stages, precisions))
        self._delayed: WeakSet[Any] = WeakSet()

    def ended(self, req: Any) -> None:
        """The forecast knows each request's own limit, so only a stop teaches it anything."""
        if not isinstance(req.finished_reason, FINISH_ABORT | FINISH_LENGTH):
            self._rule.forecast.observe(len(req.output_ids))

    def admits(self, req: Any, chosen: Sequence[Any], held: int) -> bool:
        """`chosen` are admitted but not started. `held` tokens include their cached prefixes, and that of `req`."""
        pipeline = self._pipeline
        if pipeline.worker is None:
            return True
        ahead = [_outlook(each) for each in chosen]
        running = chain((each.outlook for each in pipeline.requests.values()), ahead)
        batch, held = len(pipeline.requests) + len(ahead), held + sum(each.length for each in ahead)
        if self._rule.admits(_outlook(req), running, batch, held, pipeline.accuracy, pipeline.worker.spec.profile):
            return True
        pipeline.counters.delayed_requests += req not in self._delayed
        self._delayed.add(req)
        return False


def _outlook(req: Any) -> Outlook:
    """Of what it adds to its cached prefix."""
    output = len(req.output_ids)
    return Outlook(req.seqlen - req.prefix_len, output, req.sampling_params.max_new_tokens - output)
