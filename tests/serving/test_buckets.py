"""Buckets keep a pool's shapes few, and never change an answer."""

import numpy as np
import pytest

import encoders
import graphs
from graphs import model, node, tensor
from ortkit import Batching, OptionsError
from pools import assert_as_if_alone, record_runs, together

pytestmark = pytest.mark.filterwarnings("error")
SEQUENCES = graphs.double(["batch", "length", 4])
BOTH = Batching(pad={"length": 0}, buckets={"length": (8, 16), "batch": (2, 4)})
rng = np.random.default_rng(0)


def feeds(length, rows=1):
    return {"x": rng.uniform(1, 2, (rows, length, 4)).astype(np.float32)}


def test_every_run_but_a_check_has_a_buckets_shape(engine, monkeypatch):
    pool = engine.pool(SEQUENCES, batching=BOTH)
    requests = [feeds(rng.integers(1, 17)) for _ in range(300)]
    assert_as_if_alone(pool, requests)
    runs, verified = record_runs(monkeypatch), pool.stats().verified
    together(pool, requests)
    assert {shape[:2] for shape in runs if shape[0] > 1} <= {(2, 8), (2, 16), (4, 8), (4, 16)}
    assert sum(shape[0] == 1 for shape in runs) <= pool.stats().verified - verified < 30
    assert max(pool.stats().batch_sizes) == 4


def test_a_lone_request_is_padded_and_is_not_always_checked(engine, monkeypatch):
    pool, request = engine.pool(SEQUENCES, batching=BOTH), feeds(5)
    runs = record_runs(monkeypatch)
    for _ in range(100):
        np.testing.assert_array_equal(pool.run(request)["y"], 2 * request["x"], strict=True)
    stats = pool.stats()
    assert runs.count((2, 8, 4)) == 100
    assert 1 <= stats.verified < 20
    assert (stats.batch_sizes, stats.cells, stats.padded_cells) == ({1: 100}, 1600, 1100)


def test_a_size_beyond_the_buckets_stays_as_it_is(engine, monkeypatch):
    pool, runs = engine.pool(SEQUENCES, batching=BOTH), record_runs(monkeypatch)
    assert pool.run(feeds(20, rows=5))["y"].shape == (5, 20, 4)
    assert runs == [(5, 20, 4)]


def test_a_request_that_would_start_an_empty_bucket_waits_for_the_next_run(engine):
    pool = engine.pool(graphs.double(), batching=Batching(max_batch=64, buckets={"n": (1, 4, 64)}))
    costs = pool._workers.model.grouping.costs
    costs.overhead, costs.add = 2, lambda *_: None
    together(pool, [{"x": rng.random((1, 4), np.float32)} for _ in range(5)])
    assert set(pool.stats().batch_sizes) == {1, 4}


@pytest.mark.parametrize(("dim", "name"), [(None, "x[0]"), ("dynamic", "dynamic")])
def test_a_batch_dim_with_no_real_name_can_be_listed(engine, dim, name):
    pool = engine.pool(graphs.double([dim, 4]), batching=Batching(buckets={name: (4,)}))
    pool.run({"x": np.ones((1, 4), np.float32)})
    assert pool.stats().padded_cells == 3


def test_an_encoder_keeps_its_answers(engine, provider):
    batching = Batching(pad={"tokens": 0}, buckets={"tokens": (8, 32), "batch": (1, 4)})
    pool = engine.pool(encoders.encoder(), provider=provider, batching=batching)
    assert_as_if_alone(pool, [encoders.tokens(1 + n % 3, n) for n in range(2, 40, 3)])
    assert pool.stats().solo_reason is None


def test_a_dim_that_padding_would_change_is_not_bucketed(engine, monkeypatch):
    mean = node("ReduceMean", ["x"], ["y"], axes=[1])
    proto = model([mean], [tensor("x", ["batch", "length", 4])], [tensor("y", None)])
    with pytest.warns(RuntimeWarning, match="no padding along 'length'"):
        pool = engine.pool(proto, batching=BOTH)
    runs = record_runs(monkeypatch)
    assert_as_if_alone(pool, [feeds(5)])
    assert {shape[1] for shape in runs} == {5}


def test_rows_that_are_not_independent_are_not_filled(engine, monkeypatch):
    proto = model(
        [node("Softmax", ["x"], ["y"], axis=0)], [tensor("x", ["n", 4])], [tensor("y", None)]
    )
    with pytest.warns(RuntimeWarning, match="one at a time"):
        pool = engine.pool(proto, batching=Batching(buckets={"n": (4,)}))
    runs = record_runs(monkeypatch)
    pool.run({"x": np.ones((3, 4), np.float32)})
    assert runs == [(3, 4)]


def test_a_bucket_beyond_what_the_proof_assumes_is_not_used(engine, monkeypatch):
    nodes = [
        node("Shape", ["x"], ["length"], start=1, end=2),
        node("Slice", ["table", "zero", "length"], ["positions"]),
        node("Add", ["x", "positions"], ["y"]),
    ]
    weights = {"table": feeds(12)["x"][0], "zero": np.int64([0])}
    proto = model(nodes, *([tensor(name, ["batch", "length", 4])] for name in "xy"), weights)
    pool, runs = engine.pool(proto, batching=BOTH), record_runs(monkeypatch)
    assert_as_if_alone(pool, [feeds(5), feeds(10)])
    assert {shape[1] for shape in runs} == {5, 8, 10}
    assert pool.stats().solo_reason is None


@pytest.mark.parametrize(
    ("batching", "message"),
    [
        (Batching(buckets={"token": (8,)}), "no free dim. Did you mean 'tokens'"),
        (Batching(buckets={"tokens": (8,)}), r"Add pad=\{'tokens': 0\}"),
        (Batching(pad={"tokens": 0}, buckets={"tokens": (8, 128)}), "positions for 64"),
    ],
)
def test_buckets_that_cannot_work_are_refused(engine, batching, message):
    with pytest.raises(OptionsError, match=message):
        engine.pool(encoders.encoder(), batching=batching)
