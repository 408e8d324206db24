"""Inputs that have a default are fed if a flag sets them, and left alone if none does."""

import numpy as np
import pytest

from graphs import model, node, tensor
from ortkit.errors import InputError


def affine():
    """y = (x @ w + bias) * gain, in which all but x have a default."""
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Add", ["product", "bias"], ["sum"]),
        node("Mul", ["sum", "gain"], ["y"]),
    ]
    declared = {"x": ["n", None], "w": ["rows", 4], "bias": [4], "gain": []}
    weights = {"w": np.ones((3, 4), "f"), "bias": np.zeros(4, "f"), "gain": np.float32(1)}
    return model(nodes, [tensor(*each) for each in declared.items()], [tensor("y", None)], weights)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {"x": (2, 3)}),
        ({"shapes": ["5x3"]}, {"x": (2, 3)}),
        ({"values": ["bias=1,2,3,4", "gain=2"]}, {"x": (2, 3), "bias": (4,), "gain": ()}),
        ({"values": ["w=2"]}, {"x": (2, 3), "w": (3, 4)}),
        ({"shapes": ["w=7x4"]}, {"x": (2, 7), "w": (7, 4)}),
        ({"dims": ["rows=7"]}, {"x": (2, 7), "w": (7, 4)}),
    ],
)
def test_flags(workload, flags, expected):
    feeds = workload(affine(), **flags).feeds(2)
    assert {name: value.shape for name, value in feeds.items()} == expected


def test_files(workload, tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((2, 3), "f"))
    np.save(tmp_path / "bias.npy", np.full(4, 5, "f"))
    assert list(workload(affine(), path=tmp_path / "rows.npy").feeds()) == ["x"]
    workload(affine(), path=tmp_path / "bias.npy").save(tmp_path / "saved.npz")
    assert workload(affine(), path=tmp_path / "saved.npz").request(3)["bias"].tolist() == [5] * 4


def test_a_misspelt_name(workload):
    with pytest.raises(InputError, match="Did you mean 'bias'"):
        workload(affine(), values=["bais=1"])
