import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
from graphs import node, tensor
from ortkit.runtime import NativeBinding


def rows(count):
    return np.arange(4 * count, dtype=np.float32).reshape(count, 4)


@pytest.fixture
def pad(engine, provider):
    return engine.session(graphs.double(), provider=provider).scratchpad()


def test_memory_is_reused_as_shapes_change(pad):
    address = pad.run({"x": rows(8)})["y"].ctypes.data
    for count in (8, 3, 1, 8):
        y = pad.run({"x": rows(count)})["y"]
        assert_array_equal(y, 2 * rows(count))
        assert y.ctypes.data == address
    assert pad.nbytes == rows(8).nbytes


def test_growing_leaves_earlier_arrays_readable(pad):
    small = pad.run({"x": rows(1)})["y"]
    assert_array_equal(pad.run({"x": rows(500)})["y"], 2 * rows(500))
    pad.close()
    assert_array_equal(small, 2 * rows(1))


def test_an_output_may_be_fed_back(engine, provider):
    nodes = [node("Transpose", ["x"], ["y"])]
    proto = graphs.model(nodes, [tensor("x", ["a", "b"])], [tensor("y", ["b", "a"])])
    pad = engine.session(proto, provider=provider).scratchpad()
    state = expected = rows(50)
    for _ in range(4):
        state, expected = pad.run({"x": state})["y"], expected.T
        assert_array_equal(state, expected)


def test_shapes_that_depend_on_values_cost_one_extra_run(engine, provider, monkeypatch):
    runs, run = [], NativeBinding.run
    monkeypatch.setattr(NativeBinding, "run", lambda *given: runs.append(1) or run(*given))
    pad = engine.session(graphs.nonzero(), provider=provider).scratchpad()
    inputs = np.tril(np.ones((6, 6), np.float32))
    for x in inputs:
        assert_array_equal(pad.run({"x": x})["y"][0], np.flatnonzero(x))
    assert len(runs) == len(inputs) + 1


@pytest.mark.parametrize("declared", [["n", 4], None])
def test_the_steady_state_allocates_no_tensor_memory(engine, monkeypatch, declared):
    pad, x = engine.session(graphs.double(declared)).scratchpad(), rows(100_000)
    pad.run({"x": x})
    monkeypatch.delattr(NativeBinding, "outputs")  # the only way to the runtime's allocations
    tracemalloc.start()
    try:
        y = pad.run({"x": x})["y"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 100
    assert_array_equal(y, 2 * x)


def test_what_it_remembers_is_bounded(engine):
    pad = engine.session(graphs.double(None)).scratchpad()
    for count in range(1, 600):
        pad.run({"x": rows(count)})
    assert pad.nbytes <= 1.5 * rows(600).nbytes
    assert len(pad._state._outputs._seen) <= 256


def test_a_wrong_hint_does_not_leave_a_large_buffer(engine):
    inputs = [tensor("x", ["n"]), tensor("times", [None], np.int64)]
    proto = graphs.model([node("Expand", ["x", "times"], ["y"])], inputs, [tensor("y", ["n", "n"])])
    pad = engine.session(proto).scratchpad()
    assert pad.run({"x": np.ones(1000, np.float32), "times": np.int64([1, 1])})["y"].nbytes == 4000
    assert pad.nbytes == 4000


def test_it_does_not_keep_the_feeds(pad):
    x = rows(2).copy()
    alive = weakref.ref(x)
    pad.run({"x": x})
    del x
    assert alive() is None


def test_it_recovers_from_a_failed_run(engine):
    pad = engine.session(graphs.lookup()).scratchpad()
    for _ in range(2):
        with pytest.raises(ortkit.RunError):
            pad.run({"x": np.int64([0, 9])})
        assert pad.run({"x": np.int64([0, 2])})["y"].tolist() == [5, 7]
