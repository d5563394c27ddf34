"""Plots, and traces for Perfetto."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from sglang_nebula.policy.timeline import TRACKS, activities, in_order, trace_events
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.tools.sim.records import Records
from sglang_nebula.tools.sim.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A palette that colour-blind readers can tell apart.
_ACTIVITIES = {"round": "#0072B2", "prefill": "#56B4E9", "restore": "#D55E00", "write-back": "#009E73"}
_SHOWN_WORKERS_A_STAGE = 6
_SHOWN_PASSES = 30


def write_trace(records: Records, summary: Summary, path: Path) -> None:
    events = trace_events(activities(records.passes, records.copies))
    path.write_text(
        json.dumps({"traceEvents": events, "metadata": {"method": summary.method, "profile": summary.profile}})
    )


def _figure(title: str, summary: Summary, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow, and most runs draw nothing

    figure = Figure(figsize=(10, height), dpi=110, layout="constrained")
    figure.suptitle(f"{title}\n{fill(f'{summary.method.capitalize()}, from the {summary.profile}', 120)}", fontsize=10)
    return figure


def plot_run(records: Records, summary: Summary, path: Path) -> None:
    """The rate of rounds over the run, above a timeline of its middle."""
    names = in_order(each.worker for each in records.passes)
    workers = [name for name in names if int(name.split("-")[1]) < _SHOWN_WORKERS_A_STAGE]
    title = f"{summary.policy} on {summary.devices} devices: {summary.tokens_per_s:,.0f} tokens/s"
    figure = _figure(title, summary, 4.5 + 0.45 * len(workers))
    rates, timeline = figure.subplots(2, 1, height_ratios=[2.5, 1 + 0.45 * len(workers)])

    verifications = [each for each in records.passes if each.stage is TARGET]
    [(busiest, num_passes)] = Counter(each.worker for each in verifications).most_common(1)
    bins = max(min(num_passes // 8, 40), 1)
    weights = [each.rounds * bins / summary.seconds for each in verifications]
    rates.hist([each.end for each in verifications], bins, (0, summary.seconds), weights=weights, color="#9ecae1")
    rates.axhline(summary.rounds_per_s, color="#0072B2", label=f"middle 80%: {summary.rounds_per_s:,.0f}")
    rates.set(xlabel="seconds", ylabel="rounds/s", xlim=(0, summary.seconds))
    rates.legend(loc="lower center")

    own = [each for each in verifications if each.worker == busiest]
    shown = own[max(len(own) - _SHOWN_PASSES, 0) // 2 :][:_SHOWN_PASSES]
    left, right = shown[0].start, shown[-1].end
    bars = defaultdict(list)
    for worker, activity, start, end, _ in activities(records.passes, records.copies):
        if worker in workers and start < right and end > left:
            bars[activity, workers.index(worker)].append((start, end - start))
    labelled = set()
    for (activity, row), spans in bars.items():
        extent = {"restore": (row + 0.12, 0.14), "write-back": (row + 0.28, 0.14)}.get(activity, (row - 0.4, 0.5))
        edges = {"edgecolor": "white", "linewidth": 0.6} if TRACKS[activity] == "compute" else {}
        label = None if activity in labelled else activity
        timeline.broken_barh(spans, extent, **{"color": _ACTIVITIES[activity], "label": label, **edges})
        labelled.add(activity)
    timeline.set(xlabel="seconds", xlim=(left, right), ylim=(len(workers) - 0.5, -0.5))
    timeline.set_yticks(range(len(workers)), workers)
    figure.legend(*timeline.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
