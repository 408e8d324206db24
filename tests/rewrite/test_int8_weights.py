"""Int8 stores each weight once, and folds what it can into the weights around a product."""

import numpy as np
import onnx
import pytest

import encoders
import networks
import ortkit
from ortkit.errors import LimitError
from ortkit.model import flow
from ortkit.rewrite.saving import save

RANDOM = np.random.default_rng(0)
WORDS, WIDTH = 600, 128
TABLE = np.float32(RANDOM.normal(size=(WORDS, WIDTH)) * RANDOM.uniform(0.5, 2, (WORDS, 1)))
# A few channels are far larger than the rest, so smoothing pays.
GAIN = np.where(np.arange(WIDTH) % 40, 1, 30).astype(np.float32)
SHIFT = RANDOM.normal(0, 2, WIDTH).astype(np.float32)
MATRIX = np.float32(RANDOM.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) / GAIN[:, None])
WEIGHTS = {"table": TABLE, "copy": TABLE.T.copy(), "gain": GAIN, "shift": SHIFT, "A": MATRIX}
WEIGHTS |= {"twin": MATRIX.T.copy(), "B": np.float32(RANDOM.normal(size=MATRIX.shape) * GAIN)}
IDS = [{"ids": RANDOM.integers(WORDS, size=count, dtype=np.int64)} for count in (151, 150, 149)]
ALL_IDS = {"ids": np.arange(WORDS, dtype=np.int64)}
NORM = "h = LayerNormalization(e, gain, shift)"


def build(body, outputs="float[n, ?] y", **weights):
    text = f"(int64[n] ids) => ({outputs}) {{ e = Gather(table, ids)  {body} }}"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {text}')
    read = {name for node in flow.all_nodes(proto.graph.node) for name in node.input}
    for name, array in (WEIGHTS | weights).items():
        if name in read:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def operators(version):
    return [each.op_type for each in version.nodes]


def count_matrices(version):
    return sum(np.prod(each.dims) >= MATRIX.size for each in version.proto.graph.initializer)


@pytest.fixture
def errors(engine):
    """The error of each row of each output, over that row's length."""

    def errors(proto, lowered, feeds=ALL_IDS):
        old, new = (engine.session(m, provider="cpu").run(feeds) for m in (proto, lowered.source))
        found = (
            np.linalg.norm(new[k] - v, axis=1) / np.linalg.norm(v, axis=1) for k, v in old.items()
        )
        return np.concatenate(list(found))

    return errors


def test_a_table_keeps_rows_of_any_size_in_under_a_third_of_the_space(lower, errors, tmp_path):
    sizes = np.logspace(-4, 4, WORDS, dtype=np.float32)[:, None]
    proto = build("y = Identity(e)", table=TABLE * sizes)
    _, lowered = lower(proto, IDS)
    assert errors(proto, lowered).max() < 0.015
    assert save(lowered, tmp_path / "small.onnx", external=False) < proto.ByteSize() / 3


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Identity(e)", {"table": np.where(TABLE > 5, np.float32(np.inf), TABLE)}),
        ("y = Identity(e)", {"table": TABLE[:, :4].copy()}),
        ("top = ReduceMax<axes = [0]>(table)  y = Sub(e, top)", {}),
    ],
    ids=["not finite", "narrow", "needed in float32"],
)
def test_a_table_that_would_not_gain_is_left(lower, body, weights):
    assert not lower(build(body, **weights), IDS)[0].layers


@pytest.mark.parametrize(
    "head",
    [
        "y = MatMul(h, copy)",
        "across = Transpose(table)  y = MatMul(h, across)",
        "y = Gemm<transB = 1>(h, table)",
    ],
    ids=["a copy", "transposed", "gemm"],
)
def test_a_tied_weight_is_stored_once(lower, errors, head):
    proto = build(f"{NORM}  {head}", gain=GAIN**0.5)
    lowering, lowered = lower(proto, IDS)
    assert (count_matrices(lowered), lowering.blocks) == (1, [["y", "e"]])
    for layers in ("ye", "y", "e"):
        assert errors(proto, lowering.apply(dict.fromkeys(layers, 0))).max() < 0.04


def test_smoothing_for_a_tied_product_spares_the_rows_of_the_table(lower, engine):
    gain = np.where(np.arange(WIDTH) % 40, 1, 100).astype(np.float32)
    proto = build(f"{NORM}  y = MatMul(h, copy)", "float[n, ?] y, float[n, ?] e", gain=gain)
    lowering, _ = lower(proto, IDS)
    for form in range(len(lowering.forms("y"))):
        lowered = lowering.apply({"y": form, "e": 0})
        found = engine.session(lowered.source, provider="cpu").run(ALL_IDS)["e"]
        assert (np.linalg.norm(found - TABLE, axis=1) / np.linalg.norm(TABLE, axis=1)).max() < 0.05


