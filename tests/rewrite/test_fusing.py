"""What is fused, what is left alone, and that callers cannot tell the difference."""

import sys

import numpy as np
import onnx
import pytest

import graphs
import operators
import ortkit
import plugins
from encoders import awkward_mask, encoder, tokens
from isolation import run_isolated
from ortkit import compat, runtime
from ortkit.bench.demo import demo_model
from ortkit.model.source import locate
from ortkit.plugin import SessionConfig
from ortkit.runtime import optimiser
from ortkit.session import variants
from ortkit.session.plan import plan_load

# Each layer, and whether it may be fused. The optimiser proposes the last three, which differ.
LAYERS = [
    ({}, True),
    ({"heads": 2}, True),
    ({"heads": 1}, True),
    ({"masking": "causal"}, True),
    ({"masking": "none"}, True),
    ({"memory": True}, False),
    ({"shown": True}, False),
    ({"masking": "replace"}, False),
    ({"temperature": 2}, False),
    ({"temperature": 1.001}, False),
    ({"axis": 2}, False),
]


def fused_graph(session, model):
    found = variants.fused_graph(
        plan_load(locate(model), session.device, session.options, strict=True)
    )
    return onnx.load_model_from_string(found.model).graph


def count(graph, op_type):
    return sum(node.op_type == op_type for node in graph.node)


def assert_alike(fused, plain, feeds):
    found, expected = fused.run(feeds), plain.run(feeds)
    assert list(found) == list(expected)
    for name in expected:
        assert (found[name].shape, found[name].dtype) == (expected[name].shape, np.float32)
        np.testing.assert_allclose(found[name], expected[name], atol=2e-5)


def both(engine, model, **options):
    fused = engine.session(model, fuse=True, **options)
    assert (fused.options.fuse, fused.unapplied) == (True, {})
    return fused, engine.session(model, **options)


@pytest.mark.parametrize("length", [1, 2, 9, 64])
def test_every_kind_of_mask_gives_the_original_results(engine, length):
    feeds = {**tokens(6, length), "attention_mask": awkward_mask(length)}
    assert_alike(*both(engine, encoder()), feeds)


@pytest.mark.webgpu
def test_a_device_fuses_only_if_its_kernel_is_right_at_every_length(engine):
    """On lavapipe, WebGPU's Attention is right up to 31 tokens and wrong from 32."""
    session = engine.session(encoder(), provider="webgpu", fuse=True)
    assert session.options.fuse or "no working kernel" in session.unapplied["fuse"]
    for length in (9, 33, 64):
        feeds = {**tokens(6, length), "attention_mask": awkward_mask(length)}
        assert_alike(session, engine.session(encoder(), provider="cpu"), feeds)


def test_the_fused_graph_is_what_runs(engine):
    fused, plain = both(engine, encoder())
    graph = fused_graph(fused, encoder())
    assert (count(graph, "Attention"), count(graph, "Softmax"), count(graph, "Expand")) == (2, 0, 1)
    assert fused.placement()["cpu"] < plain.placement()["cpu"] - 20
    assert (fused.inputs, fused.outputs) == (plain.inputs, plain.outputs)
    assert sum(map(onnx.TensorProto.ByteSize, graph.initializer)) < encoder().ByteSize()


def test_the_demo_is_fused_though_it_has_no_biases(engine):
    fused, plain = both(engine, demo_model())
    assert count(fused_graph(fused, demo_model()), "Attention") == 2
    feeds = {"input_ids": tokens(4, 9)["ids"], "attention_mask": awkward_mask(9)[:4]}
    assert_alike(fused, plain, feeds)


def test_only_faithful_layers_are_fused(engine):
    model = encoder([layer for layer, _ in LAYERS], fill=-10_000)
    fused, plain = both(engine, model)
    left = {node.name for node in fused_graph(fused, model).node}
    was_fused = [node.name not in left for node in model.graph.node if node.op_type == "Softmax"]
    assert was_fused == [may for _, may in LAYERS]
    assert_alike(fused, plain, {**tokens(4, 9), "attention_mask": awkward_mask(9)[:4]})


@pytest.mark.parametrize(
    "feeds",
    [
        tokens(0, 5),
        {**tokens(3, 5), "attention_mask": awkward_mask(5)[2:3]},
        {**tokens(3, 5), "attention_mask": np.ones((3, 1), np.int64)},
        {**tokens(1, 3), "ids": np.array([[-1, 0, -50]], np.int64)},
    ],
    ids=["no rows", "one mask for all rows", "one mask for all tokens", "negative ids"],
)
def test_odd_feeds_that_the_original_takes_are_taken(engine, feeds):
    assert_alike(*both(engine, encoder()), feeds)


