"""A sweep's results, as a table and as a plot."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from sglang_nebula.tools.labels import Label, add_labels
from sglang_nebula.tools.sweep.points import Level, Point

# A palette that colour-blind readers can tell apart.
_COLORS, _MARKERS = ("#0072B2", "#D55E00", "#009E73", "#555555", "#CC79A7", "#E69F00"), "os^Dv"


def rows(points: Sequence[Point]) -> list[list[str]]:
    load = "clients" if any(point.clients for point in points) else "rate"
    header = [
        "server",
        load,
        "requests",
        "tokens/s",
        "first token, ms",
        "p99",
        "ms/token",
        "p99",
        "tokens/round",
        "acceptance",
    ]
    return [header, *map(_row, points)]


def _row(point: Point) -> list[str]:
    figures = (
        point.tokens_per_s,
        point.mean_time_to_first_token_ms,
        point.p99_time_to_first_token_ms,
        point.mean_time_per_token_ms,
        point.p99_time_per_token_ms,
    )
    drafts = ("-" if each is None else f"{each:.2f}" for each in (point.tokens_per_round, point.acceptance))
    return [point.server, _load(point), str(point.requests), *(f"{each:,.1f}" for each in figures), *drafts]


def _load(point: Point) -> str:
    return str(Level(point.requests, point.clients, point.rate))


def plot(points: Sequence[Point], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(10, 4.5), dpi=110, layout="constrained")
    figure.suptitle(f"Measured. Numbers are {'clients' if points[0].clients else 'request rates'}.", fontsize=10)
    panels = {"mean_time_per_token_ms": "time per token", "mean_time_to_first_token_ms": "time to first token"}
    labels = defaultdict[Any, list[Label]](list)
    for axes, (field, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for server, color, marker in zip(
            dict.fromkeys(each.server for each in points), cycle(_COLORS), cycle(_MARKERS)
        ):
            own = sorted(
                (each for each in points if each.server == server), key=lambda each: each.clients or each.rate or 0
            )
            places = [(each.tokens_per_s, getattr(each, field)) for each in own]
            axes.plot(*zip(*places, strict=True), color=color, marker=marker, label=server)
            labels[axes] += [Label(_load(each), place, color) for each, place in zip(own, places, strict=True)]
        axes.set(
            xlabel="output tokens/s (higher is better)", ylabel=f"mean {label}, ms", xlim=(0, None), ylim=(0, None)
        )
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="upper left")
    for axes, beside in labels.items():
        add_labels(axes, beside)
    figure.savefig(path)
