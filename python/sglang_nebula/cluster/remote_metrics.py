"""Carries SGLang's counters and histograms from workers on Ray to the server's `/metrics`.

The HTTP server adds up the files in Prometheus' multiprocess folder, which another machine cannot reach. So such a
worker counts in memory, its heartbeats say what has risen, and the router writes that into the folder.

Prometheus picks its mode as it is imported, by a variable that the launcher sets, so it is imported late.
"""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from sglang_nebula.protocol.workers import MetricKind, Rise, Series

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_READ_S = 1.0  # between readings, each of which takes the interpreter from the worker's loop


class MetricsReader:
    """A worker's side, for its heartbeat thread."""

    def __init__(self, registry: Any = None) -> None:
        from prometheus_client import REGISTRY

        self._registry: Any = registry or REGISTRY
        self._sent: dict[Series, float] = {}
        self._read_at = -math.inf

    def take(self, now: float) -> list[Rise]:
        """Since the last call. A new series is there even at 0."""
        if now - self._read_at < _READ_S:
            return []
        self._read_at = now
        values = {series: value for series, value in self._read() if value != self._sent.get(series)}
        rises = [Rise(series, value - self._sent.get(series, 0.0)) for series, value in values.items()]
        self._sent |= values
        return rises

    def _read(self) -> Iterator[tuple[Series, float]]:
        """As the folder holds them: a bucket without those below it, and a histogram without its count."""
        for family in self._registry.collect():
            if not family.name.startswith("sglang:") or family.type not in get_args(MetricKind):
                continue
            below = 0.0
            for name, labels, value, *_ in family.samples:
                suffix = name.removeprefix(family.name)
                if suffix == "_bucket":
                    value, below = value - below, 0.0 if labels["le"] == "+Inf" else value
                elif suffix == "_created" or (family.type, suffix) == ("histogram", "_count"):
                    continue
                yield Series(family.type, family.name, name, tuple(labels.items()), family.documentation), value


class MetricsWriter:
    """The router's side. What it has written stays when a worker exits, as a local worker's files do."""

    def __init__(self) -> None:
        self._value_class: Any = None
        self._values: dict[Series, Any] = {}

    def add(self, rises: Iterable[Rise]) -> None:
        for series, amount in rises:
            if series not in self._values:
                self._values[series] = self._open(series)
            self._values[series].inc(amount)

    def _open(self, series: Series) -> Any:
        from prometheus_client.values import MultiProcessValue

        # In files of their own, since the router's collector has some of the same series.
        self._value_class = self._value_class or MultiProcessValue(lambda: f"remote{os.getpid()}")
        labels = dict(series.labels)
        return self._value_class(series.kind, series.family, series.name, labels, labels.values(), series.meaning)
