"""An int8 model gives a right answer or an error for inputs unlike those of its calibration."""

from contextlib import suppress

import numpy as np
import onnx
import pytest

import ortkit
from ortkit import runtime
from ortkit.errors import LimitError
from ortkit.rewrite.showing import showing

MLP = """(float[n, 64] x) => (float[n, 64] y) {{
    a = MatMul(x, A)  b = {0}(a)  c = MatMul(b, B)  d = {0}(c)  y = MatMul(d, C) }}"""
MLP_SHAPES = {"A": (64, 128), "B": (128, 128), "C": (128, 64)}
ATTENTION = """(float[n, t, 64] x) => (float[n, t, 64] y) {{
    h = {0}  q = MatMul(h, Q)  k = MatMul(h, K)  v = MatMul(h, V)
    across = Transpose<perm = [0, 2, 1]>(k)  scores = MatMul(q, across)
    root = Constant<value = float {{8}}>()  scaled = Div(scores, root)  shares = Softmax(scaled)
    mixed = MatMul(shares, v)  y = MatMul(mixed, O) }}"""
ATTENTION_SHAPES = dict.fromkeys("QKVO", (64, 64))
SOUND = """(float[n, 1, t] x) => (float[n, 32, ?] y) {{
    a = Conv<strides = [8]>(x, A{0})  {1}  c = Conv(b, B{0})  d = Relu(c)  y = Conv(d, C) }}"""
SOUND_SHAPES = {"A": (32, 1, 16), "B": (32, 32, 3), "C": (32, 32, 3)}
PICTURE = """(float[n, 3, h, w] x) => (float[n, 16, ?, ?] y) {
    a = Conv(x, A, bias)  b = Relu(a)  pooled = MaxPool<kernel_shape = [2, 2]>(b)
    c = Conv(pooled, B, bias)  d = Relu(c)  y = Conv(d, C, bias) }"""
PICTURE_SHAPES = {"A": (16, 3, 3, 3), "B": (16, 16, 3, 3), "C": (16, 16, 1, 1), "bias": (16,)}
ROWS, TOKENS, CLIP, IMAGE = (8, 64), (1, 24, 64), (1, 1, 1600), (1, 3, 24, 24)


def build(text, shapes, opset=17, **given):
    """A model whose random weights keep the size of its values."""
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        count = {1: 9, 2: shape[0]}.get(len(shape), np.prod(shape[1:]))
        weights[name] = random.normal(0, count**-0.5, shape).astype(np.float32)
    for name, array in (weights | given).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def noise(shape, seed=99):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def samples(shape, prepare=lambda x: x):
    return [{"x": prepare(noise(shape, seed))} for seed in range(40)]


def changed(x, value, where=np.s_[..., 3]):
    x = x.copy()
    x[where] = value
    return x


def unusual(x):
    yield from (x * np.float32(gain) for gain in (1.5, 3, 10, 1000, 0.3, 0.1, 1e-3, -1))
    yield from (x + np.float32(shift) for shift in (2, -2, 50))
    yield from (changed(x, value) for value in (30, -1000))
    yield from (x.max() + x / 10, np.sign(x) * x.max())


def error(old, new):
    return np.linalg.norm(new - old) / np.linalg.norm(old)


@pytest.fixture
def answers(lower, engine):
    """Gives the functions that a model and its int8 version compute."""

    def answers(proto, calibration, keep=()):
        lowering, _ = lower(proto, calibration)
        assert not lowering.skipped
        lowered = lowering.apply(dict.fromkeys(lowering.layers.keys() - keep, 0))
        old, new = (engine.session(each, provider="cpu") for each in (proto, lowered.source))
        return (lambda x: old.run({"x": x})["y"]), (lambda x: new.run({"x": x})["y"])

    return answers


def relu_mlp(opset=17, **given):
    return build(MLP.format("Relu"), MLP_SHAPES, opset, **given)


def sound(opset=17):
    return build(SOUND.format("", "b = Relu(a)"), SOUND_SHAPES, opset)


