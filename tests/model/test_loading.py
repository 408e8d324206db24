"""Finding a model, and saying why one will not load."""

import gzip
import os
import pickle

import numpy as np
import onnx
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.model.external import external_files
from ortkit.model.source import locate

X = np.ones((1, 4), np.float32)
WHOLE = graphs.double().SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 90387606\n"

needs_links = pytest.mark.skipif(os.name != "posix", reason="makes symbolic links")


def save_with_external_weights(path):
    x, y = tensor("x", ["n", 4]), tensor("y", ["n", 4])
    nodes = [node("MatMul", ["x", "w"], ["wide"]), node("MatMul", ["wide", "v"], ["y"])]
    weights = {"w": 2 * np.eye(4, 64, dtype="f"), "v": np.eye(64, 4, dtype="f")}
    proto = graphs.model(nodes, [x], [y], weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def doubles(engine, model):
    return engine.session(model).run({"x": X})["y"].tolist() == [[2] * 4]


def test_every_form_of_model(engine, tmp_path):
    path = graphs.save(graphs.double(), tmp_path / "modèle 模型" / "a.onnx")
    for model in (graphs.double(), WHOLE, bytearray(WHOLE), path, str(path), path.parent):
        assert doubles(engine, model)


def test_the_ort_format(engine, tmp_path):
    onnxruntime = ortkit.runtime.load()
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(WHOLE, settings, ["CPUExecutionProvider"])
    assert doubles(engine, tmp_path)
    assert doubles(engine, (tmp_path / "model.ort").read_bytes())


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a.onnx", "model.onnx", "onnx/model.onnx"], "model.onnx"),
        (["a.onnx", "onnx/model.onnx", "onnx/model_int8.onnx"], "onnx/model.onnx"),
        (["Only.ONNX", "._Only.onnx", "config.json"], "Only.ONNX"),
        (["onnx/only.onnx"], "onnx/only.onnx"),
    ],
)
def test_the_model_of_a_folder(tmp_path, files, chosen):
    for name in files:
        graphs.save(graphs.double(), tmp_path / name)
    assert locate(tmp_path).path == tmp_path / chosen


def test_what_cannot_be_found(tmp_path):
    def message(model):
        with pytest.raises(ortkit.ModelError) as caught:
            locate(model)
        return str(caught.value)

    assert "holds no .onnx" in message(tmp_path)
    for name in ("encoder.onnx", "decoder.onnx"):
        graphs.save(graphs.double(), tmp_path / name)
    assert "'decoder.onnx', 'encoder.onnx'" in message(tmp_path)
    assert "Did you mean 'encoder.onnx'" in message(tmp_path / "encodr.onnx")
    assert "hf://org/repo/path" in message("https://example.invalid/model.onnx")
    assert "incomplete" in message("hf://org")
    assert "not int" in message(3)


def test_external_weights(engine, tmp_path, monkeypatch):
    path = save_with_external_weights(tmp_path / "model.onnx")
    assert external_files(locate(path)) == ["weights.bin"]
    monkeypatch.chdir(tmp_path)
    assert doubles(engine, "model.onnx")


@needs_links
def test_external_weights_in_a_cache_of_links(engine, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    save_with_external_weights(blobs / "model.onnx")
    snapshot.mkdir(parents=True)
    for name, digest in (("model.onnx", "11"), ("weights.bin", "22")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert doubles(engine, snapshot.parent)
    assert doubles(engine, tmp_path)
    (blobs / "11").unlink()
    with pytest.raises(ortkit.ModelError, match="is a link to"):
        engine.session(snapshot.parent)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"missing: 'weights\.bin'"),
        (b"\0" * 8, "external data that cannot be used"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
)
def test_external_weights_that_are_not_there(engine, tmp_path, content, message):
    path = save_with_external_weights(tmp_path / "model.onnx")
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(ortkit.ModelError, match=message):
        engine.session(path)
    with pytest.raises(ortkit.ModelError, match="path, not its bytes"):
        engine.session(path.read_bytes())


def changed(ir_version=9, opset=17, op_type="Relu", domain=""):
    proto = graphs.unary(op_type)
    proto.ir_version, proto.opset_import[0].version = ir_version, opset
    proto.graph.node[0].domain = domain
    proto.opset_import.add(domain="com.example", version=1)
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "is truncated"),
        (WHOLE[:-6], "is truncated"),
        (LFS_POINTER, "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (gzip.compress(WHOLE), "gzip"),
        (pickle.dumps({}), "pickle"),
        (b'{"model_type": "bert"}', "not an ONNX model"),
        (changed(ir_version=99), r"IR version 99.*Upgrade ONNX Runtime, or export"),
        (changed(opset=99), r"opset 99.*Upgrade ONNX Runtime, or export with opset \d+"),
        (changed(op_type="Mine", domain="com.example"), "com.example:Mine.*op_libraries"),
        (changed(op_type="Nonsense"), "not a valid model.*Nonsense"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named_and_nothing_is_printed(engine, tmp_path, capfd, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    for model in (tmp_path / "bad.onnx", content):
        with pytest.raises(ortkit.ModelError, match=message):
            engine.session(model)
    assert capfd.readouterr() == ("", "")


@pytest.mark.download
def test_a_model_on_the_hub(engine, hub_model):
    address = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    assert hub_model(address).name == "model_quantized.onnx"
    assert "input_ids" in engine.session(address).inputs
    with pytest.raises(ortkit.ModelError, match=r"Cannot fetch 'onnx/modle\.onnx'"):
        locate("hf://Xenova/all-MiniLM-L6-v2/onnx/modle.onnx")


def test_external_weights_are_fetched_beside_a_hub_model(engine, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    save_with_external_weights(tmp_path / "remote" / "onnx" / "model.onnx")

    def download(repository, path, revision):
        assert (repository, revision) == ("org/name", "v2")
        (tmp_path / "onnx").mkdir(exist_ok=True)
        return (tmp_path / "remote" / path).rename(tmp_path / path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: ["a.onnx", "onnx/model.onnx"])
    assert doubles(engine, "hf://org/name@v2")
