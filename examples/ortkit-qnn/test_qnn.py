import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_qnn
import pytest

import ortkit
from ortkit.cli import main
from ortkit.optimize import Speedup, optimize, speed
from ortkit.plugin import discovery
from ortkit.testing import ProviderConformance

X = np.ones((2, 4), np.float32)


class TestQnn(ProviderConformance):
    provider = "qnn"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def save(scale=2, last="Relu"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        scaled (float[n, 4] x) => (float[n, 4] y) <float scale = {{{scale}}}, float one = {{1}}> {{
            product = Mul(x, scale)
            shifted = Add(product, one)
            y = {last}(shifted)
        }}
    """)
    onnx.save(model, "model.onnx")


def load(model="model.onnx", **options):
    return ortkit.Engine().session(model, **{"provider": "qnn", "dims": {"n": 2}, **options})


def test_the_second_load_reuses_the_context_and_a_changed_model_does_not():
    for scale, nodes in ((2, 3), (2, 1), (5, 3), (5, 1), (2, 1)):
        save(scale)
        session = load()
        assert session.placement() == {"qnn": nodes}  # a compiled graph is one EPContext node
        np.testing.assert_array_equal(session.run({"x": X})["y"], scale * X + 1)


def test_a_list_goes_on_to_the_provider_that_can_read_a_context_file(cache):
    save()
    load()
    (compiled,) = cache.rglob("context.onnx")
    session = load(compiled, provider=["cpu", "qnn"], dims={})
    assert "compiled for QNNExecutionProvider" in session.fallbacks["cpu"]
    np.testing.assert_array_equal(session.run({"x": X})["y"], 3 * X)


def test_a_free_dim_is_named():
    save()
    with pytest.warns(RuntimeWarning, match="Give 'n' a size in dims"):
        assert load(dims={}).placement() == {"cpu": 3}


def test_a_node_left_to_the_cpu_is_named_from_the_cache_too():
    save(last="Hardmax")
    for _ in range(2):
        with pytest.raises(ortkit.ProviderError, match="cpu_fallback is off: 'Hardmax'"):
            load(cpu_fallback=False)


def test_the_wheel_runs_without_this_plugin(monkeypatch):
    monkeypatch.setattr(discovery, "entry_points", lambda group: [])
    save()
    with pytest.raises(ortkit.ProviderError, match="backend path"):
        load()
    session = load(provider_options={"backend_path": onnxruntime_qnn.get_qnn_htp_path()})
    assert session.placement() == {"qnn": 3}
    np.testing.assert_array_equal(session.run({"x": X})["y"], 3 * X)


def test_the_command_in_the_readme_fixes_the_dims_and_times_both_loads(capsys):
    save()
    lines = Path(__file__).with_name("README.md").read_text(encoding="utf-8").splitlines()
    (command,) = [shlex.split(line)[1:] for line in lines if line.startswith("ortkit ")]
    assert main([*command, "--iterations", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (list(report["placement"]), report["options"]["dims"]) == (["qnn"], {"n": 1})
    assert None not in (report["cold_load_ms"], report["cached_load_ms"])


NETWORKS = {
    "convolutions": (
        "(float[1, 3, 16, 16] x) => (float[1, 8, 12, 12] y) "
        "{ a = Conv(x, A)  b = Relu(a)  c = Conv(b, B)  y = Relu(c) }",
        {"A": (8, 3, 3, 3), "B": (8, 8, 3, 3)},
    ),
    "products": (
        "(float[4, 64] x) => (float[4, 64] y) { a = MatMul(x, A)  b = Relu(a)  y = MatMul(b, B) }",
        {"A": (64, 64), "B": (64, 64)},
    ),
}


@pytest.mark.parametrize(("text", "shapes"), NETWORKS.values(), ids=list(NETWORKS))
def test_int8_is_written_as_pairs_and_refuses_what_it_cannot_hold(monkeypatch, text, shapes):
    # A simulator's timings say nothing, so each version counts as faster.
    monkeypatch.setattr(speed, "measure", lambda *_, **__: Speedup(2, 1.9, 2.1, 2, 1))
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {text}')
    noise = np.random.default_rng(0).standard_normal
    for name, shape in shapes.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(noise(shape, np.float32) / 8, name)
        )
    size = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    samples = [{"x": noise(size, np.float32)} for _ in range(140)]
    # As the chip SM8650, the simulator computes in float16 and has no NaN, like the hardware.
    settings = ortkit.Options(provider="qnn", provider_options={"soc_model": 57})
    report = optimize(model, samples, "fast.onnx", precision="int8", options=settings)
    assert report.passes == ("int8",), report.attempts
    assert "DequantizeLinear" in {node.op_type for node in onnx.load("fast.onnx").graph.node}

    engine, x = ortkit.Engine(), noise(size, np.float32)
    # QNN multiplies matrices in int8 only if the result is int8 too, so the CPU unpacks those.
    session = engine.session("fast.onnx", settings.replace(cpu_fallback="MatMul" in text))
    wanted = engine.session(model, provider="cpu").run({"x": x})["y"]
    assert np.linalg.norm(session.run({"x": x})["y"] - wanted) < 0.06 * np.linalg.norm(wanted)
    for value in (np.nan, np.inf, 1e6, 50):
        x.flat[5] = value
        with pytest.raises(ortkit.LimitError, match="This int8 model"):
            session.run({"x": x})
