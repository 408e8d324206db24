"""int8 as QuantizeLinear and DequantizeLinear pairs, on the CPU provider and on OpenVINO."""

from contextlib import suppress

import numpy as np
import onnx
import pytest

import networks
import ortkit
from ortkit.errors import LimitError
from ortkit.model.source import locate
from ortkit.plugin import SessionConfig
from ortkit.rewrite.passes import Job, int8
from ortkit.rewrite.working import WorkingModel
from rewrite.test_int8_ranges import (
    CLIP,
    OTHERS,
    PHOTOGRAPHS,
    PRODUCTS,
    SOUND,
    SOUND_SHAPES,
    build,
    changed,
    error,
    noise,
    unusual,
)

MODELS = {
    "residual block": (networks.convnet(), networks.samples(40, (1, 3, 8, 8))),
    "an old opset": OTHERS["sound, opset 7"],
    "pixels": (OTHERS["picture, opset 17"][0], PHOTOGRAPHS),
    "tanh": OTHERS["tanh"],
    "any size": PRODUCTS["opset 13"],
}
PICTURE = OTHERS["picture, opset 17"]
each_model = pytest.mark.parametrize(("proto", "samples"), MODELS.values(), ids=list(MODELS))


@pytest.fixture
def write(engine, tmp_path):
    def write(proto, samples, **settings):
        def run(version):
            return map(engine.session(version.source, provider="cpu").run, samples)

        config = SessionConfig.from_options(ortkit.Options(), **{"int8": "qdq"} | settings)
        job = Job(WorkingModel.copy_of(locate(proto), tmp_path), None, run, (), config)
        rewrite = int8.PASS.prepare(job)
        return rewrite.apply(dict.fromkeys(rewrite.layers, 0))

    return write


def function(engine, model, provider="cpu", **options):
    session = engine.session(model, provider=provider, **options)
    return lambda x: next(iter(session.run({"x": x}).values()))


def assert_right_or_refused(old, new, x, most=0.15):
    assert error(old(x), new(x)) < most / 2
    for each in unusual(x):
        with suppress(LimitError):
            assert error(old(each), new(each)) < most
    for value in (np.nan, np.inf):
        with suppress(LimitError):
            assert not np.isfinite(new(changed(x, value))).any()


@each_model
def test_pairs_compute_what_the_integer_operators_do(write, engine, proto, samples):
    paired, x = write(proto, samples), samples[0]["x"]
    onnx.checker.check_model(str(paired.source.path), full_check=True)
    assert {node.domain for node in paired.nodes} == {""}
    assert not [node for node in paired.nodes if node.op_type.startswith("QLinear")]
    pairs = [node for node in paired.nodes if "uantizeLinear" in node.op_type]
    assert pairs
    assert all(paired.graph.constant_shape(n) is not None for e in pairs for n in e.input[1:])
    new = function(engine, paired.source, optimization="none")
    integers = function(engine, write(proto, samples, int8="runtime").source)
    assert error(integers(x), new(x)) < 0.01
    assert_right_or_refused(function(engine, proto), new, x)


@each_model
def test_symmetric_pairs_are_signed_and_leave_biases_in_float32(write, engine, proto, samples):
    paired = write(proto, samples, symmetric_int8=True)
    weights = {each.name: each for each in paired.proto.graph.initializer}
    for node in (node for node in paired.nodes if "uantizeLinear" in node.op_type):
        zero = onnx.numpy_helper.to_array(weights[node.input[2]], str(paired.folder))
        assert (zero.dtype, zero.any()) == (np.int8, False)
    functions = (function(engine, each) for each in (proto, paired.source))
    assert_right_or_refused(*functions, samples[0]["x"], most=0.25)


@pytest.mark.parametrize(
    ("provider", "options", "symmetric"),
    [
        ("cpu", {}, False),
        ("cpu", {}, True),
        pytest.param("openvino", {"precision": "BF16"}, False, marks=pytest.mark.openvino),
    ],
)
def test_an_input_that_clips_a_later_layer_is_refused(write, engine, provider, options, symmetric):
    proto = build(SOUND.format("", "b = Relu(a)"), SOUND_SHAPES, A=np.abs(noise((32, 1, 16))) / 4)
    paired = write(proto, OTHERS["sound, opset 13"][1], symmetric_int8=symmetric)
    new = function(engine, paired.source, provider, provider_options=options)
    assert np.isfinite(new(noise(CLIP))).all()
    with pytest.raises(LimitError, match="drives a layer beyond"):
        new(np.full(CLIP, 3.5, np.float32))


def test_an_output_of_integers_is_guarded_too(write, engine):
    proto = onnx.ModelProto.FromString(PICTURE[0].SerializeToString())
    proto.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["label"], axis=1))
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("label", 7, None))
    new, x = function(engine, write(proto, PICTURE[1]).source), PICTURE[1][0]["x"]
    assert np.mean(new(x) == function(engine, proto)(x)) > 0.9
    with pytest.raises(LimitError, match="NaN"):
        new(changed(x, np.nan))


def test_for_a_float16_device_the_host_checks_the_input(write, engine):
    proto, samples = MODELS["any size"]
    new, x = function(engine, write(proto, samples, precision="float16").source), samples[0]["x"]
    assert error(function(engine, proto)(x), new(x)) < 0.06
    for each in (x * 10, changed(x, np.nan)):
        with pytest.raises(LimitError, match="takes input 'x' up to a size of"):
            new(each)


def test_a_pool_merges_requests_through_the_checks(write, engine):
    model = write(*PICTURE).source
    with engine.pool(model, provider="cpu", batching=ortkit.Batching(max_delay_ms=50)) as pool:
        list(pool.map(PICTURE[1][:16]))
        assert not pool.stats().solo_reason


@pytest.mark.openvino
@pytest.mark.parametrize("precision", ["FP32", "BF16"])
@each_model
def test_openvino_is_right_or_refuses(write, engine, proto, samples, precision):
    options = {"provider_options": {"precision": precision}, "cpu_fallback": False}
    new = function(engine, write(proto, samples).source, "openvino", **options)
    assert_right_or_refused(function(engine, proto), new, samples[0]["x"])


@pytest.mark.openvino
def test_openvino_itself_convolves_in_int8_and_gives_nan_where_it_drops_a_check(write):
    from ortkit_openvino.sdk import core

    settings, x = {"INFERENCE_PRECISION_HINT": "f32"}, PICTURE[1][0]["x"]
    compiled = core().compile_model(write(*PICTURE).source.path, "CPU", settings)
    facts = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    layers = [each for each in facts if each["layerType"].astype(str) == "Convolution"]
    assert [each["runtimePrecision"].astype(str)[1:] for each in layers] == ["8"] * 3
    assert np.isfinite(compiled(x)[0]).all()
    for each in (x * 10, changed(x, np.nan)):
        assert np.isnan(compiled(each)[0]).all()
