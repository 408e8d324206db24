import numpy as np
import pytest

from graphs import model, node, save, tensor
from ortkit.model.source import locate
from ortkit.samples import InputFlags, find_mix
from ortkit.samples.sets import read_samples
from ortkit.session import analysis_of


@pytest.fixture
def workload(engine):
    """Finds the workload of a model, given InputFlags' fields."""

    def find(proto, **flags):
        source = locate(proto)
        return find_mix(source, engine.session(source), InputFlags(**flags)).first

    return find


@pytest.fixture
def accepting():
    """Builds a model that accepts anything, so that only its signature gives a clue."""

    def build(*inputs):
        nodes = [node("Shape", [each.name], [f"y{i}"]) for i, each in enumerate(inputs)]
        outputs = [tensor(each.output[0], None, np.int64) for each in nodes]
        return model(nodes, list(inputs), outputs)

    return build


@pytest.fixture
def encoder():
    """A text encoder with 50 words and 100 positions."""
    nodes = [
        node("Gather", ["words", "ids"], ["embedded"]),
        node("Shape", ["ids"], ["length"], start=1),
        node("Slice", ["positions", "zero", "length", "zero"], ["placed"]),
        node("Add", ["embedded", "placed"], ["y"]),
    ]
    weights = {"words": np.ones((50, 8), "f"), "positions": np.ones((100, 8), "f"), "zero": [0]}
    inputs = [
        tensor("ids", ["batch", "sequence"], np.int64),
        tensor("mask", ["batch", "sequence"], np.int64),
        tensor("lengths", ["batch"], np.int32),
        tensor("scales", [3]),
    ]
    return model(nodes, inputs, [tensor("y", None)], weights)


@pytest.fixture
def read(engine, accepting, tmp_path):
    """Reads a file in tmp_path, for a model or for one that has the given inputs."""

    def read(name, content, *inputs, proto=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = locate(save(proto or accepting(*inputs), tmp_path / "model/onnx/m.onnx"))
        return read_samples(tmp_path / name, source, analysis_of(engine.session(source)), **options)

    return read
