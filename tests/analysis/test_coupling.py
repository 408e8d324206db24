import numpy as np
import pytest
from onnx import helper

from graphs import model, node, tensor
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.coupling import find_coupling
from ortkit.model.source import locate

WEIGHTS = {"first": [0], "second": [1], "flat": [-1], "zero": np.float32(0), "yes": np.True_}
SWAP = node("Transpose", ["x"], ["t"])


def findings(nodes, padded=(), opset=17):
    inputs = [tensor(name, ["n", "length"]) for name in ("x", "mask")]
    proto = model(nodes, inputs, [tensor("y", None)], WEIGHTS, opset=opset)
    return find_coupling(ModelAnalysis(locate(proto)), {"x": 0, "mask": 0}, padded)


def branch(op_type, **attributes):
    nodes = [node(op_type, ["x"], [op_type], **attributes)]
    return helper.make_graph(nodes, op_type, [], [tensor(op_type, None)])


@pytest.mark.parametrize(
    "nodes",
    [
        [node("ReduceMean", ["x"], ["mean"], axes=[0]), node("Sub", ["x", "mean"], ["y"])],
        [node("ReduceSum", ["x", "first"], ["y"])],
        [node("Reshape", ["x", "flat"], ["r"]), node("ReduceMax", ["r"], ["y"])],
        [SWAP, node("Softmax", ["t"], ["y"])],
        [SWAP, node("MatMul", ["t", "x"], ["y"])],
        [node("CumSum", ["x", "first"], ["y"])],
        [node("LayerNormalization", ["x", "mask"], ["y"], axis=0)],
        [node("MeanVarianceNormalization", ["x"], ["y"], axes=[0])],
        [node("If", ["yes"], ["y"], then_branch=branch("Neg"), else_branch=branch("ReduceMax"))],
    ],
)
def test_rows_are_mixed(nodes):
    assert "mixes the rows" in findings(nodes)["y"]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("ReduceSum", ["x", "second"], ["y"])],
        [node("ReduceSum", ["x"], ["y"], noop_with_empty_axes=1)],
        [SWAP, node("Softmax", ["t"], ["y"], axis=0)],
        [node("ReduceSum", ["x"], ["unused"]), node("Neg", ["x"], ["y"])],
        [node("DynamicQuantizeLinear", ["zero"], ["q", "s", "z"]), node("Mul", ["x", "s"], ["y"])],
        [node("Shape", ["x"], ["shape"]), node("ReduceProd", ["shape"], ["y"])],
    ],
)
def test_rows_are_left_apart(nodes):
    assert findings(nodes) == {}


def test_an_old_softmax_takes_in_the_later_axes():
    nodes = [SWAP, node("Softmax", ["t"], ["y"], axis=0)]
    assert "mixes the rows" in findings(nodes, opset=11)["y"]


def test_random_numbers():
    nodes = [node("RandomNormalLike", ["x"], ["y"], name="noise")]
    assert "RandomNormalLike node 'noise' draws random" in findings(nodes)["y"]


def test_a_maximum_could_pick_padding_unless_it_is_masked():
    plain = [node("ReduceMax", ["x"], ["y"], axes=[1])]
    masked = [node("Add", ["x", "mask"], ["m"]), node("ReduceMax", ["m"], ["y"], axes=[1])]
    assert "could pick the padding" in findings(plain, ["length"])["y"]
    assert findings(plain) == findings(masked, ["length"]) == {}
