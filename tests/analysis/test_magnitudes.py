"""A mask hides the padding only where the scores are proved unable to outweigh it."""

import numpy as np
import onnx.parser
import pytest
from onnx.numpy_helper import from_array, to_array

import encoders
from ortkit.analysis.coupling import prove
from ortkit.analysis.coupling.magnitudes import Magnitudes
from ortkit.lazy_model import Model
from ortkit.model.source import locate
from ortkit.model.weights import StoredWeights

WIDTH = 48
RMS = "p = Pow(h, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, tiny) r = Sqrt(e) "
NORMS = {
    "layer": "n = LayerNormalization(h, gain, offset)",
    "skip": "n = com.microsoft.SkipLayerNormalization(h, h, gain, offset)",
    "divided": RMS + "u = Div(h, r) n = Mul(u, gain)",
    "inverted": RMS + "i = Div(one, r) u = Mul(h, i) g = Mul(gain, u) n = Add(g, offset)",
}
PROJECTED = "a = MatMul(n, A) q = Add(a, offset) k = MatMul(n, B) "
ATTENTIONS = {
    "plain": PROJECTED + "t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) MIX",
    "packed": "y = com.microsoft.Attention<num_heads=2>(n, packed, biases, keep)",
    "counted": "y = com.microsoft.Attention<num_heads=2>(n, packed, biases, count)",
    "heads": PROJECTED + "y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, n, , keep)",
}
TO_SCORES = "c = MatMul(b, column) s = Transpose<perm=[0, 2, 1]>(c) MIX"
LAYERS = {
    **{op: f"a = MatMul(h, A) b = {op}(a) " for op in ("Relu", "LeakyRelu", "HardSwish", "Abs")},
    "steep": "a = MatMul(h, A) b = LeakyRelu<alpha=3.0>(a) ",
    "Conv": "t = Transpose<perm=[0, 2, 1]>(h) d = Conv(t, kernel, offset) "
    "b = Transpose<perm=[0, 2, 1]>(d) ",
    "Gemm": "l = Flatten<axis=2>(h) d = Gemm<transB=1>(l, A, offset) "
    "z = Shape(h) b = Reshape(d, z) ",
}


def model(body, *, mask=-1e4, **scales):
    """`scales` multiply weights. MIX stands for masking the scores `s`, and using them."""
    mix = "m = Add(s, bias) shares = Softmax<axis=-1>(m) y = MatMul(shares, h)"
    proto = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]> '
        "g (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, rows, 48] y)"
        f"<float one = {{1}}, float two = {{2}}, float tiny = {{1e-6}}, float far = {{{mask}}}, "
        "int64[1] axis = {1}> { h = Gather(words, ids) keep = Cast<to=6>(mask) "
        "total = ReduceSum<keepdims=0>(mask, axis) count = Cast<to=6>(total) "
        "f = Cast<to=1>(mask) gone = Sub(one, f) flat = Mul(gone, far) "
        f"bias = Unsqueeze(flat, axis) {body.replace('MIX', mix)} }}"
    )
    shapes = {"words": (100, WIDTH), "A": (WIDTH, WIDTH), "B": (WIDTH, WIDTH), "gain": (WIDTH,)}
    shapes |= {"offset": (WIDTH,), "column": (WIDTH, 1), "kernel": (WIDTH, WIDTH, 1)}
    shapes |= {"packed": (WIDTH, 3 * WIDTH), "biases": (3 * WIDTH,)}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.uniform(-0.5, 0.5, shape) * scales.get(name, 1)
        proto.graph.initializer.append(from_array(np.float32(values), name))
    return proto


def is_padded(proto, **feeds):
    analysis = Model(locate(proto)).analysis()
    padding = {port.name: {1: (port.shape[1], 0)} for port in analysis.ports}
    proof = prove(analysis, dict.fromkeys(padding, 0), padding)
    feeds = {name: np.int64([feeds.get(name, [1, 1])]) for name in padding}
    return not proof.faults and not proof.conditions.unmet(feeds)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("attention", ATTENTIONS.values(), ids=ATTENTIONS)
def test_scores_after_a_normalisation_are_bounded_by_the_weights(norm, attention):
    body = f"{norm} {attention}"
    assert is_padded(model(body, words=1e6))
    assert not is_padded(model(body, gain=100))
    assert not is_padded(model(body, A=1000, packed=40))


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_scores_without_one_are_bounded_too(layer):
    body = layer + TO_SCORES
    assert is_padded(model(body))
    assert not is_padded(model(body, words=1e4))
    assert not is_padded(model(body, A=1e4, kernel=1e4))
    assert is_padded(model(body, words=1e4, mask=-1e9))
    assert not is_padded(model(body, words=1e10, mask=-1e9))
    assert is_padded(model(body, words=1e10, mask=encoders.LOWEST))


def test_a_layer_with_no_bound_needs_the_lowest_mask():
    body = "a = MatMul(h, A) b = Softplus(a) " + TO_SCORES
    assert not is_padded(model(body, mask=-1e9))
    assert is_padded(model(body, mask=encoders.LOWEST))


def test_only_the_requests_with_a_large_token_go_unpadded():
    proto = model(LAYERS["Relu"] + TO_SCORES)
    words = next(each for each in proto.graph.initializer if each.name == "words")
    few = to_array(words)[:20].copy()  # a table this small is looked up for each request
    few[19] = 1e4
    words.CopyFrom(from_array(few, "words"))
    assert is_padded(proto, ids=[3, 18])
    assert not is_padded(proto, ids=[19, 19])


@pytest.mark.parametrize("external", [False, True])
def test_an_encoder_with_a_weak_mask_is_padded(tmp_path, external):
    proto = encoders.encoder(fill=-1e4, width=64)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=external)
    assert is_padded(tmp_path / "model.onnx")
    assert not is_padded(encoders.encoder([{"temperature": 1e-3}], fill=-1e4, width=64))


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_the_bound_holds_for_the_worst_tokens_and_is_close(engine, norm):
    proto = model(f"{norm} {ATTENTIONS['plain']}")
    weights = {each.name: each for each in proto.graph.initializer}
    gain, a, b = (to_array(weights[name]) for name in ("gain", "A", "B"))
    left, _, right = np.linalg.svd((gain[:, None] * a) @ (gain[:, None] * b).T)
    worst = np.float32([left[:, 0], right[0], -left[:, 0], -right[0]])
    weights["words"].CopyFrom(from_array(worst, "words"))
    proto.graph.output.append(onnx.ValueInfoProto(name="s"))
    feeds = {"ids": np.int64([range(4)]), "mask": np.ones((1, 4), np.int64)}
    largest = np.abs(engine.session(proto, provider="cpu").run(feeds)["s"]).max()
    analysis = Model(source := locate(proto)).analysis()
    magnitudes = Magnitudes(analysis.graph, analysis.values, StoredWeights(source))
    assert largest <= magnitudes.largest(analysis.graph.producer("s")) <= 3 * largest
