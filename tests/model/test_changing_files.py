"""Reading a model while its file may be replaced."""

import os

import numpy as np
import onnx
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.model import wire
from ortkit.model.external import external_files
from ortkit.model.outline import read_outline
from ortkit.model.reading import skim_model
from ortkit.model.source import ModelSource, locate
from ortkit.session import variants

READERS = [read_outline, external_files, skim_model]


def chain(length=1500):
    nodes = [node("Tanh", [f"h{i}"], [f"h{i + 1}"]) for i in range(length)]
    weights = {"unused": np.arange(200, dtype=np.float32)}
    return graphs.model(nodes, [tensor("h0", ["n"])], [tensor(f"h{length}", ["n"])], weights)


@pytest.fixture
def path(tmp_path):
    return graphs.save(chain(), tmp_path / "model.onnx")


def during_a_read(monkeypatch, action):
    fields, pending = wire.fields, [action]

    def interrupted(data, span):
        if pending and span[0]:  # within the model, so some of it has been read
            pending.pop()()
        return fields(data, span)

    monkeypatch.setattr(wire, "fields", interrupted)


@pytest.mark.parametrize("read", [*READERS, lambda source: ortkit.Engine().session(source)])
@pytest.mark.parametrize("content", [b"", chain(1600).SerializeToString()], ids=["empty", "other"])
def test_a_file_that_is_overwritten_is_an_error(path, monkeypatch, read, content):
    during_a_read(monkeypatch, lambda: path.write_bytes(content))
    with pytest.raises(ortkit.ModelError, match="changed while it was being read"):
        read(locate(path))


@pytest.mark.skipif(os.name != "posix", reason="Windows does not replace an open file")
def test_a_file_that_is_renamed_over_is_read_whole(path, monkeypatch):
    other = graphs.save(chain(3), path.with_name("other.onnx"))
    during_a_read(monkeypatch, lambda: other.replace(path))
    assert list(read_outline(locate(path)).outputs) == ["h1500"]


@pytest.mark.parametrize("step", ["pool", "reload"])
def test_a_pool_never_analyses_another_model_than_it_loaded(path, monkeypatch, step):
    engine, load = ortkit.Engine(), variants.load
    make = engine.pool if step == "pool" else engine.pool(path).reload

    def replaced_after(*arguments):
        loaded = load(*arguments)
        graphs.save(chain(3), path.with_name("other.onnx")).replace(path)
        return loaded

    monkeypatch.setattr(variants, "load", replaced_after)
    with pytest.raises(ortkit.ModelError, match="changed while it was being read"):
        make(path)


@pytest.mark.parametrize("read", [*READERS, ModelSource.sha256, ortkit.Engine().session])
def test_a_file_that_has_gone_is_an_error(path, read):
    source = locate(path)
    path.unlink()
    with pytest.raises(ortkit.ModelError, match=r"Cannot read .*model\.onnx"):
        read(source)


def test_a_source_follows_its_file(path):
    source, proto = locate(path), chain(20)
    assert (list(read_outline(source).outputs), external_files(source)) == (["h1500"], [])
    assert skim_model(locate(proto)) == proto
    onnx.save(proto, path, save_as_external_data=True, location="w", size_threshold=0)
    assert (read_outline(source).outputs, external_files(source)) == ({"h20": ("n",)}, ["w"])
