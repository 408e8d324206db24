"""Percentiles, Prometheus metrics and the log."""

import logging

import numpy as np
import prometheus_client
import pytest

import graphs
import ortkit
from isolation import run_isolated
from ortkit import Batching
from ortkit.metrics import PoolCollector
from ortkit.serving.stats import Histogram
from pools import clear_every_graph, together

rng = np.random.default_rng(0)


def rows(count):
    return [{"x": rng.random((1, 4), np.float32)} for _ in range(count)]


def test_percentiles_are_within_five_percent():
    histogram, seconds = Histogram(), rng.lognormal(-5, 2, 5000)
    assert histogram.percentiles(50) == [0]
    for each in seconds:
        histogram.add(each)
    expected = np.percentile(seconds, [50, 90, 99], method="inverted_cdf")
    np.testing.assert_allclose(histogram.percentiles(50, 90, 99), expected, rtol=0.05)
    assert histogram.count_up_to(0.025) == (seconds <= 0.025).sum()
    for beyond in (0, 1e9):
        histogram.add(beyond)
    assert histogram.count_up_to(np.inf) == 5002


def test_stats_give_the_percentiles_of_the_futures_own_times(engine):
    pool = engine.pool(graphs.double())
    futures = [pool.submit(feeds) for feeds in rows(200)]
    pool.close()
    stats, times = pool.stats(), [future.queue_ms + future.compute_ms for future in futures]
    expected = np.percentile(times, [50, 90, 95, 99], method="inverted_cdf")
    found = stats.p50_ms, stats.p90_ms, stats.p95_ms, stats.p99_ms
    np.testing.assert_allclose(found, expected, rtol=0.05)


def test_prometheus_reads_every_pool(engine):
    busy, idle = (engine.pool(graphs.double(), batching=Batching()) for _ in range(2))
    registry = prometheus_client.CollectorRegistry()
    registry.register(PoolCollector({"busy": busy, "idle": idle}))
    together(busy, [*rows(16), {}])
    busy.close()
    stats = busy.stats()

    def value(name, pool="busy", **labels):
        return registry.get_sample_value(f"ortkit_pool_{name}", {"pool": pool, **labels})

    assert value("requests_total", outcome="failed") == 1
    assert value("queue_seconds_count") == value("batch_size_sum") == stats.completed
    assert value("compute_seconds_sum") * 1000 / stats.completed == pytest.approx(
        stats.mean_compute_ms
    )
    assert value("batch_size_bucket", le="8.0") - value("batch_size_bucket", le="4.0") == 2
    assert value("latency_seconds_count", "idle") == value("waiting") == value("held_back") == 0
    assert b"# TYPE ortkit_pool_queue_seconds histogram" in prometheus_client.generate_latest(
        registry
    )
    with pytest.raises(ortkit.OptionsError, match="by name"):
        PoolCollector(busy)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_decisions_are_logged_and_requests_are_not(engine, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "ortkit.serving")
    together(engine.pool(graphs.double(), batching=Batching()), rows(100))
    assert [record.getMessage() for record in caplog.records] == [
        "<ModelProto>: requests merge up to 8 rows, padded along no dim"
    ]
    clear_every_graph(monkeypatch)
    mixes = graphs.unary("Softmax", opset=17)
    mixes.graph.node[0].attribute.extend(graphs.node("Softmax", [], [], axis=0).attribute)
    with engine.pool(mixes, batching=Batching()) as pool:
        together(pool, rows(100))
    assert "requests run one at a time for now" in caplog.text
    assert len(caplog.records) == 3


def test_the_log_is_silent_by_default():
    code = """
        import contextlib, sys
        import graphs, ortkit

        sys.stderr = sys.stdout
        with ortkit.Engine().pool(graphs.double()) as pool, contextlib.suppress(ortkit.ModelError):
            pool.reload("absent.onnx")
    """
    assert "goes on serving" not in run_isolated(code)
