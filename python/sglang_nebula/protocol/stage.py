"""The two stages of a round. Each has its own model, pool of workers and host arena."""

from enum import StrEnum


class Stage(StrEnum):
    DRAFT = "draft"
    TARGET = "target"


# For the scheduler's inner loops: in Python 3.11, reading a member from its enum costs as much as a call.
DRAFT, TARGET = Stage.DRAFT, Stage.TARGET
