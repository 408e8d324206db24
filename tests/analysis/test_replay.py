import onnx.parser
import pytest

from ortkit.analysis.replay import why_not_replayable
from ortkit.model.graph import Graph


def reason(body):
    header = '<ir_version: 9, opset_import: ["" : 18]> g (float[n, 4] x, int64[1] k) => (y)'
    return why_not_replayable(Graph(onnx.parser.parse_model(f"{header} {{ {body} }}")))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "z = Constant<value_ints=[0]>() y = Slice(x, z, k)",
            "(Slice) reads values from input 'k'",
        ),
        ("m = Neg(k) y = Reshape(x, m)", "(Reshape) reads values from input 'k'"),
        ("y = ReduceSum(x, k)", "(ReduceSum) reads values from input 'k'"),
        ("y = Trilu(x, k)", "(Trilu) reads values from input 'k'"),
        ("y = NonZero(x)", "(NonZero) reads values from input 'x'"),
        ("r = RandomUniformLike(x) y = Add(x, r)", "the same random values"),
    ],
)
def test_what_a_replay_would_freeze_is_named(body, expected):
    assert expected in reason(body)


@pytest.mark.parametrize(
    "body",
    ["y = Gather(x, k)", "s = Shape(k) y = Expand(x, s)", "s = Shape(x) y = ConstantOfShape(s)"],
)
def test_shapes_and_values_that_stay_on_the_device_are_fine(body):
    assert reason(body) is None
