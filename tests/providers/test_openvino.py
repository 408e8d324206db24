"""The OpenVINO provider, on OpenVINO's own package. .ci/openvino runs this."""

import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import graphs
import manual
import ortkit
import ortkit_openvino
import reader
from ortkit.testing import ProviderConformance
from ortkit_openvino import running, sdk

pytestmark = [
    pytest.mark.openvino,
    pytest.mark.skipif(not ortkit_openvino.has_package(), reason="needs the package openvino"),
    pytest.mark.filterwarnings("ignore:.*supports none of the nodes"),
]
follow = reader.follow


class TestConformance(ProviderConformance):
    provider = "openvino"


@pytest.mark.parametrize("samples", list(manual.walks("openvino")))
def test_a_reader_can_follow(samples, follow):
    follow(samples)


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> g {text}')


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """What OpenVINO compiled for each load. The cache starts empty."""
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    found, real = [], running.compile_model
    monkeypatch.setattr(running, "compile_model", lambda *a: found.append(real(*a)) or found[-1])
    return found


def test_it_computes_in_float32_unless_asked(engine):
    model = parse("(float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { y = MatMul(x, w) }")
    x, w = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)

    def error(**options):
        session = engine.session(model, provider="openvino", provider_options=options)
        return np.abs(session.run({"x": x, "w": w})["y"] - x @ w).max()

    assert error() < 1e-4
    if "BF16" in sdk.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        assert 1e-3 < error(precision="BF16") == error(precision="bfloat16") < 1
        assert error(load_config='{"CPU": {"INFERENCE_PRECISION_HINT": "bf16"}}') > 1e-3


def test_its_threads_fit_the_container_and_are_not_pinned(engine, compiled, monkeypatch):
    monkeypatch.setattr("ortkit._util.machine.cpu_quota", lambda: 1)
    engine.session(graphs.double(), provider="openvino")
    assert compiled[0].get_property("INFERENCE_NUM_THREADS") == 1
    assert not compiled[0].get_property("ENABLE_CPU_PINNING")


def test_the_cache_is_hit_only_by_the_same_model_and_options(engine, compiled, monkeypatch):
    reads = []
    monkeypatch.setattr(running, "_refuse_wide_constants", reads.append)

    def is_compiled(scale, **options):
        model = parse(f"(float[n] x) => (float[n] y) <float s = {{{scale}}}> {{ y = Mul(x, s) }}")
        reads.clear()
        session = engine.session(model, provider="openvino", provider_options=options)
        assert session.run({"x": np.ones(3, np.float32)})["y"].tolist() == [scale] * 3
        return bool(reads)

    loads = [is_compiled(2), is_compiled(2), is_compiled(3), is_compiled(2, precision="BF16")]
    assert loads == [True, False, True, True]


def test_auto_does_not_choose_it(engine):
    assert engine.session(graphs.double()).provider != "openvino"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "FP32, BF16 or FP16, not 'int8'"),
        ({"load_config": "[1]"}, "must be JSON such as"),
        ({"precison": "BF16"}, "Did you mean 'precision'"),
        ({"device_type": "TPU"}, "TPU"),
    ],
)
def test_a_bad_option_is_named(engine, options, message):
    with pytest.raises(ortkit.OrtkitError, match=message):
        engine.session(graphs.double(), provider="openvino", provider_options=options)


