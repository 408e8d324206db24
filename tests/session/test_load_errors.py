import os

import numpy as np
import onnx
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.compat import InferenceSession

X = np.ones((2, 4), np.float32)


def test_a_missing_kernel_names_the_dtype(engine):
    x, y = (tensor(name, [1, 1, 4, 4], np.float64) for name in "xy")
    nodes = [node("Neg", ["x"], ["a"]), node("Conv", ["a", "a"], ["y"])]
    with pytest.raises(ortkit.ModelError, match=r"Conv node on float64.*Cast its inputs"):
        engine.session(graphs.model(nodes, [x], [y]), provider="cpu")


def test_a_missing_locale_is_named(engine):
    model = graphs.unary("StringNormalizer", ["n"], object)
    model.graph.node[0].CopyFrom(
        node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", locale="xx_YY.none")
    )
    with pytest.raises(ortkit.ModelError, match=r"locale.*xx_YY\.none") as caught:
        engine.session(model, provider="cpu")
    assert ".cc:" not in str(caught.value)


def test_the_advice_on_a_dtype_suits_a_python_number(engine):
    session = engine.session(graphs.double(()))
    with pytest.raises(ortkit.InputError, match=r"np\.asarray\(value, 'float32'\)"):
        session.run({"x": 1.0})
    assert session.run({"x": np.asarray(1.0, "float32")})["y"] == 2


def test_the_drop_in_takes_one_provider_without_a_list():
    session = InferenceSession(graphs.double().SerializeToString(), None, "CPUExecutionProvider")
    session.set_providers("CPUExecutionProvider")
    assert session.run(None, {"x": X})[0].sum() == 16


@pytest.mark.skipif(os.name == "nt", reason="file names there are UTF-16")
def test_a_path_that_is_not_utf8_loads_with_its_external_weights(engine, tmp_path):
    (plain := tmp_path / "plain").mkdir()
    onnx.save(graphs.double(), plain / "m.onnx", save_as_external_data=True, size_threshold=0)
    name = os.fsdecode(b"caf\xe9")
    try:
        folder = plain.rename(tmp_path / name)
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    path = (folder / "m.onnx").rename(folder / f"{name}.onnx")
    for fuse in (False, True):
        assert engine.session(path, provider="cpu", fuse=fuse).run({"x": X})["y"].sum() == 16
    assert InferenceSession(path).run(None, {"x": X})[0].sum() == 16
    assert engine.infer_shapes(path)["y"].shape == ("n", 4)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ortkit.ModelError, match="truncated"):
        engine.session(path, provider="cpu")


@pytest.mark.parametrize("spoilt", ["input", "output", "dim", "inner"])
def test_a_name_that_is_not_utf8_is_a_model_error(engine, spoilt):
    nodes = [node("Neg", ["inputQ"], ["innerQ"]), node("Neg", ["innerQ"], ["outputQ"])]
    model = graphs.model(nodes, [tensor("inputQ", ["dimQ"])], [tensor("outputQ", ["dimQ"])])
    data = model.SerializeToString().replace(f"{spoilt}Q".encode(), spoilt.encode() + b"\xe9")
    calls = [engine.infer_shapes, lambda model: engine.pool(model, batching=ortkit.Batching())]
    if spoilt == "inner":  # which a plain session never has to show
        assert engine.session(data).run({"inputQ": X[0]})["outputQ"].sum() == 4
    else:
        calls += [engine.session, InferenceSession, lambda model: engine.session(model, fuse=True)]
    for call in calls:
        with pytest.raises(ortkit.ModelError, match=rf"'{spoilt}\\xe9', which is not UTF-8"):
            call(data)