def test_a_rare_row_is_not_lost_to_one_wild_item(lower, errors):
    table, gain = TABLE.copy(), np.ones(WIDTH, np.float32)
    table[0, 5], gain[5] = 1e4, 1e-4
    proto = build("y = Mul(e, gain)", table=table, gain=gain)
    _, lowered = lower(proto, [{"ids": each["ids"].clip(1)} for each in IDS])
    assert errors(proto, lowered).max() < 0.02


@pytest.mark.parametrize("size", [1e30, np.finfo(np.float32).max])
def test_negative_ids_and_extreme_rows_come_through(lower, engine, size):
    table = TABLE.copy()
    table[0], table[1] = 0, np.where(TABLE[1] > 0, 0, -size)
    _, lowered = lower(build("y = Identity(e)", table=table), IDS)
    ids = np.array([0, -WORDS, 1, 1 - WORDS], np.int64)
    found = engine.session(lowered.source, provider="cpu").run({"ids": ids})["y"]
    np.testing.assert_allclose(found, table[ids], rtol=1e-5)


def test_a_table_with_two_names_is_stored_once(lower, errors):
    proto = build(
        "alias = Identity(table)  back = Neg(ids)  f = Gather(alias, back)  y = Add(e, f)"
    )
    lowering, lowered = lower(proto, IDS)
    assert (count_matrices(lowered), lowering.blocks) == (1, [["e", "f"]])
    assert errors(proto, lowered).max() < 0.015


def test_ids_are_still_checked_and_merged(lower, engine):
    _, lowered = lower(build(f"{NORM}  y = MatMul(h, copy)"), IDS)
    alone = engine.session(lowered.source, provider="cpu")
    with pytest.raises(LimitError, match=f"'ids'.*{WORDS}"):
        alone.run({"ids": np.array([WORDS], np.int64)})
    pool = engine.pool(lowered.source, provider="cpu", batching=ortkit.Batching())
    requests = [{"ids": np.array([each], np.int64)} for each in range(20)]
    for feeds, outputs in zip(requests, pool.map(requests), strict=True):
        np.testing.assert_allclose(outputs["y"], alone.run(feeds)["y"], rtol=1e-5)
    assert pool.stats().solo_reason is None


BRANCHES = """size = Size(ids)  two = Constant<value = int64 {2}>()  rest = Mod(size, two)
    is_odd = Cast<to = 9>(rest)  y = If(is_odd) <
    then_branch = odd () => (float[?, ?] r) { big = Mul(h, gain)  r = MatMul(big, A) },
    else_branch = even () => (float[?, ?] q) { q = Gemm<transB = 1>(e, twin) }>"""


@pytest.mark.parametrize(
    "body", ["p = MatMul(h, A)  q = Tanh(p)  y = MatMul(q, A)", BRANCHES], ids=["twice", "branches"]
)
def test_products_by_one_matrix_store_it_once_in_every_form(lower, errors, body):
    proto = build(f"{NORM}  {body}", gain=GAIN**0.25)
    lowering, _ = lower(proto, IDS)
    for choose in (min, max):
        lowered = lowering.apply(
            {k: choose(range(len(lowering.forms(k)))) for k in lowering.layers}
        )
        assert count_matrices(lowered) == 2  # with the table
        for feeds in IDS[:2]:
            assert errors(proto, lowered, feeds).mean() < 0.04


FOLDED = {
    "norm": (f"{NORM}  y = MatMul(h, A)", 0),
    "norm in parts": ("s = Mul(gain, e)  h = Add(s, shift)  y = MatMul(h, A)", 1),
    "reshaped": (f"{NORM}  size = Shape(h)  r = Reshape(h, size)  y = MatMul(r, A)", 0),
}


@pytest.mark.parametrize(("body", "muls"), FOLDED.values(), ids=list(FOLDED))
def test_smoothing_takes_no_node_after_a_gain(lower, errors, body, muls):
    lowering, _ = lower(proto := build(body), IDS)
    lowered = lowering.apply({"y": 0})
    assert operators(lowered).count("Mul") == muls
    assert len(lowered.nodes) == len(proto.graph.node) + 1  # the QuantizeLinear
    assert "h" not in lowered.scope_of
    assert errors(proto, lowered).mean() < 0.02


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"{NORM}  p = MatMul(h, A)  y = MatMul(h, B)", "float[n, ?] y, float[n, ?] p"),
        (f"{NORM}  p = MatMul(h, A)  y = Add(p, h)", "float[n, ?] y, float[n, ?] p"),
        (f"{NORM}  p = MatMul(h, A)", "float[n, ?] h, float[n, ?] p"),
        (f"{NORM}  p = MatMul(h, A)  y = Mul(e, gain)", "float[n, ?] y, float[n, ?] p"),
        (f"{NORM}  p = MatMul(h, A)  {BRANCHES}", "float[n, ?] y, float[n, ?] p"),
    ],
    ids=["a product in float32", "a residual", "an output", "a shared gain", "a branch"],
)
def test_a_gain_that_others_see_stays_as_it_is(lower, errors, body, outputs):
    lowering, _ = lower(proto := build(body, outputs), IDS)
    assert errors(proto, lowering.apply({"p": 0})).mean() < 0.02


