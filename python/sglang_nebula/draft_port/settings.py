"""The settings of a server whose drafters answer the draft model's own requests too."""

from dataclasses import dataclass

from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

DRAFT_PRIORITY = 10
DRAFT_SHARE = 0.3


@dataclass(frozen=True, kw_only=True)
class PortPolicy(Policy):
    answering_stages: tuple[Stage, ...] = (TARGET, DRAFT)
    draft_priority: int = DRAFT_PRIORITY  # the most speculative batches in a row, or 0 to go by age alone
    draft_share: float = DRAFT_SHARE  # of a drafter's time, that own requests get if they want it


def with_port(policy: Policy, draft_priority: int, draft_share: float = DRAFT_SHARE) -> PortPolicy:
    shared = {name: value for name, value in vars(policy).items() if name != "answering_stages"}
    return PortPolicy(**shared, draft_priority=draft_priority, draft_share=draft_share)
