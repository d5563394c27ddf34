"""Length-aware admission, on SGLang's queue. It only ever holds back what SGLang might have admitted."""

from collections.abc import Sequence
from itertools import islice
from typing import Any
from weakref import WeakSet

from sglang.srt.managers.schedule_batch import FINISH_ABORT, FINISH_LENGTH

from sglang_nebula.core.forecast import Forecast, Outlook
from sglang_nebula.core.gate import Gate
from sglang_nebula.core.messages import TARGET
from sglang_nebula.core.pipeline.scheduler import PipelineScheduler
from sglang_nebula.srt.coordinator.fleet import Fleet

_LOOK_AHEAD = 64  # requests of the queue


class LengthAware:
    def __init__(self, fleet: Fleet) -> None:
        deployment, self._core = fleet.deployment, fleet.core
        precisions = deployment.predictor.precisions if deployment.predictor else ()
        self._gate = Gate(deployment.arena_tokens, Forecast(deployment.policy.stages, precisions))
        self._delayed: WeakSet[Any] = WeakSet()

    def ended(self, req: Any) -> None:
        """The forecast knows each request's own limit, so only a stop teaches it anything."""
        if not isinstance(req.finished_reason, FINISH_ABORT | FINISH_LENGTH):
            self._gate.forecast.observe(len(req.output_ids))

    def places(self, queue: Sequence[Any], held: int) -> int:
        """How many of `queue` may start now, when running requests hold `held` tokens."""
        core = self._core
        target = next((worker for worker in core.workers.values() if worker.spec.stage is TARGET), None)
        if target is None:
            return len(queue)
        # In the pools, an iteration is a token.
        accuracy = core.accuracy if isinstance(core, PipelineScheduler) else 1.0
        waiting = map(_outlook, islice(queue, _LOOK_AHEAD))
        count = self._gate.count_admissible(waiting, core.requests.values(), held, accuracy, target.spec.profile)
        if count == 0 and queue[0] not in self._delayed:
            self._delayed.add(queue[0])
            core.counters.delayed_requests += 1
        return count


def _outlook(req: Any) -> Outlook:
    output = len(req.output_ids)
    return Outlook(req.seqlen, output, req.sampling_params.max_new_tokens - output)
