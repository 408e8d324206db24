"""Nodes that the bare library computes wrongly must give the CPU's answers, or be refused."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import graphs
import ortkit
from ortkit import compat

pytestmark = pytest.mark.webgpu

HEADER = '<ir_version: 9, opset_import: ["" : 18, "own" : 1]>'
FEEDS = [{"x": np.float32([value])} for value in (1, 2, 3)]


def branch(then, result="z", name="", condition="go"):
    return f"""{name} {result} = If({condition})<
        then_branch = a () => (float[] {result}p) {{ {then.replace("OUT", result + "p")} }},
        else_branch = b () => (float[] {result}q) {{ {result}q = Abs(v) }}>"""


def loop(body):
    return f"""z = Loop(twice, , v)<body = b (int64 i, bool g, float[n] a) => (bool o, float[n] r)
        {{ o = Identity(g) {body} }}>"""


def control(nodes, functions=""):
    return onnx.parser.parse_model(f"""{HEADER} g (float[n] x) => (float[n] y)
        <int64 twice = {{2}}, bool yes = {{1}}, int64[1] axes = {{0}}>
        {{ v = Neg(x) size = Size(x) go = Cast<to=9>(size) {nodes} y = Neg(z) }} {functions}""")


# The library has no Round, which therefore reads the GPU's value on the CPU.
READS = "OUT = Round(v)"
FUNCTION = f"""<domain: "own", opset_import: ["" : 18]>
    pick (go, v) => (z) {{ {branch(READS, name="[inner]")} }}"""
CONTROL = {
    "named": control(branch(READS, name="[choice]")),
    "unnamed": control(branch(READS)),
    "mixed": control(branch("r = Round(v) OUT = Add(r, v)")),
    "nested": control(branch(f"{branch(READS, 'w')} OUT = Neg(w)")),
    "in a decided If": control(branch(f"{branch(READS, 'w')} OUT = Neg(w)", condition="yes")),
    "in a function": control("z = own.pick(go, v)", FUNCTION),
    "in a Loop": control(loop(f"{branch('u = Round(a) OUT = Add(u, v)', 'w')} r = Neg(w)")),
    "Loop": control(loop("w = Round(v) r = Add(w, a)")),
    "Scan": control("""rows = Unsqueeze(v, axes) z = Scan(v, rows)<num_scan_inputs = 1,
        body = b (float[n] a, float[n] e) => (float[n] r) { w = Round(v) r = Add(w, e) }>"""),
}


def conv(x, weights, name="conv", before=(), **attributes):
    """A model, and its feeds."""
    random = np.random.default_rng(0)
    source = before[0].output[0] if before else "x"
    nodes = [*before, helper.make_node("Conv", [source, "w", "b"], ["y"], name, **attributes)]
    # Without a bias, an output that is never written would pass for one of padding.
    stored = {"w": random.standard_normal(weights, np.float32), "b": np.ones(weights[0], "f")}
    model = graphs.model(nodes, [graphs.tensor("x", list(x))], [graphs.tensor("y", None)], stored)
    return model, [{"x": random.standard_normal(x, np.float32)}]


def assert_agrees(engine, model, all_feeds, **options):
    session = engine.session(model, provider="webgpu", **options)
    reference = engine.session(model, provider="cpu")
    for feeds in all_feeds:
        np.testing.assert_allclose(session.run(feeds)["y"], reference.run(feeds)["y"], atol=1e-3)
    return session


@pytest.mark.parametrize("model", CONTROL.values(), ids=CONTROL)
def test_a_body_reads_this_runs_values(engine, model):
    assert assert_agrees(engine, model, FEEDS).placement()["webgpu"] >= 2


def test_an_unnamed_if_keeps_its_external_weights(engine, tmp_path):
    model = control(branch("r = Round(v) s = Mul(r, w) OUT = ReduceMean(s)"))
    model.graph.initializer.append(numpy_helper.from_array(np.arange(2048, dtype="f"), "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert_agrees(engine, tmp_path / "model.onnx", FEEDS)


def test_the_callers_own_cpu_nodes_are_kept(engine):
    model = control(branch(READS))
    before = assert_agrees(engine, model, FEEDS).placement()["cpu"]
    model.graph.node[-1].name = "last"
    session = assert_agrees(engine, model, FEEDS, provider_options={"forceCpuNodeNames": "last"})
    assert session.placement()["cpu"] == before + 1


def test_an_if_counts_as_a_fallback(engine):
    model = onnx.parser.parse_model(f"""{HEADER} g (float[n] v, bool go) => (float[n] z)
        {{ {branch("OUT = Neg(v)", name="[choice]")} }}""")
    with pytest.raises(ortkit.ProviderError, match="If choice"):
        engine.session(model, provider="webgpu", cpu_fallback=False)


def test_the_drop_in_class_is_right_or_refuses():
    options = ortkit.Options(provider="webgpu")
    session = compat.InferenceSession(CONTROL["named"].SerializeToString(), options=options)
    assert [session.run(None, feeds)[0].item() for feeds in FEEDS] == [1, 2, 3]
    with pytest.raises(ortkit.ProviderError, match="Give the node a name"):
        compat.InferenceSession(CONTROL["unnamed"].SerializeToString(), options=options)


def test_guards_keep_the_name_of_an_if_in_a_decided_branch():
    divided = "i = Cast<to=7>(x) m = Sign(i) j = Div(i, m) l = Sign(j) k = Cast<to=1>(l)"
    inner = f"{divided} {branch(READS, 'w', '[inner]')} OUT = Mul(w, k)"
    model = control(branch(inner, name="[outer]", condition="yes")).SerializeToString()
    session = compat.InferenceSession(model, options=ortkit.Options(provider="webgpu"))
    assert [session.run(None, feeds)[0].item() for feeds in FEEDS] == [1, 2, 3]
    with pytest.raises(ortkit.LimitError):
        session.run(None, {"x": np.float32([-(2.0**63)])})


def save_as_ort(model, path):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return path


def test_an_ort_file_is_right_or_refused(engine, tmp_path):
    model, feeds = conv((1, 6, 8), (8, 6, 3))
    assert_agrees(engine, save_as_ort(model, tmp_path / "conv.ort"), feeds)
    with pytest.raises(ortkit.ProviderError, match=r"an If in an \.ort file"):
        engine.session(save_as_ort(CONTROL["named"], tmp_path / "if.ort"), provider="webgpu")


@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((1, 129, 4), (128, 129, 3), {"pads": [1, 1]}),  # as in Silero VAD
        ((2, 6, 5, 5), (8, 6, 3, 3), {}),
        ((1, 9, 5, 5), (4, 9, 1, 1), {"strides": [2, 2]}),
        ((1, 4, 3, 3), (8, 4, 3, 3), {"pads": [0, 0, 1, 1]}),
        ((1, 4, 2, 2), (8, 4, 2, 2), {"auto_pad": "SAME_UPPER"}),
    ],
)
def test_a_conv_is_right_on_the_gpu(engine, x, weights, attributes):
    session = assert_agrees(engine, *conv(x, weights, name="", **attributes))
    assert "cpu" not in session.placement()


def test_a_conv_is_right_with_computed_weights(engine):
    model, feeds = conv((1, 6, 8), (8, 6, 3))
    model.graph.initializer[0].name = "stored"
    model.graph.node.insert(0, helper.make_node("Tanh", ["stored"], ["w"]))
    assert_agrees(engine, model, feeds)


def test_a_conv_is_right_after_a_pad(engine):
    pad = helper.make_node("Pad", ["x", "pads"], ["padded"])
    model, feeds = conv((1, 4, 5), (8, 4, 1), before=[pad])
    model.graph.initializer.append(numpy_helper.from_array(np.array([0, 0, 0, 0, 0, 2]), "pads"))
    assert_agrees(engine, model, feeds)


def test_a_conv_that_is_wrong_in_any_layout_is_left_to_the_cpu(engine):
    with pytest.warns(RuntimeWarning, match="CPU"):
        assert_agrees(engine, *conv((1, 4, 5), (8, 4, 1), pads=[0, 2]))
    unnamed, _ = conv((1, 4, 5), (8, 4, 1), name="", pads=[0, 2])
    session = engine.session(unnamed, provider=["webgpu", "cpu"])
    assert session.provider == "cpu"
    assert "Give the node a name" in session.fallbacks["webgpu"]


def test_channels_last_is_refused_only_where_it_is_wrong(engine):
    options = {"provider_options": {"preferredLayout": "NHWC"}}
    for inputs, kernel in ((3, 3), (12, 3), (6, 1)):
        assert_agrees(engine, *conv((1, inputs, 8), (8, inputs, kernel)), **options)
    with pytest.raises(ortkit.ProviderError, match="Leave out the option preferredLayout"):
        engine.session(conv((1, 6, 8), (8, 6, 3))[0], provider="webgpu", **options)
