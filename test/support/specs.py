"""Workers with round numbers for costs."""

from sglang_nebula.policy.costs import Curve, Profile
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.protocol.workers import Ready


def ready(stage, *, batch_limit=8, num_slots=4096, num_rows=256, page_size=1, round_s=0.01, free_tokens=4096, **more):
    """A worker whose round of depth 4 takes `round_s`, and longer in proportion for passes past `free_tokens`."""
    step_s = round_s / 4 if stage is DRAFT else round_s
    profile = Profile(Curve((free_tokens,), (step_s,)), Curve((100,), (round_s,)), 0.0, 1000, 1e9, 1e9)
    return Ready(stage, batch_limit, num_slots, num_rows, page_size, profile, **more)
