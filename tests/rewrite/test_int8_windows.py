"""Wide convolutions along one axis have a scale for each window."""

import numpy as np
import onnx
import pytest

import ortkit

RANDOM = np.random.default_rng(0)


def model(attributes="", taps=3, opset=17):
    """A narrow convolution, and then a wide one."""
    proto = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : {opset}]>
        g (float[n, 4, t] x) => (float[n, 128, ?] y) {{
            a = Conv(x, A)  b = Relu(a)  y = Conv{attributes}(b, B, bias) }}""")
    weights = {"A": (128, 4, 1), "B": (128, 128, taps), "bias": (128,)}
    for name, shape in weights.items():
        array = RANDOM.normal(0, 1e-6 if name == "bias" else 0.1, shape).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def sound(frames=40, rows=1):
    return {"x": RANDOM.normal(size=(rows, 4, frames)).astype(np.float32)}


@pytest.mark.parametrize(
    ("attributes", "taps", "opset"),
    [
        ("", 1, 11),
        ('<strides = [2], auto_pad = "VALID">', 1, 13),
        ("<strides = [2], pads = [1, 0]>", 3, 11),
        ("<dilations = [3], strides = [2], pads = [2, 5]>", 4, 21),
    ],
)
def test_quiet_and_loud_frames_are_as_accurate_as_any(lower, engine, attributes, taps, opset):
    proto = model(attributes, taps, opset)
    lowering, lowered = lower(proto, [sound() for _ in range(4)])
    assert (list(lowering.layers), list(lowering.skipped)) == (["y"], ["a"])
    original, new = (engine.session(each, provider="cpu") for each in (proto, lowered.source))
    for frames in (31, 32):
        feeds = {"x": sound(frames, 2)["x"] * np.geomspace(1e-3, 1e3, frames, dtype=np.float32)}
        old = original.run(feeds)["y"]
        errors = np.linalg.norm(new.run(feeds)["y"] - old, axis=1) / np.linalg.norm(old, axis=1)
        assert errors.max() < 0.03


def test_an_input_shorter_than_the_kernel_fails_as_in_the_original(lower, engine):
    proto = model()
    for each in (proto, lower(proto, [sound()])[1].source):
        session = engine.session(each, provider="cpu")
        assert session.run(sound(3))["y"].shape == (1, 128, 1)
        with pytest.raises(ortkit.RunError):
            session.run(sound(2))


def test_one_that_stays_in_float32_is_a_convolution_again(lower, engine):
    proto, feeds = model("<pads = [1, 1]>"), sound()
    left = lower(proto, [feeds])[0].apply({})
    assert [node.op_type for node in left.nodes] == ["Conv", "Relu", "Conv"]
    old, new = (engine.session(e, provider="cpu").run(feeds)["y"] for e in (proto, left.source))
    np.testing.assert_array_equal(new, old)


def test_padding_that_the_runtime_works_out_is_left_to_a_convolution(lower):
    lowered = lower(model('<auto_pad = "SAME_UPPER">'), [sound()])[1]
    assert [node.op_type for node in lowered.nodes].count("QLinearConv") == 2


def test_a_pool_can_still_batch_it(lower, engine):
    lowered = lower(model("<strides = [2], pads = [1, 1]>"), [sound()])[1]
    pool = engine.pool(lowered.source, provider="cpu", batching=ortkit.Batching())
    assert [each["y"].shape for each in pool.map([sound()] * 8)] == [(1, 128, 20)] * 8
    assert pool.stats().solo_reason is None
