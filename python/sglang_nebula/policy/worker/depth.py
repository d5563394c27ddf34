"""Adaptive depth: how many tokens each request proposes, for the most committed tokens a second."""

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.plans import Plan, Plans
from sglang_nebula.policy.worker.target_request import WAITING, TargetRequest
from sglang_nebula.policy.worker.throughput import Throughput
from sglang_nebula.protocol.counters import Counters

# A request's acceptance starts from all requests', and that starts from a typical draft's. Weights are in trials.
_PRIOR, _PRIOR_WEIGHT, _OVERALL_MEMORY = 0.7, 2, 128
_OVERALL_WEIGHT, _REQUEST_MEMORY = 12, 32
# The share of the time in plain steps that may be lost to probes. There are none under a load at which even a
# draft with this acceptance would not pay.
_PROBE_SHARE, _HOPEFUL = 0.01, 0.85
# A request that takes plain steps is looked at again after this many, so that they cost no more than SGLang's own.
PLAIN_REVIEW_TOKENS = 8


class DepthControl:
    """A request gets the depth that would be best if all requests were like it."""

    def __init__(self, policy: Policy, counters: Counters) -> None:
        self._policy = policy
        self._counters = counters
        self._overall = Evidence()
        self._probe_credit_s = 0.0

    def update(self, throughput: Throughput, plans: Plans) -> Plan:
        """Take the current load and costs, which `choose` needs. Returns the plan for a typical request."""
        self._throughput, self._plans = throughput, plans
        self._plan = plans.best(self._overall.chance(_PRIOR, _PRIOR_WEIGHT))
        self._may_probe = self._policy.adaptive and bool(plans.best(_HOPEFUL).depth)
        return self._plan

    def choose(self, request: TargetRequest) -> int:
        plan = self._plans.best(self.acceptance(request), self._plan)
        if plan.depth:
            saved_s = 1 / self._plans.plain_per_s - 1 / plan.tokens_per_s
            if self._catch_up_s(request) <= saved_s * (request.max_length - len(request.tokens)):
                return plan.depth
        return self._probe(request) if self._may_probe else 0

    def observe(self, request: TargetRequest, successes: float, trials: float) -> None:
        if not self._plans.best(self.acceptance(request), self._plan).depth:
            # A probe that passes saves a plain step. So a draft that has turned good pays for the next at once.
            self._probe_credit_s += successes / self._plans.plain_per_s
        request.acceptance.add(successes, trials, _REQUEST_MEMORY)

    def observe_batch(self, successes: float, trials: float) -> None:
        self._overall.add(successes, trials, _OVERALL_MEMORY)

    def acceptance(self, request: TargetRequest) -> float:
        return request.acceptance.chance(self._overall.chance(_PRIOR, _PRIOR_WEIGHT), _OVERALL_WEIGHT)

    def _catch_up_s(self, request: TargetRequest) -> float:
        """What it costs to give the request the draft KV that plain steps, or a skipped prefill, left out."""
        lag = len(request.tokens) - request.route.num_kv_tokens if request.route else 0
        is_overlapped = request.state is WAITING and not self._throughput.stages_share
        if is_overlapped or lag <= self._policy.depth + 1:
            return 0.0
        return self._throughput.draft_s(Load(0, 0, lag))

    def _probe(self, request: TargetRequest) -> int:
        """One proposal, when plain steps have saved up for it."""
        context = len(request.tokens)
        if request.state is WAITING or context + self._policy.depth >= request.max_draft_length:
            return 0
        self._probe_credit_s += _PROBE_SHARE * min(PLAIN_REVIEW_TOKENS, request.rounds_left) / self._plans.plain_per_s
        cost_s = self._catch_up_s(request) + self._throughput.draft_s(Load(1, context))
        if self._probe_credit_s < cost_s:
            return 0
        self._probe_credit_s -= cost_s
        self._counters.probes += 1
        return 1