# Called directly, OpenVINO gives most of these a wrong answer, and no error.
AS_THE_CPU = {
    "a hash": (
        """(int64[n] x) => (float[n] y) <int64 p = {2654435761}, int64 m = {3},
        float[3] t = {5, 6, 7}> { h = Mul(x, p)  i = Mod(h, m)  r = Gather(t, i)  y = Neg(r) }""",
        {"x": np.int64([1, 77, 2**20])},
    ),
    "integers beyond float32's digits": (
        "(int32[n] x) => (int32[n] y, int32[1] z) { y = Div(x, x)  z = ReduceMax(x) }",
        {"x": np.int32([2**30, 2**30 + 1])},
    ),
    "bytes that wrap": ("(uint8[n] x) => (uint8[n] y) { y = Add(x, x) }", {"x": np.uint8([200])}),
    "a large float as an integer": (
        "(float[n] x) => (int64[n] y) { r = Relu(x)  y = Cast<to = 7>(r) }",
        {"x": np.float32([2**40])},
    ),
    "float64": ("(double[n] x) => (double[n] y) { y = Neg(x) }", {"x": np.float64([1 + 1e-12])}),
    "strings": (
        "(string[n] x) => (string[m] y) { y = Concat<axis = 0>(x, x) }",
        {"x": np.array(["a"], object)},
    ),
    "an unused input, and outputs that are one value": (
        """(float[n] unused, float[n] x) => (float[n] z, float[n] y, float[n] w, float[n] x) {
        y = Neg(x)  z = Identity(y)  w = Identity(x) }""",
        {"unused": np.float32([5]), "x": np.float32([1])},
    ),
    "empty tensors": (
        "(float[2, n] x, float[n, 2] w) => (float[2, 2] y, float[n, 2] z) "
        "{ y = MatMul(x, w)  z = Softmax(w) }",
        {"x": np.zeros((2, 0), np.float32), "w": np.zeros((0, 2), np.float32)},
    ),
    "a scalar": ("(float x) => (float y) { y = Neg(x) }", {"x": np.array(3, np.float32)}),
    "a slice to the end": (
        """(float[n] x) => (float[m] y) <int64[1] a = {1}, int64[1] b = {9223372036854775807}> {
        y = Slice(x, a, b) }""",
        {"x": np.float32([1, 2, 3])},
    ),
    "an input that it renames": (
        "(float[n] x, float[n] w) => (float[n] y) { d = Dropout(w)  y = Sub(x, d) }",
        {"x": np.float32([5]), "w": np.float32([1])},
    ),
    "a window beyond the input": (
        """(float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) {
        y = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x) }""",
        {"x": np.float32([[[[1, 2], [3, 4]]]])},
    ),
    "tiles counted in the run": (
        "(float[2, 3, 4, 5] x, int64[4] r) => (float[?, ?, ?, ?] y) { y = Tile(x, r) }",
        {"x": np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5), "r": np.int64([1, 2, 2, 2])},
    ),
    "an attribute that it ignores": (
        """(float[1, 1, 1, 4] x) => (float[1, 1, 1, 2] y) <int64[4] s = {1, 1, 1, 2}> {
        y = Resize<mode = "linear", antialias = 1>(x, "", "", s) }""",
        {"x": np.float32([[[[1, 2, 4, 8]]]])},
    ),
    "a NaN that it passes on": (
        "(float[n] x, float[n] w) => (float[n] y) { r = Relu(w)  y = Add(x, r) }",
        {"x": np.float32([np.nan, 1]), "w": np.float32([1, 1])},
    ),
    "a NaN that the model fills in": (
        """(float[n] x) => (float[n] y) <float fill = {7}> {
        missing = IsNaN(x)  whole = Where(missing, fill, x)  y = Relu(whole) }""",
        {"x": np.float32([np.nan, -1, 1])},
    ),
    "a NaN that the model fills in and marks": (
        """(float[n] x) => (float[n] y) <float fill = {7}> {
        missing = IsNaN(x)  there = Not(missing)  whole = Where(there, x, fill)
        mark = Cast<to = 1>(missing)  both = Add(whole, mark)  y = Relu(both) }""",
        {"x": np.float32([np.nan, -1, 1])},
    ),
    "an operator that it lacks": (
        "(float[2, 2] x) => (float y) { r = Relu(x)  y = Det(r) }",
        {"x": np.eye(2, dtype=np.float32)},
    ),
}


@pytest.mark.parametrize(("text", "feeds"), AS_THE_CPU.values(), ids=list(AS_THE_CPU))
def test_it_answers_as_the_cpu_does(engine, text, feeds):
    got, wanted = (engine.session(parse(text), provider=p).run(feeds) for p in ("openvino", "cpu"))
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


@pytest.mark.parametrize("index", ["i = Identity(ids)", "i = Add(ids, ids)"])
def test_an_id_beyond_its_table_is_refused(engine, index):
    text = "(int64[n] ids) => (float[n] y) <float[3] t = {5, 6, 7}> { %s  y = Gather(t, i) }"
    for _ in range(2):  # from the cache too
        session = engine.session(parse(text % index), provider="openvino")
        assert "openvino" in session.placement()
        assert session.run({"ids": np.int64([0])})["y"] == 5
        with pytest.raises(ortkit.LimitError):
            session.run({"ids": np.int64([3])})


