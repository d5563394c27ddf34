"""The settings that a pipeline's stages share."""

from dataclasses import dataclass
from pathlib import Path

from sglang_nebula.policy.settings import Policy


@dataclass(frozen=True, kw_only=True)
class PipelinePolicy(Policy):
    stages: int  # `depth` is one less
    drop_share: float | None = None  # of a step's guesses, or None to go by their acceptance
    adapter: Path | None = None  # the folder of the one that guesses are made with
    needs_head: bool = True  # the first stage does, unless its adapter has an output layer


def of_pipeline(policy: Policy) -> PipelinePolicy:
    assert isinstance(policy, PipelinePolicy)
    return policy
