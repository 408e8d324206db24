"""Models that can be batched: requests are merged, and each gets its own answer."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphs
import ortkit
from graphs import model, node, tensor
from ortkit import Batching
from ortkit.serving.batching.spot_checks import Check, SpotChecks
from pools import assert_as_if_alone, held, largest_batch, together

pytestmark = pytest.mark.filterwarnings("error")
PADDED = Batching(pad={"length": 0})
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, np.float32)


def rows(count):
    return [{"x": noise(1, 4)} for _ in range(count)]


def sequences(lengths):
    return [{"x": noise(1, length, 4)} for length in lengths]


@pytest.fixture
def make(engine):
    """Makes pools that must still be merging when the test ends."""
    made = []

    def make(proto, batching=None, **options):
        made.append(engine.pool(proto, batching=batching or Batching(), **options))
        return made[-1]

    yield make
    assert not any(pool.stats().solo_reason for pool in made)


def test_waiting_requests_merge_up_to_max_batch(make, provider):
    pool = make(graphs.double(), provider=provider)
    assert_as_if_alone(pool, rows(800))
    assert (largest_batch(pool), pool.stats().batch_sizes[8]) == (8, 100)
    assert 32 <= pool.stats().verified < 200


def test_a_lone_request_does_not_wait(make):
    pool = make(graphs.double(), Batching(max_delay_ms=1e9))
    assert all(pool.run(feeds, timeout=60) for feeds in rows(3))


def test_a_burst_waits_for_more_but_not_past_closing(make):
    pool = make(graphs.double(), Batching(max_batch=3, max_delay_ms=1e9))
    for count in (3, 2):
        with held(pool, *rows(1)):
            futures = [pool.submit(feeds) for feeds in rows(2)]
            pool._workers.model.grouping.costs.seconds = 1e6  # as if runs were that slow
        with pytest.raises(TimeoutError):
            futures[0].result(0.03)
        pool.submit(*rows(1)).result(60) if count == 3 else pool.close()
        assert pool.stats().batch_sizes[count] == 1


def test_requests_of_several_rows_and_too_many(make):
    pool = make(graphs.double())
    assert_as_if_alone(pool, [{"x": noise(count, 4)} for count in [3, 2, 20, 0, 1, 8, 5, 2] * 10])
    assert {size for size in pool.stats().batch_sizes if size > 8} == {20}
    assert pool.stats().verified


def test_like_lengths_are_grouped_and_trimmed(make):
    pool = make(graphs.double(["batch", "length", 4]), Batching(max_batch=4, pad={"length": 0}))
    assert_as_if_alone(pool, sequences([3, 100, 4, 99, 4, 98, 3, 100]))
    assert pool.stats().batch_sizes[4] == 2
    assert 0 < pool.stats().padding_waste < 0.02


def test_a_long_request_is_not_overtaken(make):
    pool, order = make(graphs.double(["batch", "length", 4]), PADDED), []
    with held(pool, *sequences([2])):
        for index, feeds in enumerate(sequences([2, 500, *[2] * 40])):
            pool.submit(feeds).add_done_callback(lambda _, index=index: order.append(index))
    pool.close()
    assert order.index(1) <= 8


def test_dims_that_pad_does_not_name_are_never_padded(make):
    pool = make(graphs.double(["batch", "length", 4]))
    assert_as_if_alone(pool, sequences([3, 4] * 8))
    assert (pool.stats().batch_sizes[8], pool.stats().padding_waste) == (2, 0)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("declared", [["batch", "length", "length"], ["a", "b", "c"], None])
def test_outputs_are_trimmed_whatever_their_dims_are_called(make, declared, verify):
    nodes = [node("Transpose", ["x"], ["t"], perm=[0, 2, 1]), node("MatMul", ["x", "t"], ["y"])]
    proto = model(nodes, [tensor("x", ["batch", "length", 4])], [tensor("y", declared)])
    pool = make(proto, Batching(pad={"length": 0}, verify=verify))
    for _ in range(30):
        assert_as_if_alone(pool, sequences(rng.integers(9, 14, 5)))
    assert pool.stats().padding_waste


@pytest.mark.parametrize("verify", [True, False])
def test_axes_that_happen_to_be_equally_long_are_told_apart(make, verify):
    batching = Batching(max_batch=4, pad={"length": 0}, verify=verify)
    pool = make(graphs.double(["batch", "length", 4]), batching)
    assert_as_if_alone(pool, sequences([4] * 100))
    assert_as_if_alone(pool, [{"x": noise(2, 4, 4)}, {"x": noise(2, 2, 4)}])
    assert_as_if_alone(pool, sequences([3, 4, 5, 2] * 20))


@pytest.mark.parametrize("verify", [True, False])
def test_two_padded_dims_and_a_batch_dim_that_is_not_first(make, verify):
    proto = graphs.double(["height", "n", "width"])
    pool = make(proto, Batching(pad={"height": 1.5, "width": -1}, verify=verify))
    shapes = rng.integers((4, 1, 4), (7, 3, 7), (100, 3))
    assert_as_if_alone(pool, [{"x": noise(*shape)} for shape in shapes])
    assert pool.stats().padding_waste


def test_the_proofs_axes_need_no_solo_run(make, monkeypatch):
    monkeypatch.setattr(SpotChecks, "choose", lambda *_: Check())
    turn = node("Transpose", ["x"], ["y"], perm=[2, 1, 0])
    pool = make(model([turn], [tensor("x", ["batch", "length", 4])], [tensor("y", None)]), PADDED)
    assert_as_if_alone(pool, sequences([7, 8] * 4))
    assert (largest_batch(pool), pool.stats().verified) == (8, 0)


def test_a_masked_mean_is_padded(make):
    nodes = [
        node("Mul", ["x", "mask"], ["kept"]),
        node("ReduceSum", ["kept", "one"], ["total"]),
        node("ReduceSum", ["mask", "one"], ["count"]),
        node("Div", ["total", "count"], ["y"]),
    ]
    inputs = [tensor(name, ["batch", "length"]) for name in ("x", "mask")]
    pool = make(model(nodes, inputs, [tensor("y", ["batch", 1])], {"one": [1]}), PADDED)
    lengths = rng.integers(5, 12, 100)
    requests = [{"x": noise(1, n), "mask": np.ones((1, n), np.float32)} for n in lengths]
    assert_as_if_alone(pool, requests)
    at_odds = {"x": noise(1, 6), "mask": np.ones((1, 5), np.float32)}
    futures = together(pool, [*requests[:4], at_odds])
    assert isinstance(futures[-1].exception(), ortkit.InputError)
    assert pool.stats().padding_waste


def test_inputs_without_a_batch_dim_merge_only_when_equal(make):
    inputs = [tensor("x", ["n", 4]), tensor("scale", [4])]
    pool = make(model([node("Mul", ["x", "scale"], ["y"])], inputs, [tensor("y", ["n", 4])]))
    scales = [np.float32([1, 2, 3, np.nan]), np.float32([1, 2, 4, np.nan])]
    assert_as_if_alone(pool, [{"x": noise(1, 4), "scale": scales[i % 2]} for i in range(160)])
    assert pool.stats().batch_sizes[8] == 20


def test_dims_with_no_name_or_a_made_up_one_can_be_the_batch(make):
    inputs = [tensor("a", [None, 4]), tensor("b", ["unk__7", 4])]
    pool = make(model([node("Add", ["a", "b"], ["y"])], inputs, [tensor("y", ["unk__9", 4])]))
    broadcast = {"a": noise(3, 4), "b": noise(1, 4)}
    assert_as_if_alone(pool, [*({"a": noise(1, 4), "b": noise(1, 4)} for _ in range(8)), broadcast])
    assert largest_batch(pool) == 8


def test_a_nameless_state_is_merged_along_its_free_axis(make):
    inputs = [tensor("x", [None, 4]), tensor("state", [2, None, 4])]
    pool = make(model([node("Add", ["x", "state"], ["y"])], inputs, [tensor("y", [2, None, 4])]))
    assert_as_if_alone(pool, [{**feeds, "state": noise(2, 1, 4)} for feeds in rows(8)])
    assert largest_batch(pool) == 8


def test_each_request_gets_the_outputs_that_it_named(make):
    nodes = [node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["z"])]
    pool = make(model(nodes, [tensor("x", ["n", 4])], [tensor(name, ["n", 4]) for name in "yz"]))
    assert_as_if_alone(pool, rows(120), [None, ["z"], "y", ["z", "y"]] * 30)
    assert pool.stats().batch_sizes[8] == 15
    for bad in (["w"], [["y"]], []):
        with pytest.raises(ortkit.InputError):
            pool.run(*rows(1), bad)


def test_nans_and_infinities_stay_in_their_rows(make):
    pool, requests = make(graphs.double()), rows(64)
    for feeds in requests[::3]:
        feeds["x"][0, :3] = np.nan, np.inf, -np.inf
    assert_as_if_alone(pool, requests)
    assert largest_batch(pool) == 8


def test_strings(make):
    pool = make(graphs.unary("Identity", ["n", "length"], object), PADDED)
    texts = [[[f"é{index}"] * (3 + index % 2)] for index in range(60)]
    assert_as_if_alone(pool, [{"x": kind(text)} for text in texts for kind in (list, np.array)])
    good, bad = together(pool, [{"x": np.array([["a"]], object)}, {"x": np.array([[None]])}])
    assert good.result()["y"] == "a"
    assert isinstance(bad.exception(), ortkit.InputError)
    assert largest_batch(pool) == 8


def test_a_classifiers_maps_are_split(make):
    from onnx import TensorProto, helper

    scores = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, scores))
    zipped = node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=range(4))
    outputs = [helper.make_value_info("y", maps)]
    pool = make(model([zipped], [tensor("x", [None, 4])], outputs, domains=["ai.onnx.ml"]))
    assert_as_if_alone(pool, rows(80))
    assert largest_batch(pool) == 8


def test_tensors_capsules_and_odd_layouts_are_feeds_too(engine, make, provider):
    pool, device = make(graphs.double(), provider=provider), engine.device(provider)
    kinds = [
        engine.device("cpu").from_host,
        device.from_host,
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    ]
    assert_as_if_alone(pool, [{"x": kind(noise(1, 4))} for kind in kinds * 8])
    assert largest_batch(pool) == 8
    assert pool.run({"x": np.ones((1, 4), np.float32).__dlpack__()})["y"].sum() == 8


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"x": np.int64([9])}, ortkit.RunError),
        ({"x": np.int32([1])}, ortkit.InputError),
        ({"x": np.int64([[1]])}, ortkit.InputError),
        ({}, ortkit.InputError),
        (None, ortkit.InputError),
    ],
)
def test_a_bad_request_fails_alone(make, bad, error):
    pool, good = make(graphs.lookup()), [{"x": np.int64([index])} for index in range(3)]
    *futures, failed = together(pool, [*good, bad])
    assert [future.result()["y"][0] for future in futures] == [5, 6, 7]
    assert isinstance(failed.exception(), error)
    assert_as_if_alone(pool, good)
    assert largest_batch(pool) == 3


def test_no_caller_holds_anothers_data(make):
    pool, kept = make(graphs.lookup()), []
    for last in (1, 9):  # the second batch fails
        requests = [{"x": np.int64([index])} for index in (0, 2, last)]
        with held(pool, requests[0]):
            futures = [pool.submit(feeds) for feeds in requests]
            mates = [weakref.ref(r.feeds["x"]) for r in pool._workers._queue.unfinished()]
        kept.append(futures.pop().exception() or futures[1])
        assert futures[0].result()["y"].base is None
        mates.append(weakref.ref(futures[0].result()["y"]))
        del futures
        pool.run(requests[0])
        gc.collect()
        assert not any(mate() is not None for mate in mates)


def test_a_cancelled_request_leaves_its_batch(make):
    pool = make(graphs.double())
    with held(pool, *rows(1)):
        futures = [pool.submit(feeds) for feeds in rows(4)]
        assert futures.pop(1).cancel()
    assert all(future.result() for future in futures)
    assert largest_batch(pool) == 3


def test_many_callers_on_many_workers(make):
    pool = make(graphs.double(["batch", "length", 4]), PADDED, pool_size=3, queue_size=8)
    requests = sequences(rng.integers(1, 20, 1500))
    with ThreadPoolExecutor(24) as threads:
        for feeds, outputs in zip(requests, threads.map(pool.run, requests), strict=True):
            assert np.array_equal(outputs["y"], 2 * feeds["x"])
    assert largest_batch(pool) > 1


@pytest.mark.parametrize(
    ("proto", "pad", "error", "message"),
    [
        (graphs.double([1, 4]), {}, ortkit.ModelError, r"no input has a free batch dim.*\[1, 4\]"),
        (graphs.double([1, "length"]), {"length": 0}, ortkit.ModelError, "no input has a free"),
        (graphs.double(None), {}, ortkit.ModelError, "no input has a free"),
        (graphs.double(["n", "n"]), {}, ortkit.ModelError, "batch dim 'n' twice"),
        (
            model([node("ReduceSum", ["x"], ["y"])], [tensor("x", ["n"])], [tensor("y", [1])]),
            {},
            ortkit.ModelError,
            "output 'y' .* no batch dim",
        ),
        (graphs.double(["n", "length"]), {"lenght": 0}, ortkit.OptionsError, "mean 'length'"),
        (graphs.double(["batch", 4]), {"batch": 0}, ortkit.OptionsError, "along which"),
        (graphs.unary("Abs", ["n", "m"], np.uint8), {"m": -1}, ortkit.OptionsError, "cannot hold"),
        (graphs.unary("Abs", ["n", "m"], np.int32), {"m": 0.5}, ortkit.OptionsError, "cannot hold"),
        (graphs.double(["n", "m"]), {"m": "a"}, ortkit.OptionsError, "cannot hold"),
    ],
)
def test_what_cannot_be_batched_is_refused(engine, proto, pad, error, message):
    with pytest.raises(error, match=message):
        engine.pool(proto, batching=Batching(pad=pad))
    assert engine.session(proto, batching=Batching(pad=pad)).options.batching is None
