"""Throughput against time per token, for each kind of deployment."""

from textwrap import fill
from typing import TYPE_CHECKING

from sglang_nebula.tools.labels import Label, add_labels
from sglang_nebula.tools.plan.candidates import Kind
from sglang_nebula.tools.plan.search import Found
from sglang_nebula.tools.plan.trials import Limits, Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A palette that colour-blind readers can tell apart.
_STYLES = {
    "plain": ("#555555", "^"),
    "colocated": ("#D55E00", "s"),
    "pipelined": ("#CC79A7", "v"),
    "auto": ("#009E73", "D"),
    "pooled": ("#0072B2", "o"),
    "spexis": ("#E69F00", "P"),
}


def plot_plan(
    found: dict[Kind, Found], names: dict[Kind, str], winner: Trial | None, limits: Limits, title: str
) -> "Figure":
    from matplotlib.figure import Figure  # slow, and most runs draw nothing
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(10, 6.5), dpi=110, layout="constrained")
    figure.suptitle(fill(f"{title} Numbers are clients.", 130), fontsize=10)
    axes, labels = figure.subplots(), []
    for kind, name in names.items():
        if curve := _frontier(found[kind].curve):
            color, marker = _STYLES[kind]
            axes.plot(*zip(*map(_point, curve), strict=True), color=color, marker=marker, markersize=5, label=name)
            labels += [Label(str(each.goal.workload.clients), _point(each), color) for each in curve]
    if winner:
        axes.plot(
            *_point(winner), "*", color="black", markersize=14, fillstyle="none", label="The winner, under your load"
        )
    for limit, name, style in zip(limits, ("mean", "p99"), (":", "--"), strict=False):
        if limit:
            axes.axvline(limit, color="black", linestyle=style, linewidth=1, label=f"Limit on the {name}")
    axes.set(xlabel="mean time per token, ms (lower is better)", ylabel="tokens/s (higher is better)")
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    add_labels(axes, labels)
    return figure


def _frontier(trials: list[Trial]) -> list[Trial]:
    """Without those that another clearly beats on both counts."""
    points = list(map(_point, trials))
    return [
        each for each, (x, y) in zip(trials, points, strict=True) if not any(a < 0.97 * x and b > y for a, b in points)
    ]


def _point(trial: Trial) -> tuple[float, float]:
    return trial.summary.time_per_token_ms or trial.summary.time_to_first_token_ms, trial.tokens_per_s
