"""How long a request may be kept waiting for batch-mates (after NebulaSD). The router and workers share the rule."""

from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.settings import Policy, round_load
from sglang_nebula.protocol.stage import Stage


class DelayBound:
    def __init__(self, policy: Policy, stage: Stage, profile: Profile) -> None:
        self.round_s = profile.compute_s(round_load(stage, 1, policy.depth))
        self.interval_s = policy.service_interval * self.round_s
        self.slack_s = policy.slack * self.round_s

    def latest_start(self, ready_at: float, earliest_start: float) -> float:
        """For a request whose input comes at `ready_at`, and that could not start before `earliest_start` anyway."""
        due_at = ready_at + self.interval_s
        return (due_at if due_at > earliest_start else earliest_start) + self.slack_s
