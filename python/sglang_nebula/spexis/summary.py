"""A pipeline's periodic line in the log."""

from sglang_nebula.router.monitor import percent
from sglang_nebula.router.status import Status


def summarize(before: Status, after: Status, seconds: float) -> str:
    steps, rows, accepted, rejected = (
        after["pipeline"][field] - before["pipeline"][field] for field in ("steps", "rows", "accepted", "rejected")
    )
    tokens = after["scheduler"]["rounds"] - before["scheduler"]["rounds"]
    return (
        f"Spexis: {steps / seconds:.1f} steps/s, {rows / max(steps, 1):.1f} rows and "
        f"{tokens / max(steps, 1):.1f} tokens a step, "
        f"acceptance {percent(accepted, accepted + rejected)}, drop share {after['pipeline']['drop_share']:.2f}"
    )
