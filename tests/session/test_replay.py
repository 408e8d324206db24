"""`capture_graph` on the providers that really capture."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphs
import ortkit
from ortkit.session import replayed_runs
from ortkit.session.replay import loading, runner
from ortkit.session.replay.captured import CapturedGraph

equal = np.testing.assert_array_equal


@pytest.fixture(params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("webgpu", "cuda")])
def provider(request):
    return request.param


@pytest.fixture
def session(engine, provider):
    return engine.session(sum_times_x(), provider=provider, capture_graph="all")


def sum_times_x():
    nodes = [graphs.node("Add", ["x", "b"], ["t"]), graphs.node("Mul", ["t", "x"], ["y"])]
    inputs = [graphs.tensor(name, ("n", 4)) for name in "xb"]
    return graphs.model(nodes, inputs, [graphs.tensor(name, ("n", 4)) for name in "yt"])


def check(run, rows, x, b=1):
    feeds = {"x": np.full((rows, 4), x, np.float32), "b": np.full((rows, 4), b, np.float32)}
    results = run(feeds)
    equal(results["y"], np.full((rows, 4), (x + b) * x, np.float32), strict=True)
    return results


def window():
    """Twice a slice of x."""
    nodes = [
        graphs.node("Slice", ["x", "start", "end"], ["t"]),
        graphs.node("Add", ["t", "t"], ["y"]),
    ]
    inputs = [
        graphs.tensor("x", (8,)),
        *(graphs.tensor(n, (1,), np.int64) for n in ("start", "end")),
    ]
    return graphs.model(nodes, inputs, [graphs.tensor("y", ("m",))])


def window_at(start):
    return {"x": np.arange(8, dtype="f"), "start": np.array([start]), "end": np.array([start + 2])}


def test_shapes_that_recur_are_replayed_beside_others(session):
    kept = [check(session.run, rows, x) for x in range(12) for rows in (2, 5)]
    assert replayed_runs(session) >= 16
    for x in range(6):
        for rows in (2, 10 + x, 5):
            check(session.run, rows, x)
    equal(kept[-1]["y"], 12 * 11)
    assert len(session._runner._nothing_resident.graphs) == 2


def test_scratchpads_and_chosen_outputs_are_replayed(session):
    pad = session.scratchpad()
    addresses = {check(pad.run, 3, x)["y"].ctypes.data for x in range(6)}
    assert (len(addresses), replayed_runs(session)) == (1, 3)
    for x in range(6):
        assert list(check(lambda feeds: session.run(feeds, ["y"]), 3, x)) == ["y"]
    assert replayed_runs(session) == 6


def test_a_pool_replays_for_callers_that_come_and_go(engine, provider):
    with engine.pool(sum_times_x(), provider=provider, capture_graph="all", pool_size=2) as pool:
        for _ in range(4):
            with ThreadPoolExecutor(4) as callers:
                list(callers.map(lambda x: check(pool.run, 2 + x % 2, x), range(20)))
        assert sum(map(replayed_runs, set(pool.sessions))) > 40
        assert all(len(each._runner._nothing_resident.graphs) <= 2 for each in pool.sessions)


@pytest.mark.parametrize(("limit", "value"), [("MOST_GRAPHS", 2), ("MOST_BUFFER_BYTES", 64 * 3)])
def test_graphs_and_their_memory_are_bounded(session, monkeypatch, limit, value):
    monkeypatch.setattr(runner, limit, value)
    for x in range(4):
        for rows in range(1, 6):
            check(session.run, rows, x)
    assert len(session._runner._nothing_resident.graphs) == 2


@pytest.mark.parametrize("capture_graph", [True, "all"])
def test_a_model_that_reads_an_input_on_the_host_is_not_captured(engine, provider, capture_graph):
    session = engine.session(window(), provider=provider, capture_graph=capture_graph)
    assert "(Slice) reads values from input" in session.unapplied["capture_graph"]
    assert session.options.capture_graph is False
    binding = session.bind(feeds := window_at(0))
    for start in range(5):
        equal(session.run(window_at(start))["y"], [2 * start, 2 * start + 2])
        feeds["start"][0], feeds["end"][0] = start, start + 2
        binding.run()
        equal(binding.outputs["y"].to_numpy(), [2 * start, 2 * start + 2])


def test_a_frozen_input_that_the_analysis_missed_is_caught(engine, provider, monkeypatch):
    monkeypatch.setattr(loading, "why_not_replayable", lambda graph: None)
    session = engine.session(window(), provider=provider, capture_graph="all")
    for _ in range(5):
        session.run(window_at(0))
    assert replayed_runs(session) == 3
    with pytest.warns(RuntimeWarning, match="not replayed: 'y' differed"):
        equal(session.run(window_at(3))["y"], [6, 8])
    equal(session.run(window_at(4))["y"], [8, 10])


def test_a_graph_that_another_shape_spoils_is_dropped(session, monkeypatch):
    for x in range(5):
        check(session.run, 2, x)
    check(session.run, 7, 1)
    monkeypatch.setattr(CapturedGraph, "_upload", lambda *arguments: None)
    with pytest.warns(RuntimeWarning, match=r"Runs of x \[2, 4\], b \[2, 4\] are not replayed"):
        check(session.run, 2, 9)
    check(session.run, 2, 10)


def test_a_model_that_the_runtime_cannot_capture_runs_plainly(engine, provider):
    x, y = (graphs.tensor(name, (2, 2)) for name in "xy")
    steps = [("Neg", ["x"], ["a"]), ("Hardmax", ["a"], ["b"]), ("Neg", ["b"], ["y"])]
    model = graphs.model([graphs.node(*step) for step in steps], [x], [y])
    session = engine.session(model, provider=provider, capture_graph="all")
    assert "the runtime cannot capture it" in session.unapplied["capture_graph"]
    equal(session.run({"x": np.eye(2, dtype="f")})["y"], [[0, -1], [-1, 0]])


def test_bad_feeds_and_closing_fail_as_without_replay(session):
    for x in range(4):
        check(session.run, 2, x)
    with pytest.raises(ortkit.InputError, match=r"must have shape \[n, 4\]"):
        session.run({name: np.zeros((2, 5), np.float32) for name in "xb"})
    check(session.run, 0, 1), check(session.run, 0, 1), check(session.run, 0, 1)
    session.close()
    with pytest.raises(ortkit.ClosedError):
        check(session.run, 2, 1)


def test_a_captured_binding_reads_new_values(engine, provider):
    session = engine.session(sum_times_x(), provider=provider, capture_graph=True)
    x = np.zeros((2, 4), np.float32)
    binding = session.bind({"x": x, "b": np.ones_like(x)})
    for value in range(5):
        x[...] = value
        binding.run()
        check(session.run, 3, value)
        equal(binding.outputs["y"].to_numpy(), (value + 1) * value)
    assert replayed_runs(session) is None
