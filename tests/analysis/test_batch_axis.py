"""Pools, sample inputs and `inspect` find the same batch axis, and the graph decides it."""

import numpy as np
import pytest

import graphs
import ortkit
from graphs import model, node, tensor
from ortkit import Batching
from ortkit.lazy_model import Model
from ortkit.model.source import locate
from ortkit.samples import InputFlags, find_workload
from ortkit.tools.inspect import inspect_model
from pools import assert_as_if_alone, largest_batch

pytestmark = pytest.mark.filterwarnings("error")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, np.float32)


def recurrent(shape, op_type="LSTM", before=(), weights=None, state=None):
    """The layer reads "t" if there are nodes before it, and otherwise the input."""
    gates = 3 * GATES[op_type]
    operands = ["t" if before else "x", "w", "r", *(["", "", "h"] if state else [])]
    weights = {"w": noise(1, gates, 4), "r": noise(1, gates, 3), **(weights or {})}
    inputs = [tensor("x", shape), *([tensor("h", state)] if state else [])]
    nodes = [*before, node(op_type, operands, ["y"], hidden_size=3)]
    return model(nodes, inputs, [tensor("y", None)], weights)


def batch_axes(engine, proto):
    """The batch axes of the sample inputs, once `inspect` is seen to name the same dims."""
    source = locate(proto)
    axes = find_workload(engine.session(source), InputFlags()).batch_axes
    contract = inspect_model(engine, source)
    inspected = {dim.name for dim in contract.dims if "batch" in dim.meaning}
    assert inspected == {
        each.shape[axes[each.name]] for each in contract.inputs if each.name in axes
    }
    return axes


def assert_merges(engine, proto, *shapes, **batching):
    pool = engine.pool(proto, batching=Batching(**batching))
    requests = [dict(zip("xh", [noise(*s) for s in shapes], strict=False)) for _ in range(8)]
    assert_as_if_alone(pool, requests)
    assert (largest_batch(pool), pool.stats().solo_reason) == (8, None)


NAMES = [("T", "N"), (None, None), ("a", "b"), ("batch", "sequence"), ("unk__1", "unk__2")]
NAMES += [("dynamic", "dynamic"), ("n", "time")]


@pytest.mark.parametrize(
    ("op_type", "names"),
    [*(("LSTM", each) for each in NAMES), ("GRU", NAMES[2]), ("RNN", NAMES[3])],
)
def test_a_time_major_layer_has_its_batch_second(engine, op_type, names):
    proto = recurrent([*names, 4], op_type)
    assert batch_axes(engine, proto) == {"x": 1}
    assert_merges(engine, proto, (5, 1, 4))


def test_a_transpose_before_the_layer_puts_the_batch_first(engine):
    swap = node("Transpose", ["x"], ["t"], perm=[1, 0, 2])
    proto = recurrent(["time", "batch", 4], before=[swap])
    assert batch_axes(engine, proto) == {"x": 0}
    assert_merges(engine, proto, (1, 5, 4))


def test_axes_are_followed_through_a_computed_reshape(engine):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Softmax", ["x"], ["s"]),
        node("Reshape", ["s", "shape"], ["t"]),
    ]
    proto = recurrent(["batch", "length", 4], before=nodes)
    assert batch_axes(engine, proto) == {"x": 1}
    assert_merges(engine, proto, (5, 1, 4))


def test_a_state_may_name_the_batch_differently(engine):
    proto = recurrent(["a", "b", 4], state=[1, "c", 3])
    assert batch_axes(engine, proto) == {"x": 1, "h": 1}
    assert_merges(engine, proto, (5, 1, 4), (1, 1, 3))


def test_time_may_be_padded_whatever_it_is_called(engine):
    pool = engine.pool(recurrent(["batch", "n", 4]), batching=Batching(pad={"batch": 0}))
    assert_as_if_alone(pool, [{"x": noise(length, 1, 4)} for length in [9, 10] * 4])
    assert (pool.stats().padding_waste > 0, pool.stats().solo_reason) == (True, None)


@pytest.mark.parametrize(("name", "verify"), [("batch", True), ("seq_len", False), (None, True)])
def test_frames_that_a_later_layer_steps_along_are_no_batch(engine, name, verify):
    nodes = [
        node("Unsqueeze", ["x", "one"], ["frames"]),
        node("Conv", ["frames", "kernel"], ["features"]),
        node("Transpose", ["features"], ["t"], perm=[0, 2, 1]),
    ]
    proto = recurrent([name, 8], before=nodes, weights={"one": [1], "kernel": noise(4, 1, 8)})
    assert batch_axes(engine, proto) == {}
    with pytest.warns(RuntimeWarning, match="one at a time.*time axis of a recurrent layer"):
        pool = engine.pool(proto, batching=Batching(verify=verify))
    assert_as_if_alone(pool, [{"x": noise(3, 8)} for _ in range(8)])
    assert set(pool.stats().batch_sizes) == {3}


@pytest.mark.parametrize("shape", [[4, "m"], ["k", "m"], [None, None]])
def test_a_transposed_table_has_its_rows_second(engine, shape):
    nodes = [node("Transpose", ["x"], ["t"]), node("MatMul", ["t", "w"], ["y"])]
    proto = model(nodes, [tensor("x", shape)], [tensor("y", None)], {"w": noise(4, 2)})
    assert batch_axes(engine, proto) == {"x": 1}
    assert_merges(engine, proto, (4, 1))


@pytest.mark.parametrize("shape", [[None, "batch", 4], ["n", "batch", 4], ["T", "N", 4]])
def test_names_decide_where_the_graph_does_not(engine, shape):
    assert batch_axes(engine, graphs.double(shape)) == {"x": 1}
    assert_merges(engine, graphs.double(shape), (5, 1, 4))


@pytest.mark.parametrize("name", ["batch", None])
def test_stale_sizes_on_an_output_do_not_prevent_merging(engine, name):
    proto = model([node("Relu", ["x"], ["y"])], [tensor("x", [name, "t"])], [tensor("y", [1, 128])])
    pool = engine.pool(proto, batching=Batching(pad={"t": 0}))
    assert_as_if_alone(pool, [{"x": noise(1, length)} for length in [9, 10] * 4])
    assert (pool.stats().padding_waste > 0, pool.stats().solo_reason) == (True, None)


@pytest.mark.parametrize("name", ["?", "None", "dynamic", "UNK", "-1"])
def test_dims_that_share_a_placeholder_are_unrelated(engine, name):
    proto = graphs.double([name, name])
    assert engine.infer_shapes(proto)["y"].shape == (None, None)
    assert list(Model(locate(proto)).analysis().signature.dims) == ["x[0]", "x[1]"]
    assert_merges(engine, proto, (1, 5))


def test_an_output_that_really_has_no_rows_is_still_refused(engine):
    total = node("ReduceMean", ["x"], ["y"], axes=[0])
    proto = model([total], [tensor("x", ["batch", 4])], [tensor("y", [1, 4])])
    with pytest.raises(ortkit.ModelError, match="no batch dim"):
        engine.pool(proto, batching=Batching())
