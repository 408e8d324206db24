"""The float32 pass, on the places where a graph can name float16."""

import numpy as np
import onnx
import pytest

from ortkit.model.source import locate
from ortkit.rewrite.passes import InapplicableError, Job, float32
from ortkit.rewrite.working import WorkingModel

HALF = np.float16
AWKWARD = """<ir_version: 9, opset_import: ["" : 17]>
g (float16[n, 2] x, float[n, 2] single, bool flag)
    => (float16[n, 2] y, float16[n, 2] product, float16[n, 2] x, float[n, 2] mixed) {
    product = MatMul(x, matrix)
    narrow = Cast<to = 10>(single)
    shape = Shape(x)
    ones = ConstantOfShape<value = float16[1] {15360}>(shape)
    y = If(flag) <
        then_branch = a () => (float16[n, 2] total) { total = Sum(product, narrow, ones) },
        else_branch = b () => (float16[n, 2] scaled) { scaled = Mul(product, gain) }
    >
    wide = Cast<to = 1>(matrix)
    mixed = MatMul(single, wide)
}"""


def widened(text, folder):
    proto = onnx.parser.parse_model(text)
    for name, items in {"matrix": [[1, 2], [3, 4]], "gain": [2, 3]}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(items, HALF), name))
    job = Job(WorkingModel.copy_of(locate(proto), folder), None, None, (), None)
    return proto, float32.PASS.prepare(job).apply({})


@pytest.mark.parametrize("flag", [True, False])
def test_only_the_edges_stay_in_float16(engine, tmp_path, flag):
    proto, wide = widened(AWKWARD, tmp_path)
    onnx.checker.check_model(wide.proto, full_check=True)
    halves = {name for name, edge in wide.analysis.shapes.items() if edge.dtype == HALF}
    assert halves == {"x", "y", "product"}
    assert wide.weight_shape("wide") == (2, 2)
    feeds = {"x": np.array([[1, -2]], HALF), "single": np.float32([[3, 4]]), "flag": np.array(flag)}
    old, new = (engine.session(each, provider="cpu").run(feeds) for each in (proto, wide.source))
    for name, expected in old.items():
        np.testing.assert_array_equal(new[name], expected, strict=True)


@pytest.mark.parametrize(
    ("more", "reason"),
    [("seq(float16[2]) more", "in a sequence"), ("float16[2] gain", "a feed may")],
)
def test_inputs_that_cannot_be_cast_are_named(tmp_path, more, reason):
    with pytest.raises(InapplicableError, match=reason):
        widened(AWKWARD.replace("bool flag", f"bool flag, {more}"), tmp_path)
