import errno
import shutil

import numpy as np
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.model.source import locate
from ortkit.rewrite import saving
from ortkit.rewrite.working import WorkingModel


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "out").mkdir()
    return folder


@pytest.fixture
def save(tmp_path, out):
    """Writes a model whose every weight is the given value."""
    (work := tmp_path / "work").mkdir()

    def save(value, external=True):
        ports = [tensor("x", [1])], [tensor("y", [8192])]
        weights = {"w": np.full(8192, value, np.float32)}
        source = locate(graphs.model([node("Mul", ["x", "w"], ["y"])], *ports, weights))
        saving.save(WorkingModel.copy_of(source, work), out / "fast[1].onnx", external=external)
        return out / "fast[1].onnx"

    return save


def answer(path):
    return ortkit.Engine().session(path, provider="cpu").run({"x": np.float32([1])})["y"][0]


@pytest.mark.parametrize("name", ["previous.onnx", "fast.onnx.bak", "backups/monday"])
@pytest.mark.parametrize("external", [True, False])
def test_weights_stay_for_as_long_as_a_backup_names_them(save, out, name, external):
    (out / "backups").mkdir()
    (out / "notes.txt").write_text("not a model")
    shutil.copy(save(1), out / name)
    assert answer(save(2, external)) == 2
    shutil.move(out / name, out / "restored.onnx")
    assert answer(out / "restored.onnx") == 1
    (out / "restored.onnx").unlink()
    assert answer(save(3)) == 3
    assert len(list(out.glob("*.data"))) == 1


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("value", [1, 2], ids=["the same weights", "other weights"])
def test_a_failed_write_leaves_the_folder_as_it_was(save, out, monkeypatch, error, value):
    path = save(1)
    before = sorted(out.iterdir())

    def fail(*_):
        raise error

    monkeypatch.setattr(saving, "write_atomically", fail)
    with pytest.raises(type(error)):
        save(value)
    assert (sorted(out.iterdir()), answer(path)) == (before, 1)
