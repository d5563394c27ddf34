"""Keeps each request in the pools that may plan it next."""

from collections.abc import Mapping

from sglang_nebula.core.admission import WorkingSet
from sglang_nebula.core.planning import StagePlanner
from sglang_nebula.core.request import Request
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage


class Router:
    def __init__(self, planners: Mapping[Stage, StagePlanner], working_set: WorkingSet, policy: Policy) -> None:
        self.prefill_backlog = 0  # prompt tokens of running requests that no target has been given
        self._planners = tuple(planners.items())
        self._drafters = planners[DRAFT].workers
        self._working_set = working_set
        self._policy = policy

    def route(self, request: Request, now: float) -> None:
        """A request is in the pool of its upcoming stage, and in the draft pool while both models prefill."""
        upcoming = request.upcoming(self._policy)
        wants_draft = upcoming is DRAFT and request.author is TARGET
        if wants_draft and not (self._drafters and request.speculate) and not request.lanes[DRAFT].prepared:
            request.depth, request.turn, request.overlaps, upcoming = 0, TARGET, False, TARGET
            self._working_set.recount(request)
        for stage, planner in self._planners:
            lane = request.lanes[stage]
            if lane.prepared:
                continue
            pool = planner.pool_of(request)
            is_due = stage is upcoming or (not request.prefilled and self._prefills(request, stage))
            # A step can follow one of its own stage at once only on the same device, if that keeps the KV.
            if not is_due or request.parked or (lane.running and self._policy.restore_full):
                pool.discard(request)
                continue
            awaited = request.in_flight if stage is upcoming and not (request.overlaps and stage is DRAFT) else None
            if lane.running and (awaited is None or lane.running.batch.ends_at >= awaited.batch.ends_at):
                awaited = lane.running
            if awaited:
                pool.add_pending(request, awaited.batch.ends_at, awaited.batch.load.prefill_tokens > 0)
            elif request.overlaps and request.in_flight:
                pool.add_pending(request, now)  # it is ready, but ranks after certain work
            else:
                pool.add_finished(request, now)
            planner.changed = True

    def count_prefill(self, request: Request) -> None:
        is_over = request.prefilled or request.removed or request.parked or request.author is DRAFT
        remaining = 0 if is_over else len(request.tokens) - request.lanes[TARGET].computed
        self.prefill_backlog += remaining - request.prefill_backlog
        request.prefill_backlog = remaining

    def _prefills(self, request: Request, stage: Stage) -> bool:
        """Whether a drafter has work to do beside the target's prefill."""
        is_behind = stage is DRAFT and (lane := request.lanes[stage]).computed < len(lane.tokens) - 1
        return is_behind and bool(self._drafters) and request.depth_at(len(request.tokens) + 1, self._policy) > 0
