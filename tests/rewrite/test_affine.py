"""Folding arithmetic into convolutions changes no answer."""

import numpy as np
import onnx
import pytest

import networks
from ortkit.model.source import locate
from ortkit.rewrite.affine import fold
from ortkit.rewrite.working import WorkingModel

SWISH = "p = Add(b, three)  q = Clip(p, zero, six)  r = Mul(b, q)  s = Div(r, six)"
SCALED = f"t = Mul(scalar, a)  b = Add(t, channels)  {SWISH}  u = Mul(s, scalar)  c = Sub(u, six)"
SHAPES = {"w": (8, 3, 3, 3), "v": (8, 4, 3, 3), "scalar": (1,), "channels": (8, 1, 1)}
SHAPES |= {"columns": (8,), "deeper": (1, 1, 1, 1, 1)}
[FEEDS] = networks.samples(1, (2, 3, 10, 10))


def build(middle, last="Conv <group = 2> (c, v)"):
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float[n, 3, 10, 10] x) => (float[] y) '
        f"{{ a = Conv(x, w)  {middle}  y = {last} }}"
    )
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape) for name, shape in SHAPES.items()}
    for name, array in (weights | {"zero": 0, "three": 3, "six": 6}).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(array, "f4"), name))
    return proto


@pytest.mark.parametrize(
    ("proto", "left"),
    [
        (build(SCALED), "Conv HardSigmoid Mul Conv"),
        (
            build(SCALED, "Conv <group = 2, pads = [1, 1, 1, 1]> (c, v)"),
            "Conv HardSigmoid Mul BatchNormalization Conv",
        ),
        (
            build(SCALED, 'Conv <group = 2, auto_pad = "SAME_UPPER"> (c, v)'),
            "Conv HardSigmoid Mul BatchNormalization Conv",
        ),
        (build(f"b = Div(a, scalar)  {SWISH}", "Relu(s)"), "Conv HardSigmoid Mul Identity Relu"),
        (build("b = Mul(a, scalar)", "Mul(b, columns)"), "Conv Mul"),
        (build("b = Mul(a, scalar)", "Sub(scalar, b)"), "Conv Sub"),
        (build("b = Mul(a, scalar)", "Add(b, deeper)"), "Conv Add"),
    ],
)
def test_folding_keeps_the_answers(engine, tmp_path, proto, left):
    folded = fold(WorkingModel.copy_of(locate(proto), tmp_path))
    assert [node.op_type for node in folded.nodes] == left.split()
    old, new = (engine.session(e, provider="cpu").run(FEEDS)["y"] for e in (proto, folded.source))
    np.testing.assert_allclose(new, old, atol=1e-5 * np.abs(old).max())


@pytest.mark.parametrize("proto", [networks.convnet(), build("b = Mul(a, scalar)", "Add(a, b)")])
def test_what_the_runtime_folds_or_another_node_reads_is_left(tmp_path, proto):
    assert fold(WorkingModel.copy_of(locate(proto), tmp_path)) is None
