"""External weights in a Hugging Face cache that keeps its blobs in several folders."""

import errno
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.bench.demo import demo_model
from ortkit.model import hub_cache
from ortkit.model.source import locate

pytestmark = pytest.mark.skipif(os.name != "posix", reason="makes symbolic links")


def scaling(factor):
    nodes = [node("Mul", ["x", "w"], ["y"])]
    weights = {"w": np.full(64, factor, np.float32)}
    return graphs.model(nodes, [tensor("x", [64])], [tensor("y", [64])], weights)


def snapshot(root, proto, commit="a", xet=("model.onnx", "w.bin"), location="w.bin"):
    """Lays a model out as the client does, and gives its path."""
    repository = root / "hub" / "models--org--name"
    model = repository / "snapshots" / (commit * 40) / "onnx" / "model.onnx"
    for folder in ((model.parent / location).parent, repository / "blobs", root / "hub" / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    (root / "hub" / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    onnx.save(proto, model, save_as_external_data=True, location=location, size_threshold=200)
    for file in (model, model.parent / location):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        blob = file.replace(repository / "blobs" / digest)
        file.symlink_to(os.path.relpath(blob, file.parent))
        if file.name in xet:
            shared = root / "hub" / "blobs" / digest[:2] / digest
            shared.parent.mkdir(exist_ok=True)
            blob.replace(shared)
            blob.symlink_to(os.path.relpath(shared, blob.parent))
    return model


def factor_of(engine, model):
    return engine.session(model, provider="cpu").run({"x": np.ones(64, np.float32)})["y"][0]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "own"))
    return tmp_path / "own" / "hub"


@pytest.fixture
def _old_runtime(monkeypatch, own_cache):
    monkeypatch.setattr(hub_cache, "_runtime_is_old", lambda: True)


@pytest.fixture
def _no_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)


@pytest.mark.parametrize("location", ["w.bin", "data/w.bin"])
@pytest.mark.parametrize("xet", [(), ("w.bin",), ("model.onnx",), ("model.onnx", "w.bin")], ids=str)
def test_every_layout_loads_on_this_runtime(engine, tmp_path, xet, location):
    model = snapshot(tmp_path, scaling(3), xet=xet, location=location)
    (tmp_path / "link").symlink_to(model.parent)
    for name in (model, model.parents[1], model.parents[3], tmp_path / "link"):
        assert factor_of(engine, name) == 3


def test_a_scattered_model_is_fused(engine, tmp_path, own_cache):
    model = snapshot(tmp_path, onnx.load_model_from_string(demo_model().data))
    session = engine.session(model, provider="cpu", fuse=True)
    assert session.options.fuse, session.unapplied
    feeds = {"input_ids": np.int64([[1, 2, 3]]), "attention_mask": np.int64([[1, 1, 1]])}
    for name, expected in engine.session(demo_model(), provider="cpu").run(feeds).items():
        np.testing.assert_allclose(session.run(feeds)[name], expected, atol=1e-4)


@pytest.mark.usefixtures("_old_runtime")
def test_links_are_made_once_by_any_number_of_loaders(engine, tmp_path, own_cache):
    model = snapshot(tmp_path, scaling(3))
    with ThreadPoolExecutor(8) as threads:
        [path] = {source.path for source in threads.map(locate, [model] * 8)}
    assert list(path.parents[1].iterdir()) == [path.parent]
    assert path.with_name("w.bin").samefile(model.with_name("w.bin"))
    assert not own_cache.exists()
    path.with_name("w.bin").unlink()
    assert factor_of(engine, model) == 3


@pytest.mark.usefixtures("_old_runtime", "_no_hard_links")
def test_copies_are_made_instead_and_go_with_their_models(engine, tmp_path, own_cache):
    first, second = snapshot(tmp_path, scaling(3)), snapshot(tmp_path, scaling(4), "b")
    assert (factor_of(engine, first), factor_of(engine, second)) == (3, 4)
    shutil.rmtree(first.parents[1])
    third = snapshot(tmp_path, scaling(5), "c")
    kept = {locate(model).path.parent for model in (second, third)}
    assert set(own_cache.iterdir()) == kept


@pytest.mark.usefixtures("_old_runtime", "_no_hard_links")
def test_having_nowhere_to_write_is_explained(tmp_path, own_cache):
    own_cache.parent.write_text("a file in the way")
    model = snapshot(tmp_path, scaling(3))
    with pytest.warns(RuntimeWarning, match="ORTKIT_CACHE_DIR"):
        assert locate(model).path == model


@pytest.mark.usefixtures("_old_runtime")
def test_a_link_that_leaves_the_cache_is_still_refused(engine, tmp_path):
    model = snapshot(tmp_path, scaling(3))
    weights = model.with_name("w.bin")
    outside = weights.resolve().rename(tmp_path / "outside")
    weights.unlink()
    weights.symlink_to(outside)
    for fuse in (False, True):
        with pytest.raises(ortkit.ModelError, match="external data"):
            engine.session(model, provider="cpu", fuse=fuse)