def test_the_product_before_a_relu_smooths_for_the_next(lower, errors):
    proto = build("p = MatMul(e, B)  q = Add(p, shift)  r = Relu(q)  y = MatMul(r, A)")
    lowering, lowered = lower(proto, IDS)
    alone = lowering.apply({"y": 0})
    for version, reader in ((lowered, "ReduceMax"), (alone, "Mul")):
        [relu] = (each for each in version.nodes if each.op_type == "Relu")
        assert reader in [each.op_type for each, _ in version.graph.readers(relu.output[0])]
        assert errors(proto, version).mean() < 0.03


def test_the_values_of_attention_smooth_its_result(lower, engine):
    proto, feeds = encoders.encoder(width=64), encoders.tokens(4, 20)
    _, lowered = lower(proto, networks.sentences(30), fused=True)
    first = next(each for each in lowered.nodes if each.op_type == "MultiHeadAttention")
    assert "folded" in first.output[0]
    old, new = (engine.session(m, provider="cpu").run(feeds) for m in (proto, lowered.source))
    assert np.abs(new["hidden"] - old["hidden"]).mean() < 0.03


def test_the_projections_of_a_packed_attention_are_lowered(lower, errors):
    body = """axes = Constant<value = int64[1] {0}>()  x = Unsqueeze(e, axes)
        mixed = com.microsoft.Attention<num_heads = 2>(x, packed, bias)  y = Squeeze(mixed, axes)"""
    proto = build(body, packed=np.tile(MATRIX, 3) / 2, bias=np.tile(SHIFT, 3))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    _, lowered = lower(proto, IDS)
    assert "Attention" not in operators(lowered)
    assert errors(proto, lowered).mean() < 0.01


STEPS = """count = Shape<start = 1>(ids)  y = Loop(count, "", first) <
    body = step (int64 i, bool go, float[?, ?] h) => (bool more, float[?, ?] next) {
        more = Identity(go)  m = MatMul(h, C)  next = Add(m, h) }>"""
DRIFTING = {
    "a sum": ("f = ReduceSum<keepdims = 0>(e, one)  y = MatMul(f, C)", 8, 200),
    "a mean": ("f = ReduceMean<axes = [1], keepdims = 0>(e)  y = MatMul(f, C)", 50, 2),
    "a loop": (STEPS, 2, 8),
}


@pytest.mark.parametrize(("body", "usual", "other"), DRIFTING.values(), ids=list(DRIFTING))
def test_what_changes_with_the_length_is_not_clipped(lower, errors, body, usual, other):
    proto = build(body, C=MATRIX * GAIN[:, None], one=np.ones(1, np.int64), first=TABLE[:300])
    proto.graph.input[0].type.tensor_type.shape.dim.add(dim_param="length")
    ids = np.random.default_rng(0).integers(WORDS, size=(300, 200), dtype=np.int64)
    _, lowered = lower(proto, [{"ids": ids[:, :usual]}])
    assert errors(proto, lowered, {"ids": ids[:, :other]}).max() < 0.05


def test_integers_that_are_numbers_and_not_ids_are_not_clipped(lower, errors):
    body = "n = Cast<to = 1>(ids)  column = Unsqueeze(n, one)  f = Mul(e, column)  y = MatMul(f, C)"
    proto = build(body, C=MATRIX * GAIN[:, None], one=np.ones(1, np.int64))
    _, lowered = lower(proto, [{"ids": each["ids"] % 60} for each in IDS])
    assert errors(proto, lowered, {"ids": ALL_IDS["ids"][1:]}).max() < 0.05


def test_a_channel_that_the_samples_never_fired_is_not_clipped(lower, errors):
    table = TABLE.copy()
    table[0, 5] = 60
    proto = build("r = Relu(e)  y = MatMul(r, A)", table=table)
    lowering, _ = lower(proto, [{"ids": each["ids"].clip(1)} for each in IDS])
    assert errors(proto, lowering.apply({"y": 0}))[0] < 0.03
