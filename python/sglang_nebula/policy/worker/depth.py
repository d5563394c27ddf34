"""Adaptive depth: how many tokens each request proposes, for the most committed tokens a second."""

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.evidence import Evidence
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.target_request import WAITING, TargetRequest
from sglang_nebula.policy.worker.throughput import Throughput
from sglang_nebula.protocol.counters import Counters

# A request's acceptance starts from all requests', and that starts from a typical draft's. Weights are in trials.
_PRIOR, _PRIOR_WEIGHT, _OVERALL_MEMORY = 0.7, 2, 128
_OVERALL_WEIGHT, _REQUEST_MEMORY = 12, 32
_LEVELS = 32  # of acceptance, for each of which a choice is worked out once
# Speculation has costs that the rates leave out, such as its messages, so it must win by this much.
_MARGIN = 1.05
# The share of the time in plain steps that may be lost to probes. There are none under a load at which even a
# draft with this acceptance would not pay.
_PROBE_SHARE, _HOPEFUL = 0.01, 0.85
# A request that takes plain steps is looked at again after this many, so that they cost no more than SGLang's own.
PLAIN_REVIEW_TOKENS = 8


def tokens_per_round(acceptance: float, depth: int) -> float:
    return sum(acceptance**index for index in range(depth + 1))


class DepthControl:
    """A request gets the depth that would be best if all requests were like it."""

    def __init__(self, policy: Policy, counters: Counters) -> None:
        self._policy = policy
        self._counters = counters
        self._overall = Evidence()
        self._probe_credit_s = 0.0
        self._rates: list[float] = []  # rounds a second, by depth
        self._choices: dict[int, tuple[int, float]] = {}

    def update(self, throughput: Throughput, requests: int, context: float) -> int:
        """Take the current load and costs, which `choose` needs. Returns a typical request's depth."""
        self._throughput = throughput
        depths = range(self._policy.depth + 1)
        self._rates = [throughput.rounds_per_s(requests, context, depth, depth) for depth in depths]
        self._choices.clear()
        return self._best(self._overall.chance(_PRIOR, _PRIOR_WEIGHT))[0]

    def choose(self, request: TargetRequest) -> int:
        depth, saved_s = self._best(self._acceptance(request))
        if depth and self._catch_up_s(request) <= saved_s * (request.max_length - len(request.tokens)):
            return depth
        return self._probe(request)

    def observe(self, request: TargetRequest, successes: float, trials: float) -> None:
        if self._rates[0] and not self._best(self._acceptance(request))[0]:
            # A probe that passes saves a plain step. So a draft that has turned good pays for the next at once.
            self._probe_credit_s += successes / self._rates[0]
        self._overall.add(successes, trials, _OVERALL_MEMORY)
        request.acceptance.add(successes, trials, _REQUEST_MEMORY)

    def _acceptance(self, request: TargetRequest) -> float:
        return request.acceptance.chance(self._overall.chance(_PRIOR, _PRIOR_WEIGHT), _OVERALL_WEIGHT)

    def _best(self, acceptance: float) -> tuple[int, float]:
        """The depth, and the seconds that it saves on each token."""
        level = round(acceptance * _LEVELS)
        if level not in self._choices:
            tokens_per_s = [tokens_per_round(level / _LEVELS, depth) * rate for depth, rate in enumerate(self._rates)]
            best = max(tokens_per_s)
            pays = best > _MARGIN * tokens_per_s[0]
            self._choices[level] = (tokens_per_s.index(best), 1 / tokens_per_s[0] - 1 / best) if pays else (0, 0.0)
        return self._choices[level]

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
        can_draft = request.state is not WAITING and context + self._policy.depth < request.max_draft_length
        if not can_draft or not self._best(_HOPEFUL)[0]:
            return 0
        self._probe_credit_s += _PROBE_SHARE * min(PLAIN_REVIEW_TOKENS, request.rounds_left) / self._rates[0]
        cost_s = self._catch_up_s(request) + self._throughput.draft_s(Load(1, context))
        if self._probe_credit_s < cost_s:
            return 0
        self._probe_credit_s -= cost_s
        self._counters.probes += 1
        return 1
