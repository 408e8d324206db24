"""A session with Python kernels is an ordinary session."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
import routes
from graphs import node, tensor
from operators import MIX, REPEAT, custom, model, operator, sandwich

X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)


def expected(x):
    return -np.tile(np.maximum(x, 0), (1, 3))


@pytest.fixture
def engine():
    with ortkit.Engine(operators=[REPEAT, MIX]) as engine:
        yield engine


@pytest.fixture
def session(engine, provider):
    return engine.session(sandwich(), provider=provider)


@pytest.mark.parametrize("route", routes.ALL)
def test_every_route_takes_arrays_and_tensors(session, route):
    for x in (X, X[:1], X[:0]):
        assert_array_equal(route(session, {"x": x})["y"], expected(x), strict=True)
    assert_array_equal(route(session, {"x": session.device.from_host(X)})["y"], expected(X))


@pytest.mark.parametrize("route", routes.ALL)
def test_a_kernel_alone_and_outputs_that_nothing_computes(engine, provider, route):
    outputs = [tensor("y", None), tensor("x", ["n", 4]), tensor("w", [1])]
    alone = model([custom("Repeat", ["x"], ["y"])], None, outputs, {"w": np.float32([7])})
    session = engine.session(alone, provider=provider)
    for feed in (X, session.device.from_host(X)):
        results = route(session, {"x": feed})
        assert_array_equal(results["y"], np.tile(X, (1, 2)))
        assert_array_equal(results["x"], X)
        assert not np.shares_memory(results["x"], X)
        assert results["w"] == 7
        results["w"][0] = 0


def test_it_describes_itself(session, provider):
    assert dict(session.inputs) == {"x": ortkit.TensorSpec(("n", 4), np.float32)}
    assert dict(session.outputs) == {"y": ortkit.TensorSpec((None, 12), np.float32)}
    assert session.placement() == {provider: 2, "python": 1}
    assert session.run_tensors({"x": X})["y"].device is session.device
    session.shrink_memory()


def test_a_binding_reads_and_writes_the_callers_buffers(session):
    x, y = X.copy(), np.empty((2, 12), np.float32)
    binding = session.bind({"x": x}, out={"y": y})
    for _ in range(3):
        x += 1
        binding.run()
        assert_array_equal(y, expected(x))
    with pytest.raises(ortkit.InputError, match=r"'y' has shape \[2, 12\]"):
        session.bind({"x": x}, out={"y": np.empty((3, 12), np.float32)}).run()


def test_a_scratchpad_reuses_its_memory(session):
    pad = session.scratchpad()
    assert np.shares_memory(pad.run({"x": X})["y"], pad.run({"x": X[:1]})["y"])


def test_only_the_kernels_behind_the_outputs_asked_for_run():
    nodes = [custom("Mine", ["x"], ["y"]), custom("Repeat", ["x"], ["z"])]
    engine = ortkit.Engine(operators=[REPEAT, operator(lambda *_: 1 / 0)])
    session = engine.session(model(nodes, None, [tensor("y", None), tensor("z", None)]))
    assert list(session.run({"x": X}, outputs=["z"])) == ["z"]
    with pytest.raises(ortkit.RunError, match="ZeroDivisionError"):
        session.run({"x": X})


def test_pools_and_threads(engine, session, provider):
    feeds = [{"x": np.full((rows % 5 + 1, 4), rows, np.float32)} for rows in range(24)]
    with engine.pool(sandwich(), provider=provider, pool_size=2) as pool:
        pooled = list(pool.map(feeds))
    with ThreadPoolExecutor(4) as threads:
        threaded = list(threads.map(session.run, feeds))
    for feed, *results in zip(feeds, pooled, threaded, strict=True):
        for result in results:
            assert_array_equal(result["y"], expected(feed["x"]))


def test_a_batching_pool(engine):
    proto = sandwich()
    proto.graph.output[0].CopyFrom(tensor("y", ["n", 12]))
    feeds = [{"x": X + offset} for offset in range(12)]
    with engine.pool(proto, batching=ortkit.Batching()) as pool:
        for feed, result in zip(feeds, pool.map(feeds), strict=True):
            assert_array_equal(result["y"], expected(feed["x"]))


def test_dims_and_bad_feeds(engine):
    session = engine.session(sandwich(), dims={"n": 2})
    assert (session.inputs["x"].shape, session.outputs["y"].shape) == ((2, 4), (2, 12))
    assert session.options.dims == {"n": 2}
    for feed, reason in ((X[:1], "dim 0 is 1"), (X.astype(int), "must be float32")):
        with pytest.raises(ortkit.InputError, match=reason):
            session.run({"x": feed})
    with pytest.raises(ortkit.OptionsError, match="no dim 'm'"):
        engine.session(sandwich(), dims={"m": 2})


def test_closing_lets_a_run_finish_and_then_frees_the_pieces():
    started, closed = threading.Event(), threading.Event()

    def wait(inputs, outputs, attributes):
        started.set()
        closed.wait(30)
        outputs[0][...] = inputs[0]

    proto = model([custom("Mine", ["x"], ["a"]), node("Neg", ["a"], ["y"])])
    session = ortkit.Engine(operators=[operator(wait)]).session(proto)
    piece = weakref.ref(session._model.pieces[0])
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(session.run, {"x": X})
        started.wait(30)
        session.close()
        closed.set()
    assert_array_equal(running.result()["y"], -X)
    gc.collect()
    assert piece() is None
    for route in routes.ALL:
        with pytest.raises(ortkit.ClosedError):
            route(session, {"x": X})


def test_a_stopped_request_runs_no_further_kernel():
    calls, started, stopped = [], threading.Event(), threading.Event()

    def wait(inputs, outputs, attributes):
        calls.append(None)
        started.set()
        stopped.wait(30)

    async def cancel_under_way(pool):
        task = asyncio.create_task(pool.run_async({"x": X}))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.wait([task])

    proto = model([custom("Mine", ["x"], ["a"]), custom("Mine", ["a"], ["y"])])
    with ortkit.Engine(operators=[operator(wait)]).pool(proto) as pool:
        asyncio.run(cancel_under_way(pool))
        stopped.set()
    assert len(calls) == 1


@pytest.mark.parametrize("route", routes.ALL)
def test_a_failing_kernel_is_a_run_error_and_the_session_stays_usable(route):
    def picky(inputs, outputs, attributes):
        if inputs[0].min() < 0:
            raise ValueError("negative")
        outputs[0][...] = inputs[0]

    proto = model([custom("Mine", ["x"], ["y"], name="picky")])
    session = ortkit.Engine(operators=[operator(picky)]).session(proto)
    with pytest.raises(ortkit.RunError, match=r"'picky'.*Mine.*ValueError: negative") as caught:
        route(session, {"x": X})
    assert isinstance(caught.value.__cause__, ValueError)
    assert_array_equal(route(session, {"x": abs(X)})["y"], abs(X))


def test_an_engines_operators_are_its_own(engine):
    assert engine.session(graphs.double()).placement() == {"cpu": 1}
    with pytest.raises(ortkit.ModelError, match=r"com.example:Repeat.*an Operator with a kernel"):
        ortkit.Engine().session(sandwich())
