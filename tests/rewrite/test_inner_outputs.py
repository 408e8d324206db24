"""Options.inner_outputs."""

import numpy as np
import onnx
import pytest

import encoders
import graphs
import networks
import operators
import ortkit
import pools
import sdks

X = networks.samples(1, (3, 64))[0]


def first_sum(x):
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in networks.mlp().graph.initializer}
    return x @ weights["w0"] + weights["b0"]


def test_a_session_and_a_binding_give_them_after_the_outputs(engine, provider):
    wanted = ["sum0", "embedding", "tanh0", "sum0"]
    session = engine.session(networks.mlp(), provider=provider, inner_outputs=wanted)
    assert list(session.outputs) == ["embedding", "sum0", "tanh0"]
    np.testing.assert_allclose(session.run(X)["sum0"], first_sum(X["x"]), atol=1e-5)
    out = np.empty((3, 96), np.float32)
    session.bind(X, out={"tanh0": out}).run()
    np.testing.assert_allclose(out, np.tanh(first_sum(X["x"])), atol=1e-5)


def test_a_pool_gives_each_request_its_own_rows_and_keeps_them_through_a_reload(engine):
    pool = engine.pool(networks.mlp(), provider="cpu", inner_outputs="sum0", batching={})
    requests = networks.samples(4)
    for request, future in zip(requests, pools.together(pool, requests), strict=True):
        np.testing.assert_allclose(future.result()["sum0"], first_sum(request["x"]), atol=1e-5)
    assert pools.largest_batch(pool) > 1
    pool.reload(networks.mlp())
    assert pool.run(X)["sum0"].shape == (3, 96)


def test_a_request_that_is_split_to_a_fixed_batch_gets_them_whole(engine):
    nodes = [graphs.node("Neg", ["x"], ["a"]), graphs.node("Abs", ["a"], ["y"])]
    model = graphs.model(nodes, [graphs.tensor("x", [1, 64])], [graphs.tensor("y", [1, 64])])
    pool = engine.pool(model, provider="cpu", inner_outputs=["a"], batching={"split": True})
    np.testing.assert_array_equal(pool.run(X)["a"], -X["x"])


def test_they_work_with_external_weights_and_fusion_from_an_options_file(engine, tmp_path):
    model, feeds = encoders.encoder(), encoders.tokens()
    last = model.graph.node[-1].input[0]
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=256)
    ortkit.Options(provider="cpu", fuse=True, inner_outputs=[last]).save(tmp_path / "o.toml")
    session = engine.session(tmp_path / "m.onnx", ortkit.Options.load(tmp_path / "o.toml"))
    assert not session.unapplied
    expected = engine.session(encoders.encoder(), provider="cpu").run(feeds)["hidden"]
    np.testing.assert_allclose(session.run(feeds)[last], expected, atol=1e-4)


def test_they_work_on_both_sides_of_a_python_kernel():
    with ortkit.Engine(operators=[operators.REPEAT]) as engine:
        session = engine.session(operators.sandwich(), provider="cpu", inner_outputs=["a", "b"])
        found = session.run({"x": np.float32([[-1, 2, -3, 4]])})
    assert found["a"].tolist() == [[0, 2, 0, 4]]
    assert found["b"].tolist() == [[0, 2, 0, 4] * 3]


def test_a_provider_with_its_own_sdk_gives_them_from_its_part_and_from_the_cpus():
    with ortkit.Engine({"sdk": sdks.Sdk(refuses=["Tanh"])}) as engine:
        session = engine.session(
            networks.mlp(), provider="sdk", inner_outputs=["product0", "tanh0"]
        )
        found = session.run(X)
    assert found["product0"].shape == (3, 96)
    np.testing.assert_allclose(found["tanh0"], np.tanh(first_sum(X["x"])), atol=1e-5)


def test_a_name_that_is_not_a_value_of_the_main_graph_is_explained(engine):
    model = graphs.countdown()
    model.graph.node[0].name = "repeat"
    for source, name, message in [
        (networks.mlp(), "tanh", r"no value 'tanh'\. Did you mean 'tanh\d' or 'tanh\d'\?"),
        (model, "repeat", r"'repeat' is a node\. It writes 'y'"),
        (model, "after", r"only inside node 'repeat' \(Loop\)\. That node writes 'y'"),
    ]:
        with pytest.raises(ortkit.OptionsError, match=message):
            engine.session(source, inner_outputs=[name])