ONES = np.ones(64, np.float32)
NORMALISED = build(ATTENTION.format("LayerNormalization(x, G)"), ATTENTION_SHAPES, G=ONES)
PRODUCTS = {
    **{f"opset {opset}": (relu_mlp(opset), samples(ROWS)) for opset in (7, 11, 13, 21)},
    "centred": (relu_mlp(), samples(ROWS, lambda x: x + 30)),
    "never negative": (relu_mlp(), samples(ROWS, np.abs)),
    "an unused feature": (relu_mlp(A=changed(noise((64, 128)), 0, 3)), samples(ROWS)),
    "gelu": (build(MLP.format("Gelu"), MLP_SHAPES, 20), samples(ROWS, lambda x: x * 2)),
    "normalised attention": (NORMALISED, samples(TOKENS)),
}
OTHERS = {
    "tanh": (build(MLP.format("Tanh"), MLP_SHAPES), samples(ROWS)),
    "attention": (build(ATTENTION.format("Identity(x)"), ATTENTION_SHAPES), samples(TOKENS)),
    **{f"sound, opset {opset}": (sound(opset), samples(CLIP)) for opset in (7, 11, 13, 21)},
    "normalised sound": (
        build(
            SOUND.format(", bias", "e = InstanceNormalization(a, G, bias)  b = Relu(e)"),
            SOUND_SHAPES | {"bias": (32,)},
            G=ONES[:32],
        ),
        samples(CLIP),
    ),
    "sound under a ceiling": (
        build(
            SOUND.format("", "b = Clip(a, zero, six)"),
            SOUND_SHAPES,
            zero=np.float32(0),
            six=np.float32(6),
        ),
        samples(CLIP, lambda x: x / 2),
    ),
    **{f"picture, opset {n}": (build(PICTURE, PICTURE_SHAPES, n), samples(IMAGE)) for n in (9, 17)},
}


def each_of(models):
    return pytest.mark.parametrize(("proto", "calibration"), models.values(), ids=list(models))


@each_of(PRODUCTS)
def test_products_are_right_at_any_size(answers, proto, calibration):
    old, new = answers(proto, calibration)
    x = calibration[0]["x"]
    for each in (*unusual(x), *unusual(noise(x.shape))):
        assert error(old(each), new(each)) < 0.06


@each_of(OTHERS)
def test_other_layers_are_right_or_refuse(answers, proto, calibration):
    old, new = answers(proto, calibration)
    for each in unusual(calibration[0]["x"]):
        with suppress(LimitError):
            assert error(old(each), new(each)) < 0.15


@each_of(PRODUCTS | OTHERS)
def test_what_is_not_finite_reaches_its_own_row_or_is_refused(answers, proto, calibration):
    _, new = answers(proto, calibration)
    x = np.concatenate([each["x"][:1] for each in calibration[:3]])
    for value in (np.nan, np.inf, -np.inf):
        for place in (0, 5, -1):
            spoilt = x.copy()
            spoilt[1].flat[place] = value
            with suppress(LimitError):
                y = new(spoilt)
                assert not np.isfinite(y[1]).any()
                np.testing.assert_allclose(y[::2], new(x)[::2], atol=1e-5)


