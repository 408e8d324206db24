import threading
import time

import numpy as np
import pytest

import graphs
import ortkit
from graphs import node, tensor
from isolation import run_isolated
from ortkit.bench.demo import demo_model
from ortkit.bench.runner import Benchmark
from ortkit.bench.server import load, scenario
from ortkit.bench.settings import Settings
from ortkit.model.source import locate
from ortkit.runtime import NativeSession
from ortkit.samples import InputFlags

PAUSE_MS = 5


def serve(model=None, dims=(), options=None, **settings):
    settings = Settings(("server",), **{"iterations": 40, "warmup": 0} | settings)
    benchmark = Benchmark(options or ortkit.Options(), InputFlags(dims), settings)
    return benchmark.run(locate(model or graphs.double()))


def samples(report):
    return {result.path: np.array(result.samples_ms) for result in report.results}


def slowed(monkeypatch, owner, name):
    """A pause is a lower bound on a time, however busy the machine is."""
    original = getattr(owner, name)

    def slow(*arguments, **keywords):
        time.sleep(PAUSE_MS / 1000)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, slow)


def test_arrivals_are_poisson_at_the_rate():
    due = load.poisson_arrivals(200, 20_000, np.random.default_rng(0))
    gaps = np.diff(due)
    assert gaps.mean() == pytest.approx(5, rel=0.001)
    assert np.mean(gaps > 5) == pytest.approx(np.exp(-1), abs=0.01)
    per_second = np.bincount((due // 1000).astype(int))
    assert per_second.var() == pytest.approx(200, rel=0.3)


@pytest.mark.parametrize("callers", [1, 3])
def test_each_rate_splits_its_latency_into_queue_and_compute(callers):
    report = serve(rates=(1000, 2500.5), callers=callers)
    assert [(result.case, result.path, result.iterations) for result in report.results] == [
        (case, path, 40)
        for case in ("rate=1000", "rate=2500.5")
        for path in ("end_to_end", "queue", "compute")
    ]
    times = samples(report)
    assert np.all(times["end_to_end"] >= times["queue"] + times["compute"])
    assert np.all(times["compute"] > 0)
    for finding, rate in zip(report.findings, (1000, 2500.5), strict=True):
        assert finding.values.items() >= {"rate": rate, "sent": 40, "rejected": 0}.items()
        assert finding.values["batch_sizes"] == {1: 40}
        assert finding.values["answered_per_s"] <= rate * 1.0001


def test_a_slow_pool_does_not_slow_the_arrivals(monkeypatch):
    slowed(monkeypatch, NativeSession, "run")
    report = serve(rates=(100_000,))
    assert samples(report)["end_to_end"][-1] > 39 * PAUSE_MS
    [finding] = report.findings
    assert finding.values["sustained"] is False
    assert "NOT sustained" in finding.summary


def test_a_full_queue_is_counted_and_not_waited_for(monkeypatch):
    slowed(monkeypatch, NativeSession, "run")
    report = serve(options=ortkit.Options(queue_size=2), rates=(100_000,))
    [finding] = report.findings
    rejected = finding.values["rejected"]
    assert rejected > 0
    assert report.results[0].iterations + rejected == 40
    assert finding.values["sustained"] is False
    assert f"refused {rejected} of 40" in finding.summary


def test_a_late_sender_counts_in_the_latency_and_proves_nothing(monkeypatch):
    slowed(monkeypatch, load.Load, "_submit")
    report = serve(rates=(100_000,))
    assert samples(report)["end_to_end"][-1] > 39 * PAUSE_MS
    assert report.findings[0].values["sustained"] is not True
    assert "NOT" in report.findings[0].summary
    assert any("sent" in warning and "late" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("count", "delay_ms", "sustained"), [(100, 20, True), (100, 900, None), (5, 1, None)]
)
def test_a_steady_delay_is_sustained_only_in_a_run_long_enough_to_tell(count, delay_ms, sustained):
    steady = load.Load(None, [{}] * count)
    steady.due[:] = steady.sent[:] = 10 * np.arange(count)
    steady.queue[:], steady.compute[:], steady.answered[:] = 0, delay_ms, steady.due + delay_ms
    assert scenario._verdict(steady, 100, 1000 * count / steady.answered[-1])[0] is sustained


@pytest.mark.parametrize(
    ("delays", "growing"),
    [
        (np.full(100, 500.0), False),
        (np.where(np.arange(100) > 95, 900.0, 5), False),
        (5 + 0.2 * np.arange(100), False),
        (5 + 2.0 * np.arange(100), True),
    ],
    ids=["slow but steady", "one hiccup", "2% behind", "20% behind"],
)
def test_only_a_lasting_rise_is_a_queue(delays, growing):
    assert scenario.is_growing(10.0 * np.arange(100), delays) is growing


def test_without_a_rate_each_caller_waits_for_its_answer(monkeypatch):
    original, latest = ortkit.Pool.submit, {}

    def submit(pool, feeds):
        caller = threading.get_ident()
        assert caller not in latest or latest[caller].done()
        latest[caller] = original(pool, feeds)
        return latest[caller]

    monkeypatch.setattr(ortkit.Pool, "submit", submit)
    report = serve(callers=4)
    assert len(latest) == 4
    assert (report.results[0].case, report.findings[0].values["sustained"]) == ("callers=4", None)


def test_mixed_lengths_are_merged_and_the_warm_up_is_not_counted():
    options = ortkit.Options(batching=ortkit.Batching(pad={"sequence_length": 0}))
    dims = ["sequence_length=7,8,30"]
    report = serve(demo_model(), dims, options, rates=(100_000,), warmup=None)
    values = report.findings[0].values
    assert sum(size * runs for size, runs in values["batch_sizes"].items()) == 40
    assert values["mean_batch"] > 1
    assert 0 <= values["padding_waste"] < 1
    assert values["solo_reason"] is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_pool_that_stopped_merging_is_reported():
    nodes = [node("Softmax", ["x"], ["y"], axis=0)]
    model = graphs.model(nodes, [tensor("x", ["batch", 4])], [tensor("y", ["batch", 4])])
    report = serve(model, options=ortkit.Options(batching={}), callers=8, warmup=None)
    assert report.findings[0].values["solo_reason"]
    assert any("stopped merging" in warning for warning in report.warnings)


@pytest.mark.parametrize("rates", [None, (1000,)])
def test_a_failed_request_stops_the_run(monkeypatch, rates):
    original = ortkit.Pool.submit
    monkeypatch.setattr(ortkit.Pool, "submit", lambda pool, feeds: original(pool, {}))
    with pytest.raises(ortkit.InputError, match="'x' is missing"):
        serve(rates=rates, callers=2)


def test_looking_for_other_hooks_does_not_import_the_benchmark():
    code = """
        import sys, ortkit
        ortkit.Engine()._extensions.collect("ortkit_operators", object)
        assert "ortkit.bench.server" in sys.modules
        assert not {"ortkit.bench.scenarios", "onnx"} & sys.modules.keys()
    """
    run_isolated(code, prelude="")