def test_dims_bindings_and_scratchpads(engine):
    fused, plain = both(engine, encoder(), dims={"batch": 2})
    assert (fused.inputs, fused.outputs) == (plain.inputs, plain.outputs)
    assert fused._model.inferred.predict((("attention_mask", (2, 7)), ("ids", (2, 7)))) == {
        "hidden": (2, 7, 32)
    }
    assert_alike(fused.scratchpad(), plain, tokens(2, 7))
    with pytest.raises(ortkit.OptionsError, match="no dim 'rows'"):
        engine.session(encoder(), fuse=True, dims={"rows": 2})


def test_a_pool_pads_and_merges_requests(engine):
    batching = ortkit.Batching(max_batch=4, max_delay_ms=50, pad={"tokens": 0})
    requests = [tokens(1, length) for length in (5, 6, 7, 8) * 6]
    plain = engine.session(encoder())
    with engine.pool(encoder(), fuse=True, pool_size=2, batching=batching) as pool:
        assert pool.options.fuse
        for feeds, found in zip(requests, pool.map(requests), strict=True):
            np.testing.assert_allclose(found["hidden"], plain.run(feeds)["hidden"], atol=2e-5)
        assert pool.stats().padded_cells
        assert pool.stats().solo_reason is None


def test_the_drop_in_session_is_fused(engine, tmp_path):
    settings = runtime.load().SessionOptions()
    settings.optimized_model_filepath = str(tmp_path / "ran.onnx")
    settings.log_severity_level = 3
    options = ortkit.Options(fuse=True)
    session = compat.InferenceSession(encoder().SerializeToString(), settings, options=options)
    assert count(onnx.load(tmp_path / "ran.onnx").graph, "Attention") == 2
    expected = engine.session(encoder()).run(tokens())["hidden"]
    np.testing.assert_allclose(session.run(None, tokens())[0], expected, atol=2e-5)
    with pytest.warns(RuntimeWarning, match="is not fused: the model has no"):
        compat.InferenceSession(graphs.double().SerializeToString(), options=options)


def test_the_drop_in_session_keeps_the_weights_that_its_settings_replace():
    proto, onnxruntime = encoder(), runtime.load()
    name = next(node.input[1] for node in proto.graph.node if node.op_type == "MatMul")
    settings, weight = onnxruntime.SessionOptions(), np.eye(32, dtype=np.float32)
    settings.add_initializer(name, value := onnxruntime.OrtValue.ortvalue_from_numpy(weight))
    data, options = proto.SerializeToString(), ortkit.Options(fuse=True)
    with pytest.warns(RuntimeWarning, match="not fused: the sess_options may replace"):
        session = compat.InferenceSession(data, settings, options=options)
    plain = runtime.session_class()(data, settings)
    np.testing.assert_array_equal(session.run(None, tokens())[0], plain.run(None, tokens())[0])
    del value


def test_a_weight_that_can_be_fed_stays_so(engine):
    model = encoder()
    name = next(node for node in model.graph.node if node.op_type == "MatMul").input[1]
    model.graph.input.append(graphs.tensor(name, [32, 32]))
    fused, plain = both(engine, model)
    assert count(fused_graph(fused, model), "Attention") == 1
    assert_alike(fused, plain, {**tokens(), name: np.eye(32, dtype=np.float32)})


