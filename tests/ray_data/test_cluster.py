"""Predictor on a real local Ray."""

import os
import shutil
import signal

import numpy as np
import onnx
import pytest

import graphs
import ortkit
from graphs import node, tensor
from loopback import require_ray
from ortkit._util.machine import usable_cores
from ortkit.bench.demo import demo_model
from ortkit.ray import Predictor, put

pytestmark = pytest.mark.ray

ROWS = np.random.default_rng(0).normal(size=(96, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def ray():
    ray = require_ray()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
        ray.shutdown()


def two_layers():
    random = np.random.default_rng(1)
    weights = {name: random.normal(size=(64, 64)).astype(np.float32) for name in ("w1", "w2")}
    nodes = [node("MatMul", ["x", "w1"], ["hidden"]), node("MatMul", ["hidden", "w2"], ["y"])]
    return graphs.model(nodes, [tensor("x", ["n", 64])], [tensor("y", ["n", 64])], weights)


def predict(ray, predictor, *arguments, actors=1):
    rows = [{"id": number, "x": row} for number, row in enumerate(ROWS)]
    dataset = ray.data.from_items(rows, override_num_blocks=12).map_batches(
        predictor,
        fn_constructor_args=arguments,
        batch_size=8,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
    )
    return sorted(dataset.take_all(), key=lambda row: row["id"])


def assert_matches_a_local_run(engine, rows):
    assert [row["id"] for row in rows] == list(range(len(ROWS)))
    expected = engine.session(two_layers()).run({"x": ROWS})["y"]
    np.testing.assert_allclose([row["y"] for row in rows], expected, rtol=1e-4, atol=1e-3)


def stored_and_deleted(folder, **how):
    """Once its files are gone, actors can only have got the model from the object store."""
    (folder / "weights").mkdir(parents=True)
    onnx.save(two_layers(), folder / "model.onnx", **how)
    model = put(folder)
    shutil.rmtree(folder)
    return model


def test_actors_get_weights_that_only_the_driver_had(ray, engine, tmp_path):
    how = {"save_as_external_data": True, "location": "weights/all.bin"}
    model = stored_and_deleted(tmp_path / "driver", **how)
    assert_matches_a_local_run(engine, predict(ray, Predictor, model, actors=2))


@pytest.mark.parametrize(
    ("actors", "how"),
    [(2, {}), (1, {"save_as_external_data": True, "all_tensors_to_one_file": False})],
    ids=["one of two", "the only one, which must load its weights again"],
)
def test_every_row_is_answered_once_after_an_actor_is_killed(ray, engine, tmp_path, actors, how):
    victim = tmp_path / "victim"

    class Mortal(Predictor):
        def __call__(self, batch):
            if 50 in batch["id"] and not victim.exists():
                victim.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch) | {"pid": np.full(len(batch["id"]), os.getpid())}

    rows = predict(ray, Mortal, stored_and_deleted(tmp_path / "driver", **how), actors=actors)
    assert_matches_a_local_run(engine, rows)
    assert rows[50]["pid"] != int(victim.read_text())


def in_an_actor(ray, work, cpus):
    class Actor:
        def __call__(self, batch):
            return {"answer": work()}

    compute = ray.data.ActorPoolStrategy(size=1)
    dataset = ray.data.from_items([0]).map_batches(Actor, compute=compute, num_cpus=cpus)
    return [row["answer"] for row in dataset.take_all()]


@pytest.mark.parametrize(("cpus", "fitted"), [(0.5, 1), (2, min(2, usable_cores()))])
def test_threads_follow_the_reservation_unless_they_are_set(ray, cpus, fitted):
    model = put(graphs.double())
    options = [ortkit.Options(), ortkit.Options(inter_threads=2), ortkit.Options(intra_threads=3)]

    def threads():
        return [Predictor(model, each).session.options.intra_threads for each in options]

    assert in_an_actor(ray, threads, cpus) == [fitted, 1, 3]


def test_a_path_that_an_actor_lacks_says_to_use_put(ray, tmp_path):
    def complaint():
        try:
            Predictor(tmp_path / "elsewhere.onnx")
        except ortkit.ModelError as error:
            return [str(error)]

    [message] = in_an_actor(ray, complaint, 1)
    assert "does not exist" in message
    assert "ortkit.ray.put" in message


def test_arrow_lists_of_several_lengths_get_their_own_answers(ray, engine):
    import pyarrow

    # The first batch has one length and the others several: all must make one type of column.
    ids = [list(range(row, row + (3 if row < 4 else 1 + row % 3))) for row in range(12)]
    masks = [[1] * len(row) for row in ids]
    table = pyarrow.table({"id": range(12), "input_ids": ids, "attention_mask": masks})
    dataset = ray.data.from_arrow(table).map_batches(
        Predictor,
        fn_constructor_args=(put(demo_model()),),
        batch_size=4,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    answers = {row["id"]: row["last_hidden_state"] for row in dataset.take_all()}
    session = engine.session(demo_model())
    for row in range(12):
        feeds = {"input_ids": np.int64([ids[row]]), "attention_mask": np.int64([masks[row]])}
        expected = session.run(feeds)["last_hidden_state"][0]
        np.testing.assert_allclose(answers[row], expected, atol=1e-4)


def test_the_driver_can_try_a_stored_model_itself(ray):
    predictor = Predictor(put(graphs.double()))
    assert predictor({"x": np.ones((1, 4), np.float32)})["y"].tolist() == [[2] * 4]
