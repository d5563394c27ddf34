"""A worker's counters and histograms on their way into Prometheus' multiprocess folder."""

import msgspec
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary
from prometheus_client.multiprocess import MultiProcessCollector

from sglang_nebula.cluster.remote_metrics import FOLDER_VARIABLE, MetricsReader, MetricsWriter
from sglang_nebula.protocol.workers import Heartbeat


class Instruments:
    def __init__(self):
        self.registry = registry = CollectorRegistry()
        self.counter = Counter("sglang:tokens_total", "Tokens.", ["mode"], registry=registry)
        self.histogram = Histogram("sglang:wait_seconds", "Waits.", ["mode"], buckets=[1, 4], registry=registry)
        self.summary = Summary("sglang:balance", "Balance.", ["mode"], registry=registry)
        self.reader = MetricsReader(registry)

    def observe(self, mode, value):
        self.counter.labels(mode).inc(value)
        self.histogram.labels(mode).observe(value)
        self.summary.labels(mode).observe(value)

    def heartbeat(self, now):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(Heartbeat(rises=self.reader.take(now))), type=Heartbeat)


def samples(collector):
    return {
        (family.type, family.documentation, each.name, *sorted(each.labels.items())): each.value
        for family in collector.collect()
        for each in family.samples
        if not each.name.endswith("_created")
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    return MultiProcessCollector(None, str(tmp_path))


def test_the_folder_shows_what_one_process_would_have_counted_for_all_workers(folder):
    writer, workers, whole = MetricsWriter(), [Instruments(), Instruments()], Instruments()
    for now, (index, mode, value) in enumerate([(0, "a", 0.5), (0, "b", 2), (1, "a", 9), (0, "a", 3), (1, "c", 0)]):
        for each in (workers[index], whole):
            each.observe(mode, value)
        for each in workers:
            writer.add(each.heartbeat(now).rises)
        assert samples(folder) == samples(whole.registry) != {}


def test_a_heartbeat_has_only_what_has_risen_of_sglangs_and_that_once_a_second():
    worker = Instruments()
    Gauge("sglang:depth", "The router's to set.", registry=worker.registry).set(3)
    Counter("python_collections", "Not SGLang's.", registry=worker.registry).inc()
    assert worker.heartbeat(0.0).rises == []
    worker.observe("a", 2)
    assert worker.heartbeat(0.5).rises == []
    assert worker.heartbeat(1.0).rises
    worker.counter.labels("a").inc(5)
    assert [(series.name, amount) for series, amount in worker.heartbeat(2.0).rises] == [("sglang:tokens_total", 5)]