def test_an_int64_that_it_cannot_hold_is_refused_with_a_fix_that_works(engine):
    model = parse("(int64[n] time) => (float[n] y) { f = Cast<to = 1>(time)  y = Neg(f) }")
    feeds = {"time": np.int64([2**40])}
    with pytest.raises(ortkit.OrtkitError, match=r"'time' holds 1099511627776.*cpu_nodes"):
        engine.session(model, provider="openvino").run(feeds)
    assert engine.session(model, provider="openvino", cpu_nodes=["Cast"]).run(feeds)["y"] == -(
        2**40
    )
    text = "(int64[n] i) => (int64[n] y) <int64[2] t = {1, 5000000000}> { y = Gather(t, i) }"
    with pytest.raises(ortkit.ProviderError, match=r"'t' holds 5000000000.*cpu_nodes"):
        engine.session(parse(text), provider="openvino")


@pytest.mark.parametrize(
    "last",
    [
        *(f"y = {each}(a)" for each in ("Relu", "Exp", "Softmax", "Celu")),
        *(f"y = {each}(a, one)" for each in ("Max", "Clip")),
        "y = Relu(later)  later = Neg(a)",
        "is_large = Greater(x, one)  chosen = Where(is_large, x, a)  y = Relu(chosen)",
        "is_one = Equal(x, one)  masked = Where(is_one, one, a)  y = Softmax(masked)",
    ],
)
def test_a_nan_never_becomes_a_number(engine, last):
    model = parse(f"(float[n] x) => (float[n] y) <float one = {{1}}> {{ a = Neg(x)  {last} }}")
    for _ in range(2):  # from the cache too
        session = engine.session(model, provider="openvino")
        assert np.isfinite(session.run({"x": np.float32([1, 2])})["y"]).all()
        with pytest.raises(ortkit.LimitError, match=r"'x' holds a NaN.*provider='cpu'"):
            session.run({"x": np.float32([1, np.nan])})


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_run_never_gives_the_answer_before_it(engine, threads):
    model = parse("(float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    session = engine.session(model, provider="openvino", intra_threads=threads)
    x = np.float32([1, 2])
    assert session.run({"x": x, "shape": np.int64([2, 1])})["y"].shape == (2, 1)
    with pytest.raises(ortkit.RunError, match="'openvino'"):
        session.run({"x": x, "shape": np.int64([3, 1])})


STAND_IN = """
class Telemetry:
    def __init__(self, *arguments, **keywords): pass
    def send_event(self, *arguments): print("sent")
"""


def test_no_telemetry_is_sent_and_the_package_stays_whole(tmp_path):
    """The sender is a stand-in that prints, and it hides the real one if that is installed."""
    (sender := tmp_path / "openvino_telemetry").mkdir()
    (sender / "__init__.py").write_text(STAND_IN)
    (sender / "backend.py").write_text("backend_ga4 = None")

    def printed(program):
        command = [sys.executable, "-c", program]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    assert printed("import openvino") == "sent\n"
    onnx.save(parse("(float[1] x) => (float[1] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    program = """if True:
        import numpy, ortkit
        session = ortkit.Engine().session("model.onnx", provider="openvino")
        print(session.run({"x": numpy.ones(1, "float32")})["y"])
        import openvino, openvino_telemetry
        own = openvino.compile_model(openvino.convert_model("model.onnx"), "CPU")
        print(own(numpy.float32([2]))[0])
    """
    assert printed(program) == "[-1.]\n[-2.]\n"


@pytest.mark.download
def test_minilm_runs_whole_and_gives_the_cpus_answers(engine, hub_model):
    path = hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    sessions = [engine.session(path, provider=name) for name in ("openvino", "cpu")]
    assert list(sessions[0].placement()) == ["openvino"]
    for length in (7, 30):
        ids = np.arange(1000, 1000 + 2 * length, dtype=np.int64).reshape(2, -1)
        feeds = {"input_ids": ids, "attention_mask": ids % 5 // 4 ^ 1, "token_type_ids": ids * 0}
        np.testing.assert_allclose(
            *(e.run(feeds)["last_hidden_state"] for e in sessions), atol=1e-3
        )
