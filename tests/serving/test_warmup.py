"""After a warm-up, callers meet no first run, few checks and no capture."""

import itertools
import threading

import numpy as np
import pytest

import encoders
import graphs
import ortkit
from graphs import model, node, tensor
from ortkit import Batching
from ortkit.session import replayed_runs
from pools import assert_as_if_alone, clear_every_graph, record_runs, together, wait_until

pytestmark = pytest.mark.filterwarnings("error")
PADDED = Batching(pad={"tokens": 0})
rng = np.random.default_rng(0)


def sentences(count, longest=32):
    ids = [rng.integers(0, 50, (1, n), np.int64) for n in rng.integers(1, longest + 1, count)]
    return [{"ids": each, "attention_mask": np.ones_like(each)} for each in ids]


@pytest.fixture(autouse=True)
def _no_random_checks(monkeypatch):
    monkeypatch.setattr("ortkit.serving.batching.spot_checks._RUNS_PER_SAMPLE", 1e12)


@pytest.mark.parametrize("samples", [None, [encoders.tokens(1, 32)], [encoders.tokens(40, 32)]])
@pytest.mark.parametrize("buckets", [{}, {"tokens": (8, 32), "batch": (1, 4, 8)}])
def test_later_requests_need_no_check(engine, samples, buckets):
    pool = engine.pool(encoders.encoder(), batching=Batching(pad={"tokens": 0}, buckets=buckets))
    untouched = pool.stats()
    pool.warmup(samples)
    assert pool.stats() == untouched
    assert_as_if_alone(pool, sentences(128))
    assert_as_if_alone(pool, sentences(16, longest=1))
    stats = pool.stats()
    assert (stats.verified, stats.padded_cells > 0, stats.solo_reason) == (0, True, None)


@pytest.mark.parametrize(
    "device", [pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("webgpu", "cuda")]
)
def test_every_bucket_is_captured_on_every_session(engine, device):
    nodes = [node("Mul", ["x", "x"], ["t"]), node("Add", ["t", "x"], ["y"])]
    proto = model(nodes, *([tensor(name, ["batch", "length", 4])] for name in "xy"))
    batching = Batching(pad={"length": 0}, buckets={"length": (4, 16), "batch": (1, 8)})
    pool = engine.pool(proto, provider=device, capture_graph="all", pool_size=2, batching=batching)
    requests = [rng.uniform(1, 2, (1, n, 4)).astype("f") for n in rng.integers(1, 17, 60)]
    pool.warmup({"x": x} for x in requests[:40])
    sessions = set(pool.sessions)
    assert {each._runner._captures for each in sessions} == {4}
    before = sum(map(replayed_runs, sessions))
    for x, outputs in zip(requests, pool.map({"x": x} for x in requests), strict=True):
        np.testing.assert_allclose(outputs["y"], x * x + x, rtol=1e-5)
    assert {each._runner._captures for each in sessions} == {4}
    assert sum(map(replayed_runs, sessions)) - before == sum(pool.stats().batch_sizes.values())


@pytest.mark.webgpu
def test_without_batching_the_samples_shapes_are_captured(engine):
    pool = engine.pool(graphs.double(), provider="webgpu", capture_graph="all")
    samples = [{"x": rng.random((rows, 4), np.float32)} for rows in (1, 3) * 3]
    pool.warmup(samples)
    assert len(list(pool.map(samples))) == replayed_runs(pool.sessions[0]) == 6


def test_every_worker_runs_and_an_endless_iterable_is_cut_short(engine, monkeypatch):
    pool, runs = engine.pool(graphs.double(), pool_size=3), record_runs(monkeypatch)
    pool.warmup(itertools.repeat({"x": np.ones((5, 4), np.float32)}))
    assert runs == [(5, 4)] * 4


def test_it_finds_a_change_that_the_proof_missed(engine, monkeypatch):
    clear_every_graph(monkeypatch)
    proto = model(
        [node("Softmax", ["x"], ["y"], axis=0)], [tensor("x", ["n", 4])], [tensor("y", None)]
    )
    pool = engine.pool(proto, batching=Batching())
    with pytest.warns(RuntimeWarning, match="for now"):
        pool.warmup()
    assert "changes by" in pool.stats().solo_reason


def test_the_model_file_may_be_gone(engine, tmp_path):
    pool = engine.pool(graphs.save(graphs.double(), tmp_path / "model.onnx"), batching=Batching())
    (tmp_path / "model.onnx").unlink()
    pool.warmup()
    together(pool, [{"x": np.ones((1, 4), np.float32)}])


@pytest.mark.parametrize("batching", [None, PADDED])
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (encoders.tokens(), "a list of feeds, not one dict"),
        ([], "samples is empty"),
        ([{"ids": np.ones((1, 4), np.int64)}], "'attention_mask' is missing"),
        ([np.ones(3)], "Feeds are a dict"),
        ([encoders.tokens(1, 100)], "100"),
    ],
)
def test_bad_samples_are_named(engine, batching, samples, message):
    pool = engine.pool(encoders.encoder(), batching=batching)
    with pytest.raises(ortkit.InputError, match=message):
        pool.warmup(samples)
    assert pool.run(encoders.tokens())


def test_closing_ends_it(engine):
    pool, errors, reading = engine.pool(encoders.encoder(), batching=PADDED), [], threading.Event()

    def samples():
        reading.set()
        wait_until(lambda: pool.closed)
        yield encoders.tokens()

    def warm():
        with pytest.raises(ortkit.ClosedError) as raised:
            pool.warmup(samples())
        errors.append(raised)

    (thread := threading.Thread(target=warm)).start()
    reading.wait(60)
    pool.close()
    thread.join()
    assert errors