@pytest.mark.slow
def test_bodies_functions_and_metadata_survive(engine):
    model = encoder()
    mask = next(node for node in model.graph.node if node.op_type == "Mul").output[0]
    captures = graphs.node("Twice", [mask], ["inner"], domain="local")
    branch = onnx.helper.make_graph([captures], "branch", [], [graphs.tensor("inner", None)])
    twice = [graphs.node("Max", ["x", "x"], ["y"])]
    model.functions.append(
        onnx.helper.make_function("local", "Twice", ["x"], ["y"], twice, model.opset_import)
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    model.graph.node.append(
        graphs.node("If", ["go"], ["y"], then_branch=branch, else_branch=branch)
    )
    model.graph.input.extend([graphs.tensor("go", [], bool), graphs.tensor("unused", [1])])
    model.graph.output.append(graphs.tensor("y", None))
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    feeds = {**tokens(), "go": np.array(True), "unused": np.float32([0])}
    assert_alike(*both(engine, model), feeds)
    session = compat.InferenceSession(model.SerializeToString(), options=ortkit.Options(fuse=True))
    assert session.get_modelmeta().custom_metadata_map == {"licence": "MIT"}


def assert_unfused(session, reason):
    assert session.options.fuse is False
    assert reason in session.unapplied["fuse"]


def test_a_model_without_attention_loads_under_a_named_provider(engine, optimised):
    session = engine.session(graphs.double(), provider="cpu", fuse=True)
    assert_unfused(session, "no float32 self-attention")
    assert session.run({"x": np.ones((1, 4), np.float32)})["y"].tolist() == [[2] * 4]
    assert not optimised


@pytest.mark.slow
def test_a_model_with_no_faithful_fusion_says_so(engine):
    session = engine.session(encoder([{"temperature": 3}]), fuse=True)
    assert_unfused(session, "would change the model's results")


def test_quantised_activations_are_left_alone(engine):
    model = encoder()
    model.graph.node.append(graphs.node("DynamicQuantizeLinear", ["hidden"], ["q", "step", "zero"]))
    assert_unfused(engine.session(model, fuse=True), "quantises its activations")


def test_an_ort_file_is_left_alone(engine, tmp_path):
    settings = runtime.load().SessionOptions()
    settings.optimized_model_filepath = str(tmp_path / "model.ort")
    settings.log_severity_level = 3
    runtime.load().InferenceSession(encoder().SerializeToString(), settings)
    assert_unfused(engine.session(tmp_path / "model.ort", fuse=True), "only an .onnx file")


def test_python_kernels_are_left_alone():
    model = operators.model([operators.custom("Mine", ["x"], ["y"])])
    mine = operators.operator(lambda inputs, outputs, _: np.copyto(outputs[0], inputs[0]))
    assert_unfused(ortkit.Engine(operators=[mine]).session(model, fuse=True), "Python kernels")


@pytest.mark.filterwarnings("ignore:Provider 'test' supports none")
def test_a_provider_without_the_kernel_runs_the_original():
    name = "AzureExecutionProvider"  # it is in the CPU wheel, and takes no nodes
    if name not in runtime.load().get_available_providers():
        pytest.skip(f"This build has no {name}.")
    engine = ortkit.Engine(providers={"test": plugins.plugin(runtime_name=name)})
    assert_unfused(engine.session(encoder(), provider="test", fuse=True), "no working kernel")
    assert engine.session(encoder(), provider="cpu", fuse=True).options.fuse


def test_a_provider_may_refuse_fusion_like_any_option():
    def ortkit_session_config(device_id, options):
        return SessionConfig.from_options(options, unapplied={"fuse": "it compiles whole graphs"})

    engine = ortkit.Engine(providers={"test": plugins.plugin(ortkit_session_config)})
    assert_unfused(engine.session(encoder(), provider=["test"], fuse=True), "compiles whole graphs")
    with pytest.raises(ortkit.ProviderError, match="cannot honour fuse"):
        engine.session(encoder(), provider="test", fuse=True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["truncated", "unknown operator", "missing value"])
def test_a_bad_model_fails_as_it_does_without_fusion(engine, fault):
    model = encoder()
    if fault == "unknown operator":
        model.graph.node[-1].op_type = "Unheard"
    elif fault == "missing value":
        model.graph.node[-1].input[0] = "absent"
    data = model.SerializeToString()[: -200 if fault == "truncated" else None]
    messages = []
    for fuse in (False, True):
        with pytest.raises(ortkit.ModelError) as failure:
            engine.session(data, fuse=fuse)
        messages.append(str(failure.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("code", "reason"),
    [("import os; os._exit(9)", "exit status 9"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_failing_optimiser_is_reported_and_tried_again(engine, monkeypatch, cache, code, reason):
    monkeypatch.setattr(optimiser, "python_command", lambda _: [sys.executable, "-c", code])
    assert_unfused(engine.session(encoder(seed=99), fuse=True), f"optimiser failed: {reason}")
    assert not cache.exists()


def test_a_graph_that_the_optimiser_raises_on_is_remembered(engine, optimised):
    model = encoder([{}])
    last = next(node for node in reversed(model.graph.node) if node.op_type == "LayerNormalization")
    model.graph.node.insert(0, graphs.node("Neg", [last.input[1]], ["gain"]))
    last.input[1:] = ["gain"]  # it takes a third input for granted
    for _ in range(2):
        assert_unfused(engine.session(model, fuse=True), "does not know this form of graph")
    assert len(optimised) == 1


@pytest.mark.slow
def test_fusing_leaves_the_host_as_it_was(tmp_path):
    (tmp_path / "onnx_model.py").write_text("raise SystemExit('a module of the host')")
    printed = run_isolated(f"""
        import encoders, logging
        sys.path.insert(0, {str(tmp_path)!r})
        path = list(sys.path)
        assert engine.session(encoders.encoder(), fuse=True).options.fuse
        assert sys.path == path and not logging.root.handlers
        assert not {{"torch", "sympy", "onnx_model", "onnxruntime.transformers"}} & set(sys.modules)
    """)
    assert printed.strip() == "reached the end"


@pytest.mark.download
def test_minilm(engine, hub_model):
    path = hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    fused, plain = both(engine, path)
    assert count(fused_graph(fused, path), "Attention") == 6
    assert (fused.inputs, fused.outputs) == (plain.inputs, plain.outputs)
    for length in (1, 16, 100):
        ids = np.random.default_rng(0).integers(0, 30522, (6, length), np.int64)
        feeds = {"input_ids": ids, "token_type_ids": ids % 2}
        assert_alike(fused, plain, {**feeds, "attention_mask": awkward_mask(length)})


@pytest.mark.download
def test_minilm_in_int8_is_left_alone(engine, hub_model):
    path = hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    assert_unfused(engine.session(path, fuse=True), "quantises its activations")
