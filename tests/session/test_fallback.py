"""The CPU is never used unasked: not for a whole model, nor for its layers."""

from importlib.metadata import distributions

import numpy as np
import pytest

import decoders
import graphs
import ortkit
from graphs import node, tensor
from isolation import run_isolated
from ortkit.compat import InferenceSession
from ortkit.model.source import locate
from ortkit.plugin import DeviceInfo, Unavailable
from ortkit.rewrite.passes.float16 import Float16
from ortkit.rewrite.working import WorkingModel
from plugins import plugin

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GPUS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("webgpu", "cuda")]


def engine_with_a_gpu(probe, **info):
    def ortkit_probe():
        return probe()

    return ortkit.Engine({"gpu": plugin(ortkit_probe, priority=999, **info)})


@pytest.mark.parametrize(
    ("probe", "info", "words"),
    [
        (lambda: Unavailable("No library", "Install it.", broken=True), {}, "library. Install it"),
        (lambda: 1 / 0, {}, "ZeroDivisionError"),
        (lambda: [DeviceInfo()], {"runtime_name": "VitisAIExecutionProvider"}, "could not start"),
        (lambda: [DeviceInfo()], {"api_version": 99}, "Upgrade ortkit"),
    ],
    ids=["broken", "its probe fails", "its load fails", "set aside"],
)
def test_auto_warns_of_a_device_that_it_cannot_use(probe, info, words):
    engine = engine_with_a_gpu(probe, **info)
    for make in (engine.session, lambda proto: engine.pool(proto, pool_size=2)):
        with pytest.warns(RuntimeWarning, match=f"'cpu' is used in place of 'gpu'.*{words}") as got:
            make(graphs.double()).close()
        assert [warning.filename for warning in got] == [__file__]
    for provider in ("cpu", ["gpu", "cpu"]):
        assert engine.session(graphs.double(), provider=provider).provider == "cpu"


@pytest.mark.parametrize("found", [Unavailable("No GPU"), [], [DeviceInfo(software=True)]])
def test_auto_is_quiet_where_there_is_no_device(found):
    assert engine_with_a_gpu(lambda: found).session(graphs.double()).provider == "cpu"


def test_shape_nodes_on_the_cpu_are_ruled_out_without_the_operators():
    code = """
        import sys
        from ortkit.session import fallback
        assert not fallback.layers_among((name, "") for name in fallback.SHAPE_ARITHMETIC)
        assert not {"onnx", "ortkit.ops"} & set(sys.modules)
        assert fallback.SHAPE_ARITHMETIC.isdisjoint(fallback._layer_types())
    """
    run_isolated(code, prelude="")


def layers(int8_columns, float_columns):
    """An int8 layer, which no GPU's provider takes, beside a float32 one."""
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("DynamicQuantizeMatMul", ["a", "short", "step"], ["y"], domain="com.microsoft"),
        node("MatMul", ["a", "long"], ["z"]),
    ]
    weights = {
        "short": np.ones((16, int8_columns), np.int8),
        "long": np.ones((16, float_columns), np.float32),
        "step": np.float32(0.5),
    }
    inputs, outputs = [tensor("x", ["n", 16])], [tensor(name, None) for name in "yz"]
    return graphs.model(nodes, inputs, outputs, weights, domains=["com.microsoft"])


@pytest.mark.parametrize("gpu", GPUS)
def test_a_model_whose_layers_are_on_the_cpu_goes_there_if_it_may(engine, gpu):
    words = r"leaves 1 of the layers .*'DynamicQuantizeMatMul'.* faster on the CPU alone"
    choices = [(gpu, gpu), ([gpu], gpu), ([gpu, "cpu"], "cpu")]
    for wanted, expected in choices + [("auto", "cpu")] * (gpu == "cuda"):
        with pytest.warns(RuntimeWarning, match=words) as warned:
            session = engine.session(layers(256, 8), provider=wanted)
        assert (session.provider, len(warned)) == (expected, 1)
        np.testing.assert_allclose(session.run({"x": np.ones((1, 16), "f")})["y"], -8, 1e-5)


@pytest.mark.parametrize("gpu", GPUS)
def test_a_small_layer_on_the_cpu_is_named_and_the_gpu_is_kept(engine, gpu):
    with pytest.warns(RuntimeWarning, match=r"'DynamicQuantizeMatMul'\), which is slow"):
        assert engine.session(layers(8, 256), provider=[gpu, "cpu"]).provider == gpu


@pytest.mark.cuda
def test_float16_moves_grouped_attention_to_the_gpu(engine, tmp_path):
    with pytest.warns(RuntimeWarning, match="2 of the layers .*'GroupQueryAttention'"):
        engine.session(decoders.grouped(), provider="cuda")
    lowering = Float16(WorkingModel.copy_of(locate(decoders.grouped()), tmp_path))
    session = engine.session(lowering.apply(lowering.layers).source, provider="cuda")
    assert "GroupQueryAttention" not in dict(session._model.native.cpu_nodes)


@pytest.mark.parametrize("gpu", GPUS)
def test_cpu_fallback_counts_python_kernels(gpu):
    def same_shape(context):
        context.set_output_shape(0, context.input_shape(0))

    def copy(inputs, outputs, attributes):
        np.copyto(outputs[0], inputs[0])

    engine = ortkit.Engine(operators=[ortkit.Operator("test", "Copy", same_shape, kernel=copy)])
    nodes = [node("Neg", ["x"], ["a"]), node("Copy", ["a"], ["y"], "mine", domain="test")]
    proto = graphs.model(nodes, [tensor("x", [4])], [tensor("y", [4])], domains=["test"])
    with pytest.raises(ortkit.ProviderError, match="cpu_fallback is off: 'Python kernel Copy mine"):
        engine.session(proto, provider=gpu, cpu_fallback=False)
    assert engine.session(proto, provider=[gpu, "cpu"], cpu_fallback=False).provider == "cpu"
    session = engine.session(proto, provider=[gpu], capture_graph="all")
    assert session.placement() == {gpu: 1, "python": 1}
    assert "capture_graph" in session.unapplied


@pytest.mark.cuda
def test_the_drop_in_class_names_layers_on_the_cpu():
    data = layers(256, 8).SerializeToString()
    with pytest.warns(RuntimeWarning, match="'CUDAExecutionProvider' leaves 1 of the layers"):
        InferenceSession(data, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    InferenceSession(data, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("wheel", "provider"), [("onnxruntime_gpu", "cuda"), ("onnxruntime_ep_webgpu", "webgpu")]
)
def test_auto_warns_of_a_wheel_whose_files_were_overwritten_or_removed(tmp_path, wheel, provider):
    if any(distributions(name=wheel)):
        pytest.skip("needs a runtime without that wheel")
    (record := tmp_path / f"{wheel}-1.32.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {wheel}\nVersion: 1.32.0\n")
    said = run_isolated(f"""
        import warnings
        sys.path.append({str(tmp_path)!r})
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        warnings.showwarning = lambda message, *others: print(message)
        engine.device()
    """)
    assert f"is used in place of {provider!r}" in said
    assert "Run: pip" in said
