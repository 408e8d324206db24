"""Large requests run in chunks where rows are independent, with other callers in between."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import encoders
import graphs
import ortkit
from graphs import model, node, tensor
from ortkit import Batching
from pools import assert_as_if_alone, clear_every_graph, held, record_runs, together

pytestmark = pytest.mark.filterwarnings("error")
SPLIT = Batching(max_batch=4, split=True)
rng = np.random.default_rng(0)


def rows(count):
    return {"x": rng.standard_normal((count, 4), np.float32)}


def one_node(op_type, shape=("n", 4), **attributes):
    nodes = [node(op_type, ["x"], ["y"], **attributes)]
    return model(nodes, [tensor("x", shape)], [tensor("y", None)])


@pytest.mark.parametrize("max_batch", [1, 4])
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("proto", [graphs.double(), one_node("Transpose")], ids=["rows", "columns"])
def test_chunks_make_up_the_whole(engine, provider, proto, max_batch, verify):
    batching = Batching(max_batch=max_batch, split=True, verify=verify)
    pool = engine.pool(proto, provider=provider, batching=batching)
    assert_as_if_alone(pool, [rows(count) for count in (1, 5, 0, 4, 2, 23, 1)])
    stats = pool.stats()
    assert (max(stats.batch_sizes), stats.running, stats.solo_reason) == (max_batch, 0, None)


def test_strings_and_a_classifiers_maps_are_joined(engine):
    labels = node("ZipMap", ["x"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=range(4))
    one = helper.make_map_type_proto(TensorProto.INT64, tensor("", []).type)
    outputs = [
        helper.make_value_info("maps", helper.make_sequence_type_proto(one)),
        tensor("same", ["n"], object),
    ]
    inputs = [tensor("x", ["n", 4]), tensor("text", ["n"], object)]
    nodes = [labels, node("Identity", ["text"], ["same"])]
    pool = engine.pool(model(nodes, inputs, outputs, domains=["ai.onnx.ml"]), batching=SPLIT)
    assert_as_if_alone(pool, [{**rows(10), "text": np.array(list("abcdefghij"), object)}])
    assert set(pool.stats().batch_sizes) == {2, 4}


def test_chunks_are_padded_to_buckets(engine):
    buckets = {"tokens": (8,), "batch": (4,)}
    batching = Batching(pad={"tokens": 0}, buckets=buckets, split=True)
    pool = engine.pool(encoders.encoder(), batching=batching)
    assert_as_if_alone(pool, [encoders.tokens(10, 5)])
    stats = pool.stats()
    assert set(stats.batch_sizes) == {2, 4}
    assert stats.cells == 32 * sum(stats.batch_sizes.values())


def test_other_callers_go_between_the_chunks_and_closing_waits_for_all(engine):
    pool, order = engine.pool(graphs.double(), batching=SPLIT, queue_size=2), []
    with held(pool, rows(1)):
        for count in (400, 4):
            future = pool.submit(rows(count))
            future.add_done_callback(lambda done: order.append(len(done.result()["y"])))
    pool.close()
    assert order == [4, 400]


def test_a_timeout_stops_the_remaining_chunks(engine):
    pool = engine.pool(graphs.double(), batching=Batching(max_batch=1, split=True))
    with pytest.raises(ortkit.DeadlineError):
        pool.run(rows(2_000_000), timeout=0.05)
    pool.close()
    stats = pool.stats()
    assert (stats.timed_out, stats.running, stats.waiting) == (1, 0, 0)
    assert sum(stats.batch_sizes.values()) < 2_000_000


def test_a_bad_row_fails_only_its_own_request(engine):
    pool = engine.pool(encoders.encoder(), batching=SPLIT)
    bad = encoders.tokens(10)
    bad["ids"][9, 0] = 1000
    good, failed = together(pool, [encoders.tokens(10), bad])
    assert (len(good.result()["hidden"]), type(failed.exception())) == (10, ortkit.LimitError)


def test_rows_that_depend_on_each_other_run_whole(engine):
    with pytest.warns(RuntimeWarning, match="one at a time"):
        pool = engine.pool(one_node("Softmax", axis=0), batching=SPLIT)
    assert_as_if_alone(pool, [rows(10)])
    assert set(pool.stats().batch_sizes) == {10}


def test_a_check_catches_what_the_proof_missed(engine, monkeypatch):
    clear_every_graph(monkeypatch)
    pool = engine.pool(one_node("Softmax", axis=0), batching=SPLIT)
    with pytest.warns(RuntimeWarning, match="changes by .* with the other rows"):
        assert_as_if_alone(pool, [rows(10)])


@pytest.mark.parametrize(
    ("size", "proto", "dims"),
    [
        (1, graphs.double([1, 4]), {}),
        (3, graphs.double([3, 4]), {}),
        (3, graphs.double(), {"n": 3}),
    ],
    ids=["one", "three", "dims"],
)
def test_a_fixed_batch_takes_any_number_of_rows(engine, monkeypatch, size, proto, dims):
    pool, runs = engine.pool(proto, batching=SPLIT, dims=dims), record_runs(monkeypatch)
    pool.warmup([rows(7)])
    pool.warmup()
    for count in (1, 2, 3, 7, 12):
        feeds = rows(count)
        np.testing.assert_array_equal(pool.run(feeds)["y"], 2 * feeds["x"], strict=True)
    assert set(runs) == {(size, 4)}
    for bad in (rows(0), {"x": np.ones((7, 5), np.float32)}, {"x": np.ones((7, 4))}, {}):
        with pytest.raises(ortkit.InputError):
            pool.run(bad)


def test_with_a_batch_of_one_an_input_of_one_row_goes_with_every_row(engine):
    inputs = [tensor("x", [1, 4]), tensor("gain", [1])]
    proto = model([node("Mul", ["x", "gain"], ["y"])], inputs, [tensor("y", [1, 4])])
    feeds = {**rows(5), "gain": np.float32([3])}
    np.testing.assert_array_equal(
        engine.pool(proto, batching=SPLIT).run(feeds)["y"], 3 * feeds["x"]
    )


def with_a_bias_for_each_row():
    ports = ([tensor(name, [3, 4])] for name in "xy")
    return model([node("Add", ["x", "bias"], ["y"])], *ports, {"bias": rows(3)["x"]})


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (one_node("Softmax", [3, 4], axis=0), "not proved to be independent"),
        (with_a_bias_for_each_row(), "not proved to be independent"),
        (one_node("Transpose", [4, 4]), "does not lead with the rows"),
        (one_node("Transpose", [1, 4]), "does not lead with 1 rows"),
    ],
    ids=range(4),
)
def test_a_fixed_batch_that_cannot_be_split_is_refused(engine, proto, message):
    with pytest.raises(ortkit.ModelError, match=message):
        engine.pool(proto, batching=SPLIT)