@each_of(OTHERS)
def test_ordinary_inputs_silence_and_empty_batches_are_answered(answers, proto, calibration):
    old, new = answers(proto, calibration)
    shape, level = calibration[0]["x"].shape, calibration[0]["x"].std()
    x = noise((300, *shape[1:])) * level
    pauses = changed(x, 0, np.s_[..., : shape[-1] // 2])
    for each in (x, x[:9] * np.float32(1.2), pauses):
        assert error(old(each), new(each)) < 0.06
    assert np.abs(new(x * 0) - old(x * 0)).max() < 0.05 * np.abs(old(x)).max()
    assert new(x[:0]).shape == old(x[:0]).shape


def test_the_finest_forms_are_right_at_any_size_and_pass_a_nan_on(lower, engine):
    proto, calibration = PRODUCTS["gelu"]
    lowering, _ = lower(proto, calibration)
    finest = lowering.apply({each: len(lowering.forms(each)) - 1 for each in lowering.layers})
    assert "Floor" in [node.op_type for node in finest.nodes]
    old = engine.session(proto, provider="cpu")
    new = engine.pool(finest.source, provider="cpu", batching=ortkit.Batching())
    for x in unusual(calibration[0]["x"]):
        assert error(old.run({"x": x})["y"], new.run({"x": x})["y"]) < 0.06
    y = new.run({"x": changed(noise(ROWS), np.nan, (1, 5))})["y"]
    assert list(np.isnan(y).sum(1)[:3]) == [0, 64, 0]
    assert new.stats().solo_reason is None


def test_a_value_whose_rank_varies_is_still_scaled_by_row(answers):
    text = "(float[n, 64] x) => (float[] y) { rows = Squeeze(x)  y = MatMul(rows, A) }"
    old, new = answers(build(text, {"A": (64, 64)}), samples((1, 64)))
    assert error(old(noise((64, 64))), new(noise((64, 64)))) < 0.03


def test_dark_bright_and_plain_pictures_are_answered(answers):
    old, new = answers(
        build(PICTURE, PICTURE_SHAPES), samples(IMAGE, lambda x: np.sin(x) ** 2 * 0.8)
    )
    x = np.sin(noise(IMAGE)) ** 2
    for each in (x, x / 20, np.full_like(x, 0.02), np.ones_like(x)):
        assert error(old(each), new(each)) < 0.06


def test_an_input_in_range_is_refused_if_it_clips_a_later_layer(answers):
    averages = np.abs(noise((32, 1, 16))) / 4
    _, new = answers(
        build(SOUND.format("", "b = Relu(a)"), SOUND_SHAPES, A=averages), samples(CLIP)
    )
    with pytest.raises(LimitError, match="drives a layer beyond"):
        new(np.full(CLIP, 3.5, np.float32))


@pytest.mark.parametrize("keep", [["a"], ["c"], ["a", "c"]])
def test_the_checks_move_with_the_choice_of_layers(answers, keep):
    old, new = answers(sound(), samples(CLIP), keep)
    x = noise(CLIP)
    assert error(old(x), new(x)) < 0.06
    with suppress(LimitError):
        assert error(old(x * 4), new(x * 4)) < 0.15
    for each in (x * 10, x / 100, changed(x, np.nan)):
        with pytest.raises(LimitError):
            new(each)


def test_sound_in_integers_is_checked_too(answers):
    proto = sound()
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT16
    proto.graph.node[0].input[0] = "floats"
    proto.graph.node.insert(0, onnx.helper.make_node("Cast", ["x"], ["floats"], to=1))
    _, new = answers(proto, samples(CLIP, lambda x: (x * 100).astype(np.int16)))
    with pytest.raises(LimitError, match="values beyond"):
        new((noise(CLIP) * 1000).astype(np.int16))


def test_the_bare_runtime_names_the_input_its_range_and_the_fix(lower):
    _, lowered = lower(sound(), samples(CLIP, lambda x: x.clip(-1, 2)))
    session = runtime.load().InferenceSession(str(lowered.source.path))
    with pytest.raises(Exception, match=r"'x' from -1 to 2,.*optimize again"):
        session.run(None, {"x": noise(CLIP) * 10})


RECURRENT = """(float[n, 64] x, float[n, 64] state) => (float[n, 64] y) {
    a = MatMul(x, A)  b = MatMul(state, B)  sum = Add(a, b)  y = Relu(sum) }"""


@pytest.mark.parametrize("level", [0, 0.01])
def test_a_state_may_grow_beyond_its_calibration(lower, engine, level):
    proto = build(RECURRENT, dict.fromkeys("AB", (64, 64)))
    calibration = [each | {"state": each["x"][::-1] * level} for each in samples(ROWS)]
    lowering, lowered = lower(proto, calibration)
    assert ("nothing but zeros" in lowering.skipped.get("b", "")) == (level == 0)
    states = []
    for each in (proto, lowered.source):
        session, state = engine.session(each, provider="cpu"), np.zeros(ROWS, np.float32)
        for step in range(10):
            state = session.run({"x": noise(ROWS, step), "state": state})["y"]
        states.append(state)
    assert error(*states) < 0.05


CACHED = """(int64[n, t] ids, float[n, s, 64] {0}) => (float[n, t, 64] y) {{
    h = Gather(table, ids)  q = MatMul(h, Q)  across = Transpose<perm = [0, 2, 1]>({0})
    scores = MatMul(q, across)  shares = Softmax(scores)  mixed = MatMul(shares, {0})
    y = MatMul(mixed, O) }}"""


@pytest.mark.parametrize(("name", "is_cache"), [("past_values", True), ("frames", False)])
def test_a_decoders_cache_costs_no_checks(lower, name, is_cache):
    proto = build(CACHED.format(name), dict.fromkeys(("table", "Q", "O"), (64, 64)))
    ids = np.arange(24, dtype=np.int64)[None]
    _, lowered = lower(proto, [{"ids": ids, name: each["x"]} for each in samples(TOKENS)])
    assert any(node.op_type == "ReduceMean" for node in lowered.proto.graph.node) != is_cache


FRAMES = """(float[n, t, 64] x) => (float[n, t, 64] y) {
    a = MatMul(x, A)  b = Tanh(a)  c = MatMul(b, B)  d = Relu(c)  y = MatMul(d, C) }"""
CHANNELS = """(float[n, 24, t] x) => (float[n, 24, t] y) {
    a = Conv(x, A)  b = Relu(a)  y = Conv(b, B) }"""


@pytest.mark.parametrize(
    ("proto", "calibration", "axis"),
    [
        (build(FRAMES, MLP_SHAPES), samples(TOKENS, lambda x: x + 9), 1),
        (build(CHANNELS, dict.fromkeys("AB", (24, 24, 1))), samples(TOKENS), 2),
    ],
    ids=["products", "convolutions"],
)
def test_a_pool_merges_and_pads_and_refuses_only_the_request_at_fault(
    lower, engine, proto, calibration, axis
):
    _, lowered = lower(proto, calibration)
    length = calibration[0]["x"].shape[axis]
    feeds = [{"x": f["x"].take(range(length - i % 3), axis)} for i, f in enumerate(calibration)]
    pool = engine.pool(lowered.source, provider="cpu", batching=ortkit.Batching(pad={"t": 0}))
    alone = engine.session(lowered.source, provider="cpu")
    futures = [pool.submit(each) for each in (*feeds[:20], {"x": feeds[0]["x"] * 1e4}, *feeds[20:])]
    assert isinstance(futures.pop(20).exception(), LimitError)
    for each, future in zip(feeds, futures, strict=True):
        np.testing.assert_allclose(future.result()["y"], alone.run(each)["y"], atol=1e-4)
    list(pool.map(feeds))
    assert (pool.stats().solo_reason, pool.stats().padded_cells > 0) == (None, True)


MEANS = {
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "from -1 to 1": ([0.5] * 3, [0.5] * 3),
    "from 0 to 255": ([0] * 3, [1 / 255] * 3),
    "negative": ([1, 0.9, 0.8], [1] * 3),
    "grey": ([0.13], [0.31]),
}


def pixels(mean, deviation, seed):
    levels = np.random.default_rng(seed).integers(256, size=(1, 24, 24, len(mean)))
    return np.float32((levels / 255 - mean) / deviation).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("scaling", MEANS.values(), ids=list(MEANS))
def test_a_picture_keeps_its_own_bytes_and_its_padding(lower, engine, answers, scaling):
    count = len(scaling[0])
    text = f"(float[n, {count}, h, w] x) => (float[] y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, A) }}"
    proto = build(text, {"A": (16, count, 3, 3)})
    calibration, x = [{"x": pixels(*scaling, seed)} for seed in range(8)], pixels(*scaling, 9)
    shown = showing(lower(proto, calibration)[1], ["x/int8/bytes"])
    held = engine.session(shown.source, provider="cpu").run({"x": x})["x/int8/bytes"]
    np.testing.assert_array_equal(held[:, :count], pixels([0] * count, 1 / 255, 9).round())
    old, new = answers(proto, calibration)
    for part in (np.s_[:], np.s_[..., 0]):
        assert error(old(x)[part], new(x)[part]) < 0.045
    for each in (x * 1.5, changed(x, np.nan)):
        with pytest.raises(LimitError):
            new(each)


def test_the_finer_form_holds_the_first_output_twice_whichever_layers_are_lowered(lower, engine):
    proto = build(PICTURE, PICTURE_SHAPES, bias=np.full(16, 5, np.float32))
    given = [{"x": pixels(*MEANS["from -1 to 1"], seed)} for seed in range(8)]
    lowering, _ = lower(proto, given)
    assert [len(lowering.forms(each)) for each in "acy"] == [1, 2, 1]

    def first_output(layers):
        version = showing(lowering.apply(layers), ["pooled/int8/bytes"])
        found = engine.session(version.source, provider="cpu").run(given[0])
        assert error(exact["y"], found["y"]) < 0.06
        held = found["pooled/int8/bytes"][0].reshape(-1, 16, 21, 21).mean(0).reshape(16, -1)
        wanted = exact["pooled"].reshape(16, -1)
        gains = (held * wanted).sum(1, keepdims=True) / (held * held).sum(1, keepdims=True)
        return error(wanted, held * gains)

    exact = engine.session(proto, provider="cpu", inner_outputs=["pooled"]).run(given[0])
    assert first_output({"c": 1}) < first_output({"c": 0}) * 0.6
    assert first_output({"a": 0, "c": 1}) < first_output({"a": 0, "c": 0}) * 0.75


PHOTOGRAPHS = [{"x": pixels(*MEANS["imagenet"], seed)} for seed in range(8)]


def test_a_plain_colour_that_no_sample_had_is_answered(answers):
    text = """(float[n, 3, h, w] x) => (float[] y) {
        a = Conv(x, A)  b = Relu(a)  y = MaxPool<kernel_shape = [2, 2]>(b) }"""
    averages = np.abs(noise((16, 3, 5, 5))) * np.float32([-1, 1, -1])[:, None, None]
    old, new = answers(build(text, {}, A=averages), PHOTOGRAPHS)
    green = changed(np.full(IMAGE, -1.8, np.float32), 2.4, np.s_[:, 1])
    assert error(old(green), new(green)) < 0.02


def test_a_pool_merges_pictures(lower, engine):
    lowering, _ = lower(build(PICTURE, PICTURE_SHAPES), PHOTOGRAPHS)
    pool = engine.pool(lowering.apply({"c": 1}).source, provider="cpu", batching=ortkit.Batching())
    list(pool.map(PHOTOGRAPHS))
    assert pool.stats().solo_reason is None
