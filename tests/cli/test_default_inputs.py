"""Every command takes the inputs that have a default."""

import numpy as np
import pytest

from graphs import model, node, save, tensor

QUICK = ("--iterations", 2, "--warmup", 1)


def affine():
    inputs = [tensor("x", ["n", 4]), tensor("bias", ["width"])]
    nodes = [node("Add", ["x", "bias"], ["y"])]
    return model(nodes, inputs, [tensor("y", None)], {"bias": np.zeros(4, "f")})


@pytest.mark.parametrize(
    "command",
    [
        ("bench", "--scenario", "single", "--scenario", "batch", "--batch-sizes", 3, *QUICK),
        ("profile", *QUICK),
        pytest.param(("tune", "--budget", 30), marks=pytest.mark.slow),
    ],
    ids=lambda command: command[0],
)
def test_commands(cli, tmp_path, command):
    path = save(affine(), tmp_path / "m.onnx")
    ran = cli(command[0], path, *command[1:], "--value", "bias=2", "--json")
    assert ran.status == 0, ran.err
    assert [each["name"] for each in ran.json["inputs"]] == ["x", "bias"]


def test_compare_replaces_the_default_on_both_sides(cli, tmp_path):
    path = save(affine(), tmp_path / "m.onnx")
    ran = cli("compare", path, path, *QUICK, "--value", "bias=2", "--json")
    assert ran.status == 0, ran.err
    assert [each["name"] for each in ran.json["inputs"]] == ["x", "bias"]


def test_inspect_lists_them_as_optional(cli, tmp_path):
    path = save(affine(), tmp_path / "m.onnx")
    text = " ".join(cli("inspect", path).out.split())
    assert "bias: optional float32 [width] has a default" in text
    inputs = cli("inspect", path, "--dim", "width=4", "--json").json["inputs"]
    facts = [(each["shape"], each["optional"], each["has_default"]) for each in inputs]
    assert facts == [(["n", 4], False, False), ([4], True, True)]
