"""The scheduler's settings."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Policy:
    depth: int = 4
    draft_context: int = 1 << 31  # the most positions that a drafter can hold for one request
    prefill_chunk: int = 2048  # the most prefill tokens in one batch
    restore_full: bool = False  # the paper's rule: keep nothing on a device between rounds
    # The g and delta of Eq. 7, in units of the worker's time for a round of one request. Waiting any longer
    # for batch-mates would cost a request more than being served alone costs the others.
    service_interval: float = 1.0
    slack: float = 0.1
    # In the same units: how early a batch that cannot be filled is prepared, to allow for a wrong prediction.
    lead: float = 0.25


def headroom(depth: int) -> int:
    """Device slots that a request may need past its committed tokens: a verdict in flight, then a round."""
    return 2 * depth + 1
