"""What the graph proves about merging and padding, one rule at a time."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from ortkit.analysis.coupling import prove
from ortkit.lazy_model import Model
from ortkit.model.source import locate

WEIGHTS = {
    **{f"i{n}".replace("-", "_"): np.int64([n]) for n in (-1, 0, 1, 2, 4, 8)},
    "s0": np.int64(0),
    "s1": np.int64(1),
    "zero": np.float32(0),
    "one": np.float32(1),
    "weak": np.float32(-20),
    "strong": np.float32(-1e9),
    "yes": np.array(True),
    "middle": np.uint8(128),
    "table": np.ones(16, np.float32),
    "window": np.ones((1, 1, 3), np.float32),
    "cell": np.ones((1, 1, 1), np.float32),
}
LENGTH = "n = Shape<start=1>(x) "
POSITIONS = LENGTH + "last = Squeeze(n) p = Range(s0, last, s1) "
SCORES = "c = Unsqueeze(x, i2) r = Unsqueeze(x, i1) scores = MatMul(c, r) "
HIDE = "h = Sub(one, mask) bias = Mul(h, strong) masked = Add(x, bias) "
ROWS = "all = Shape<end=1>(x) count = Squeeze(all) b = Range(s0, count, s1) r = Unsqueeze(b, i1) "
FLAT = POSITIONS + ROWS + "flat = Reshape(x, i_1) "
PAIRS = (
    POSITIONS
    + ROWS
    + (
        "s = Shape(x) er = Expand(r, s) ep = Expand(p, s) "
        "ur = Unsqueeze(er, i2) up = Unsqueeze(ep, i2) "
    )
)
STEPS = "t = Transpose(x) steps = Unsqueeze(t, i2) "


def proof(body, *, pad=True, fill=0, opset=18):
    proto = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "mine": 1]>'
        f"g (float[batch, length] x, float[batch, length] mask) => (y) {{ {body} }}"
    )
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in WEIGHTS.items())
    padding = {"x": {1: ("length", fill)}, "mask": {1: ("length", 0)}} if pad else {}
    return prove(Model(locate(proto)).analysis(), {"x": 0, "mask": 0}, padding)


def is_padded(body, x, mask=None, fill=0):
    x = np.float32([x])
    feeds = {"x": x, "mask": np.ones_like(x) if mask is None else np.float32([mask])}
    found = proof(body, fill=fill)
    return not found.faults and not found.conditions.unmet(feeds)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("m = ReduceMean(x, i0) y = Sub(x, m)", "mixes the rows"),
        ("r = Reshape(x, i_1) m = ReduceMax(r) y = Add(x, m)", "mixes the rows"),
        ("t = Transpose(x) y = Softmax(t)", "mixes the rows"),
        ("t = Transpose(x) y = MatMul(t, x)", "mixes the rows"),
        ("t = Transpose(x) y = MatMul(x, t)", "mixes the rows"),
        ('y = Einsum<equation="ij,kj->ij">(x, x)', "mixes the rows"),
        ("t = Transpose(x) s = Shape(x) y = Reshape(t, s)", "mixes the rows"),
        ("y = CumSum(x, s0)", "mixes the rows"),
        ("y = Trilu(x)", "mixes the rows"),
        ("f = Gather(x, s0) y = Add(x, f)", "mixes the rows"),
        ("f = Slice(x, i0, i1) y = Add(x, f)", "mixes the rows"),
        ("y = Concat<axis=0>(x, x)", "mixes the rows"),
        ("y = LayerNormalization<axis=0>(x, one)", "mixes the rows"),
        ("y = MeanVarianceNormalization<axes=[0]>(x)", "mixes the rows"),
        ("u = Unsqueeze(x, i2) y = RNN<hidden_size=1>(u, cell, cell)", "mixes the rows"),
        ("n = Size(x) f = Cast<to=1>(n) y = Mul(x, f)", "depends on the size"),
        (ROWS + "f = Cast<to=1>(r) y = Add(x, f)", "numbers the rows"),
        (ROWS + "f = Gather(table, r) y = Add(x, f)", "numbers the rows"),
        (FLAT + "at = Add(r, p) y = Gather(flat, at)", "numbers the rows"),
        (FLAT + "k = Mul(p, all) at = Add(r, k) y = Gather(flat, at)", "numbers the rows"),
        (FLAT + "k = Mul(r, n) j = Add(k, p) at = Add(j, s1) y = Gather(flat, at)", "numbers the"),
        (PAIRS + "at = Concat<axis=2>(up, ur) y = GatherND(x, at)", "numbers the rows"),
        ("y = Squeeze(x)", "cannot be followed"),
        ("twice = Concat<axis=0>(i2, i1) y = Tile(x, twice)", "be split"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "one scale"),
        ("y = RandomNormalLike(x)", "draws random"),
        ("y = Dropout(x, zero, yes)", "draws random"),
        ("y = mine.Relu(x)", "not known to keep requests apart"),
        ("y = NonZero(x)", "not known to keep requests apart"),
        (
            """c = Greater(zero, one) y = If(c) <then_branch = a () => (p) { p = Neg(x) },
            else_branch = b () => (q) { q = Softmax<axis=0>(x) }>""",
            "mixes the rows",
        ),
    ],
)
def test_rows_are_not_proved_apart(body, reason):
    assert reason in proof(body, pad=False).faults["y"]


def test_an_old_softmax_takes_in_the_later_axes():
    body = "t = Transpose(x) y = Softmax<axis=0>(t)"
    assert not proof(body, pad=False).faults
    assert "mixes the rows" in proof(body, pad=False, opset=11).faults["y"]


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(x, i1)",
        "y = CumSum(x, s1)",
        "unused = ReduceMax(x) y = Neg(x)",
        "q, s, z = DynamicQuantizeLinear(one) y = Mul(x, s)",
        "r = Reshape(x, i_1) e = Exp(r) s = Shape(x) y = Reshape(e, s)",
        "c = Cos(x) k = Mul(c, mask) t = ReduceSum(k, i1) n = ReduceSum(mask, i1) y = Div(t, n)",
        HIDE + "y = Softmax(masked)",
        HIDE + "y = ReduceMax(masked, i1)",
        HIDE + "half = Cast<to=10>(masked) y = ArgMax<axis=1>(half)",
        FLAT + "k = Mul(r, n) at = Add(p, k) own = Gather(flat, at) y = ReduceSum(own, i1)",
        PAIRS + "at = Concat<axis=-1>(ur, up) own = GatherND(x, at) y = ReduceSum(own, i1)",
        "r = Relu(x) y = ReduceMax(r, i1)",
        "y = Gather<axis=1>(x, s0)",
        LENGTH + "t = Slice(table, i0, n) y = Add(x, t)",
        POSITIONS + "t = Gather(table, p) y = Add(x, t)",
        POSITIONS + SCORES + "q = Unsqueeze(p, i1) later = Greater(p, q) "
        "m = Where(later, strong, scores) y = Softmax(m)",
        SCORES + "s = Shape(scores) all = Expand(strong, s) m = Trilu(all, s1) "
        "a = Add(scores, m) y = Softmax(a)",
        "u = Unsqueeze(x, i1) y = Conv<pads=[1, 1]>(u, window)",
        STEPS + "y = RNN<hidden_size=1>(steps, cell, cell)",
        "q = QuantizeLinear(x, one, middle) d = DequantizeLinear(q, one, middle) "
        "y = ReduceSum(d, i1)",
        "s = ReduceSum<keepdims=0>(mask, i1) y = QuantizeLinear<axis=0>(x, s)",
        "q = QuantizeLinear(x, one, middle) r = Unsqueeze(q, i1) c = Unsqueeze(q, i2) "
        "y = MatMulInteger(r, c, middle, middle)",
    ],
)
def test_padding_is_cleared(body):
    assert is_padded(body, [1, -2, 3, 4]), proof(body).faults


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean(x, i1)",
        "y = Softmax(x)",
        "y = ReduceMax(x, i1)",
        "k = Mul(x, mask) y = ReduceMax(k, i1)",
        "k = Add(x, mask) y = ReduceMax(k, i1)",
        "c = Cos(x) y = ReduceSum(c, i1)",
        "c = Cos(x) d = Sub(c, one) r = Div(one, d) k = Mul(r, mask) y = ReduceSum(k, i1)",
        "l = Log(mask) k = Mul(l, mask) y = ReduceSum(k, i1)",
        "h = Sub(one, mask) b = Mul(h, weak) m = Add(x, b) y = Softmax(m)",
        "b = Mul(mask, strong) m = Add(x, b) y = Softmax(m)",
        HIDE + "y = ReduceMin(masked, i1)",
        HIDE + "t = Tanh(masked) y = Softmax(t)",
        SCORES + HIDE + "b = Unsqueeze(bias, i2) m = Add(scores, b) y = Softmax(m)",
        LENGTH + "long = Greater(n, i8) y = Where(long, x, zero)",
        LENGTH + "f = Cast<to=1>(n) y = Div(x, f)",
        LENGTH + "odd = Mod(n, i2) f = Gather(table, odd) y = Mul(x, f)",
        LENGTH + "ones = Expand(one, n) f = ReduceSum(ones) y = Mul(x, f)",
        LENGTH + "k = Sub(n, i2) ones = ConstantOfShape<value=float[1]{1}>(k) "
        "f = ReduceSum(ones) y = Mul(x, f)",
        LENGTH + "c = Cos(table) t = Expand(c, n) f = ReduceSum(t) y = Mul(x, f)",
        POSITIONS + "back = Sub(last, p) t = Gather(table, back) y = Add(x, t)",
        "y = Gather<axis=1>(x, i_1)",
        "y = Slice(x, i_1, i8, i1)",
        "y = Concat<axis=1>(x, x)",
        "y = LayerNormalization(x, one)",
        "y, at = TopK(x, i1)",
        "c = Cos(x) y = CumSum<reverse=1>(c, s1)",
        "c = Cos(x) u = Unsqueeze(c, i1) y = Conv<pads=[1, 1]>(u, window)",
        "u = Unsqueeze(x, i1) y = MaxPool<kernel_shape=[3], pads=[1, 1]>(u)",
        "q = QuantizeLinear(x, one, middle) r = Unsqueeze(q, i1) c = Unsqueeze(q, i2) "
        "y = MatMulInteger(r, c)",
        STEPS + "all, y = RNN<hidden_size=1>(steps, cell, cell)",
        STEPS + 'y = RNN<hidden_size=1, direction="reverse">(steps, cell, cell)',
    ],
)
def test_padding_is_not_cleared_though_merging_is(body):
    assert not proof(body, pad=False).faults
    assert not is_padded(body, [1, -2, 3, 4])


@pytest.mark.parametrize(
    "layer",
    [
        "w = Squeeze(cell, i0) t = MatMul(unit, w)",
        "t = LayerNormalization(unit, one)",
        "t = Softmax(unit)",
        "l = Log(mask) q = Unsqueeze(l, i2) t = Softmax(q)",
    ],
)
def test_a_nan_in_the_padding_is_hidden_by_a_choice_but_not_by_a_zero(layer):
    body = "u = Unsqueeze(x, i2) size = ReduceL2(u, i2) unit = Div(u, size) " + layer
    body += " s = Squeeze(t, i2) keep = Cast<to=9>(mask) "
    label = " total = ReduceSum(k, i1) y = Greater(total, one)"
    assert is_padded(body + "k = Where(keep, s, zero)" + label, [1, 2])
    assert not is_padded(body + "k = Mul(s, mask)" + label, [1, 2])


def test_conditions_hold_back_single_requests():
    softmax = HIDE + "y = Softmax(masked)"
    assert is_padded(softmax, [1, 2], [1, 0])
    assert not is_padded(softmax, [1, 2], [0, 0])
    assert not is_padded(softmax, [-2e9, -3e9])
    assert not is_padded(softmax, [np.nan, 1])
    assert is_padded("y = ReduceMax(x, i1)", [1, 2], fill=-1e4)
    assert not is_padded("y = ReduceMax(x, i1)", [-2e4, -3e4], fill=-1e4)
    assert is_padded("y = Slice(x, i0, i4, i1)", [1] * 4)
    assert not is_padded("y = Slice(x, i0, i4, i1)", [1] * 3)
    assert not is_padded(LENGTH + "t = Slice(table, i0, n) y = Add(x, t)", [1] * 17)


@pytest.mark.parametrize(
    "layer",
    [
        "s = LeakyRelu(x)",
        "s = Mean(x, x)",
        "s = CumSum(x, s1)",
        "u = Unsqueeze(x, i2) s = ReduceSum<keepdims=0>(u, i2)",
        "u = Unsqueeze(x, i2) w = Squeeze(cell, i0) t = MatMul(u, w) s = Squeeze(t, i2)",
        "u = Unsqueeze(x, i1) t = Conv(u, cell) s = Squeeze(t, i1)",
        "f = Flatten<axis=2>(x) w = Squeeze(cell, i0) t = Gemm(f, w, one) "
        "n = Shape(x) s = Reshape(t, n)",
    ],
)
def test_a_layer_does_not_hide_values_that_outweigh_the_mask(layer):
    body = layer + " h = Sub(one, mask) b = Mul(h, strong) m = Add(s, b) y = Softmax(m)"
    assert is_padded(body, [-2e4, -3e4])
    assert not is_padded(body, [-2e12, -3e12])


@pytest.mark.parametrize(
    ("arguments", "is_cleared"),
    [
        ("(u, w, table, keep)", True),
        ("(u, w, table, , , added)", True),
        ("<unidirectional=1>(u, w, table)", True),
        ("(u, w, table)", False),
        ("<mask_filter_value=-5.0>(u, w, table, keep)", False),
    ],
)
def test_fused_attention_needs_a_mask(arguments, is_cleared):
    body = HIDE + (
        "u = Unsqueeze(x, i2) w = Squeeze(window, i0) keep = Cast<to=6>(mask) "
        "both = Concat<axis=0>(i1, i2) added = Unsqueeze(bias, both) "
        f"y = com.microsoft.Attention{arguments}"
    )
    assert is_padded(body, [1, 2]) == is_cleared
    assert is_padded(body, [1e6, 2e6]) == ("unidirectional" in arguments)
