"""What is fused, what is left alone, and that callers cannot tell the difference."""

import itertools
from functools import partial

import numpy as np
import onnx
import pytest

import decoders
import graphs
import operators
import ortkit
import plugins
from encoders import VOCABULARY, WIDTH, awkward_mask, encoder, tokens
from ortkit import compat, runtime
from ortkit.bench.demo import demo_model
from ortkit.model import flow
from ortkit.model.source import locate
from ortkit.plugin import SessionConfig
from ortkit.rewrite import fusion
from ortkit.rewrite.target import Target
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.runtime.fatal import Checks
from ortkit.runtime.loader import version
from ortkit.session import variants
from ortkit.session.plan import plan_load
from ortkit.shapes import Operators

# Each layer, and whether it may be fused.
LAYERS = [
    ({}, True),
    ({"heads": 2}, True),
    ({"heads": 1}, True),
    ({"masking": "causal"}, True),
    ({"masking": "none"}, True),
    ({"masking": "fill"}, True),
    ({"memory": True}, True),
    ({"temperature": 2}, True),
    ({"sdpa": True, "temperature": 0.7}, True),
    ({"flat": True}, True),
    ({"flat": True, "heads": 1, "masking": "none"}, True),
    ({"shown": True}, False),
    ({"one_row": True}, False),
    ({"masking": "replace"}, False),
    ({"masking": "scaled"}, False),
    ({"temperature": -1}, False),
    ({"axis": 2}, False),
]
FUSED = "MultiHeadAttention"
BY_HEAD = "{0}1 = Reshape({0}, parted)  {0}2 = Transpose<perm = [0, 2, 1, 3]>({0}1)"


def fused_graph(session, model):
    found = variants.fused_graph(
        plan_load(locate(model), session.device, session.options, strict=True)
    )
    return onnx.load_model_from_string(found.data).graph


def count(graph, op_type):
    return sum(node.op_type == op_type for node in flow.all_nodes(graph.node))


def readers(model, node):
    return {each.op_type for each in model.graph.node if node.output[0] in each.input}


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
    assert (count(graph, FUSED), count(graph, "Softmax"), count(graph, "Expand")) == (2, 0, 1)
    assert fused.placement()["cpu"] < plain.placement()["cpu"] - 10
    assert (fused.inputs, fused.outputs) == (plain.inputs, plain.outputs)


def test_the_runtime_finds_no_residual_for_its_slow_skip_norm(engine, tmp_path):
    model = onnx.shape_inference.infer_shapes(encoder())
    for node in model.graph.node:  # as torch's newer exporter declares them
        if node.op_type == "Add" and "LayerNormalization" in readers(model, node):
            declared = (graphs.tensor(name, ["b", "s", WIDTH]) for name in node.input)
            others = [each for each in model.graph.value_info if each.name not in node.input]
            model.graph.ClearField("value_info")
            model.graph.value_info.extend([*others, *declared])
    fused, plain = both(engine, model)
    assert_alike(fused, plain, tokens())

    def skip_norms(graph):
        settings = runtime.load().SessionOptions()
        settings.optimized_model_filepath = str(tmp_path / "run.onnx")
        whole = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
        runtime.load().InferenceSession(whole.SerializeToString(), settings, [CPU_RUNTIME_NAME])
        return count(onnx.load(tmp_path / "run.onnx").graph, "SkipLayerNormalization")

    opsets = [*model.opset_import, onnx.helper.make_opsetid("com.microsoft", 1)]
    assert skip_norms(model.graph) - skip_norms(fused_graph(fused, model)) == 2


def test_the_demo_is_fused(engine):
    fused, plain = both(engine, demo_model())
    assert count(fused_graph(fused, demo_model()), FUSED) == 2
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
        pytest.param(tokens(0, 5), marks=pytest.mark.skipif(version() < (1, 30), reason="refused")),
        {**tokens(3, 5), "attention_mask": awkward_mask(5)[2:3]},
        {**tokens(3, 5), "attention_mask": np.ones((3, 1), np.int64)},
        {**tokens(1, 3), "ids": np.array([[-1, 0, -50]], np.int64)},
    ],
    ids=["no rows", "one mask for all rows", "one mask for all tokens", "negative ids"],
)
def test_odd_feeds_that_the_original_takes_are_taken(engine, feeds):
    assert_alike(*both(engine, encoder()), feeds)


def test_the_mask_may_have_its_own_names_for_its_dims(engine):
    model = encoder()
    model.graph.input[1].CopyFrom(graphs.tensor("attention_mask", ["rows", None], np.int64))
    fused, plain = both(engine, model)
    assert count(fused_graph(fused, model), FUSED) == 2
    assert_alike(fused, plain, {**tokens(4, 9), "attention_mask": awkward_mask(9)[:4]})


def test_a_query_that_sees_no_key_still_gets_zeros(engine):
    model, mask = encoder([{"sdpa": True}]), awkward_mask(9)[:5]
    flags, padding = (
        next(n for n in model.graph.node if n.op_type == op) for op in ("Cast", "Mul")
    )
    padding.CopyFrom(graphs.node("Log", flags.output, padding.output))  # which hides with -inf
    fused, plain = both(engine, model)
    feeds = {**tokens(5, 9), "attention_mask": mask}
    assert np.isfinite(fused.run(feeds)["hidden"]).all()
    assert_alike(fused, plain, feeds)


def test_a_nan_among_the_values_does_not_become_zero(engine):
    model, feeds = encoder([{"sdpa": True}]), tokens(2, 5)
    words = next(each for each in model.graph.initializer if each.dims[:1] == [VOCABULARY])
    table = onnx.numpy_helper.to_array(words).copy()
    table[feeds["ids"][0, 3]] = np.nan
    words.CopyFrom(onnx.numpy_helper.from_array(table, words.name))
    fused, plain = both(engine, model)
    assert np.isnan(plain.run(feeds)["hidden"][0]).all()
    assert_alike(fused, plain, feeds)


def test_a_key_that_two_masks_hide_is_hidden_once(engine):
    feeds = {**tokens(5, 9), "attention_mask": awkward_mask(9)[:5]}
    assert_alike(*both(engine, encoder([{"masking": "add, then fill"}])), feeds)


def cross_attention(is_cached, masking):
    """Two heads of three channels. `masking` makes `masked` from `scores` and the input `mask`."""
    memory = "float[b, 2, t, 3]" if is_cached else "float[b, t, 6]"
    by_head = "{0}2 = Identity({0})" if is_cached else BY_HEAD
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[b, s, 6] q, {memory} k, {memory} v, float[?, ?, ?, ?] mask) => (float[b, s, 6] y)
        <int64[4] parted = {{0, 0, 2, 3}}, int64[3] joined = {{0, 0, 6}}, float zero = {{0}},
         float lowest = {{-3e38}}> {{
            {BY_HEAD.format("q")}  {by_head.format("k")}  {by_head.format("v")}
            across = Transpose<perm = [0, 1, 3, 2]>(k2)  scores = MatMul(q2, across)  {masking}
            shares = Softmax(masked)  is_nan = IsNaN(shares)
            cleared = Where(is_nan, zero, shares)  mixed = MatMul(cleared, v2)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)  y = Reshape(back, joined)
        }}""")


@pytest.mark.parametrize("is_cached", [False, True], ids=["memory", "cache"])
@pytest.mark.parametrize(
    "masking",
    [
        "masked = Identity(scores)",
        "masked = Add(mask, scores)",
        "keep = Greater(mask, zero)  masked = Where(keep, scores, lowest)",
    ],
    ids=["no mask", "added", "flags"],
)
def test_cross_attention_takes_any_lengths_and_any_shape_of_mask(engine, is_cached, masking):
    fused, plain = both(engine, cross_attention(is_cached, masking))
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    empty = [(0, 3), (3, 0)] if version() >= (1, 30) else []  # which would crash older kernels
    for queries, keys in ((1, 1), (1, 7), (4, 7), (7, 4), *empty):
        memory = (2, 2, keys, 3) if is_cached else (2, keys, 6)
        feeds = {"q": draw((2, queries, 6)), "k": draw(memory), "v": draw(memory)}
        for shape in itertools.product((1, 2), (1, 2), (1, queries), (1, keys)):
            assert_alike(fused, plain, {**feeds, "mask": draw(shape)})


def with_nodes(text, *outputs):
    """An encoder, with more nodes after it."""
    model = encoder([{}])
    model.graph.node.extend(onnx.parser.parse_graph(f"g () => (float y) {{ {text} }}").node)
    model.graph.output.extend(graphs.tensor(name, None) for name in outputs)
    return model


def classifier(layer, text="", index=0, axis=1, also=()):
    """It reads one token of `z`, which `text` makes from an encoder's last layer."""
    model = encoder([{}, layer])
    text = f"""{text or "z = Identity(hidden)"}
        place = Constant<value = int64 {{{index}}}>()  y = Gather<axis = {axis}>(z, place)"""
    model.graph.node.extend(onnx.parser.parse_graph(f"g () => (float y) {{ {text} }}").node)
    del model.graph.output[0]
    model.graph.output.extend(graphs.tensor(name, None) for name in ("y", *also))
    return model


def tokens_in_last_attention(engine, session, model, feeds):
    graph = fused_graph(session, model)
    last = [node for node in graph.node if node.op_type == FUSED][-1]
    graph.output.append(graphs.tensor(last.output[0], None))
    opsets = [*model.opset_import, onnx.helper.make_opsetid("com.microsoft", 1)]
    whole = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    return engine.session(whole).run(feeds)[last.output[0]].shape[1]


@pytest.mark.parametrize("index", [0, -1])
@pytest.mark.parametrize("layer", [{}, {"masking": "causal"}, {"masking": "none"}, {"sdpa": True}])
def test_a_classifiers_last_layer_computes_only_the_token_that_is_read(engine, layer, index):
    spelt_out = """m = ReduceMean<axes = [-1]>(hidden)  c = Sub(hidden, m)  t = Tanh(c)
        w = Constant<value = float[1, 1, 1] {3}>()  z = Mul(t, w)"""
    model = classifier(layer, spelt_out, index)
    fused, plain = both(engine, model)
    for length in (1, 9):
        feeds = {**tokens(6, length), "attention_mask": awkward_mask(length)}
        assert_alike(fused, plain, feeds)
    assert tokens_in_last_attention(engine, fused, model, feeds) == 1


@pytest.mark.parametrize(
    "how",
    [
        {"index": 2},
        {"axis": 0},
        {"axis": 2},
        {"also": ["hidden"]},
        {"text": "m = ReduceMean<axes = [1]>(hidden)  z = Sub(hidden, m)"},
        {"text": "z = Softmax<axis = 1>(hidden)"},
        {"text": "g = Constant<value = float {2}>()  z = LayerNormalization<axis = 1>(hidden, g)"},
        {"text": "t = Transpose<perm = [0, 2, 1]>(hidden)  z = MatMul(hidden, t)"},
        {"text": "z = Neg(hidden)  n = Size(hidden)  f = Cast<to = 1>(n)", "also": ["f"]},
    ],
)
def test_every_token_is_computed_if_anything_depends_on_it(engine, how):
    model, feeds = classifier({}, **how), tokens(3, 9)
    fused, plain = both(engine, model)
    assert_alike(fused, plain, feeds)
    assert tokens_in_last_attention(engine, fused, model, feeds) == 9


def with_resized_grid(settings, source="grid", sized="r = Resize<{}>({}, , , sizes)"):
    """The grid is resized to as many rows as the batch has, and a column for each token."""
    model = with_nodes(
        f"""first = Constant<value = int64[2] {{1, 3}}>()  last = Shape(ids)
        sizes = Concat<axis = 0>(first, last)
        scales = Constant<value = float[4] {{1, 1, 1.1, 2}}>()
        total = ReduceSum<keepdims = 0>(hidden)  fed = Mul(grid, total)
        {sized.format(settings, source)}""",
        "r",
    )
    grid = np.random.default_rng(0).normal(size=(1, 3, 5, 7)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(grid, "grid"))
    return model


@pytest.mark.parametrize(
    "settings",
    [
        "cubic_coeff_a = -0.75",
        "cubic_coeff_a = -0.5, exclude_outside = 1",
        'coordinate_transformation_mode = "align_corners"',
        'coordinate_transformation_mode = "asymmetric"',
        'coordinate_transformation_mode = "pytorch_half_pixel"',
    ],
)
def test_a_grid_of_positions_is_resized_by_products_to_any_size(engine, settings):
    model = with_resized_grid(f'mode = "cubic", {settings}')
    fused, plain = both(engine, model)
    assert count(fused_graph(fused, model), "EyeLike") == 2
    for size in [(1, 1), (2, 3), (5, 7), (5, 20), (11, 7), (12, 13)]:
        assert_alike(fused, plain, tokens(*size))


@pytest.mark.parametrize(
    "how",
    [
        {"source": "fed"},
        {"sized": "r = Resize<{}>({}, , scales)"},
        {"sized": "r = Resize<{}, antialias = 1>({}, , , sizes)"},
    ],
)
def test_other_cubic_resizes_stay(engine, how):
    model = with_resized_grid('mode = "cubic"', **how)
    model.opset_import[0].version = 18
    assert count(fused_graph(both(engine, model)[0], model), "EyeLike") == 0


def test_a_grid_with_its_channels_last_is_resized_as_before(engine):
    sized = "wide = Constant<value = int64[4] {{1, 6, 10, 7}}>()  r = Resize<{}>({}, , , wide)"
    model = with_resized_grid('mode = "cubic"', sized=sized)
    assert count(fused_graph(both(engine, model)[0], model), "EyeLike") == 0


def test_a_reshape_follows_an_input_whose_dim_only_shares_a_name(engine):
    text = """groups = Shape(questions)  rest = Constant<value = int64[2] {-1, 32}>()
        target = Concat<axis = 0>(groups, rest)  y = Reshape(hidden, target)"""
    model = with_nodes(text, "y")
    model.graph.input.append(graphs.tensor("questions", ["batch"]))
    assert_alike(*both(engine, model), {**tokens(4, 5), "questions": np.zeros(2, np.float32)})


@pytest.mark.parametrize(
    ("order", "alpha", "shown", "left"),
    [
        ([0, 1], 1.0, ["y"], (0, 0)),
        ([0, 1], 2.0, ["y"], (1, 1)),
        ([1, 0], 1.0, ["y"], (1, 1)),
        ([0, 1], 1.0, ["y", "product"], (1, 1)),
    ],
    ids=["as in GPT-2", "with a factor", "with other rows", "whose result is an output"],
)
def test_reshapes_around_a_gemm_go_only_if_they_undo_each_other(engine, order, alpha, shown, left):
    text = f"""order = Constant<value = int64[2] {{{order[0]}, {order[1]}}}>()
        flat = Constant<value = int64[2] {{-1, 32}}>()  width = Constant<value = int64[1] {{32}}>()
        sizes = Shape(hidden)  rows = Gather(sizes, order)  target = Concat<axis = 0>(rows, width)
        flattened = Reshape(hidden, flat)
        [dense] product = Gemm<alpha = {alpha}>(flattened, matrix, bias)
        y = Reshape(product, target)"""
    model = with_nodes(text, *shown)
    for name, array in decoders.weights(matrix=(32, 32), bias=32).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    fused, plain = both(engine, model)
    graph = fused_graph(fused, model)
    assert (count(graph, "Gemm"), sum(each.output == ["target"] for each in graph.node)) == left
    assert_alike(fused, plain, tokens(2, 5))


def test_a_fused_decoder_keeps_its_state(engine):
    fused, plain = both(engine, decoders.growing())
    assert count(fused_graph(fused, decoders.growing()), FUSED) == 2
    steps, cache = decoders.text_steps(plain), decoders.empty_cache(plain)
    decoders.check(fused.stateful(), plain, steps, cache, 1e-3)


def test_attention_is_fused_inside_branches_that_share_their_names(engine):
    model = encoder([{}])
    top = model.graph
    branch = onnx.helper.make_graph(top.node, "branch", [], top.output)
    del top.node[:]
    top.node.append(graphs.node("If", ["go"], ["hidden"], then_branch=branch, else_branch=branch))
    top.input.append(graphs.tensor("go", [], bool))
    fused, plain = both(engine, model)
    assert count(fused_graph(fused, model), FUSED) == 2
    for go in (True, False):
        feeds = {**tokens(4, 9), "attention_mask": awkward_mask(9)[:4], "go": np.array(go)}
        assert_alike(fused, plain, feeds)


def test_dims_bindings_and_scratchpads(engine):
    fused, plain = both(engine, encoder(), dims={"batch": 2})
    assert (fused.inputs, fused.outputs) == (plain.inputs, plain.outputs)
    assert fused._model.inferred.predict((("attention_mask", (2, 7)), ("ids", (2, 7)))) == {
        "hidden": (2, 7, 32)
    }
    assert_alike(fused.scratchpad(), plain, tokens(2, 7))
    with pytest.raises(ortkit.OptionsError, match="no dim 'rows'"):
        engine.session(encoder(), fuse=True, dims={"rows": 2})


@pytest.mark.parametrize("layer", [{}, {"sdpa": True}, {"masking": "fill"}], ids=str)
def test_a_pool_pads_and_merges_requests(engine, layer):
    model = encoder([layer, layer])
    batching = ortkit.Batching(max_batch=4, max_delay_ms=50, pad={"tokens": 0})
    requests = [tokens(1, length) for length in (5, 6, 7, 8) * 6]
    plain = engine.session(model)
    with engine.pool(model, fuse=True, pool_size=2, batching=batching) as pool:
        assert pool.options.fuse
        for feeds, found in zip(requests, pool.map(requests), strict=True):
            np.testing.assert_allclose(found["hidden"], plain.run(feeds)["hidden"], atol=2e-5)
        assert pool.stats().padded_cells
        assert pool.stats().solo_reason is None


def test_a_pool_pads_a_classifier_that_computes_only_its_first_token(engine):
    model, requests = classifier({}), [tokens(1, length) for length in (5, 6, 7, 8) * 6]
    batching = ortkit.Batching(max_batch=4, max_delay_ms=50, pad={"tokens": 0})
    plain = engine.session(model)
    with engine.pool(model, fuse=True, pool_size=2, batching=batching) as pool:
        for feeds, found in zip(requests, pool.map(requests), strict=True):
            np.testing.assert_allclose(found["y"], plain.run(feeds)["y"], atol=2e-5)
        assert pool.stats().padded_cells


def test_the_drop_in_session_is_fused(engine, tmp_path):
    settings = runtime.load().SessionOptions()
    settings.optimized_model_filepath = str(tmp_path / "ran.onnx")
    settings.log_severity_level = 3
    options = ortkit.Options(fuse=True)
    session = compat.InferenceSession(encoder().SerializeToString(), settings, options=options)
    assert count(onnx.load(tmp_path / "ran.onnx").graph, FUSED) == 2
    expected = engine.session(encoder()).run(tokens())["hidden"]
    np.testing.assert_allclose(session.run(None, tokens())[0], expected, atol=2e-5)
    with pytest.warns(RuntimeWarning, match="is not fused: the model has no"):
        compat.InferenceSession(graphs.double().SerializeToString(), options=options)


def test_the_drop_in_session_keeps_a_scale_that_its_settings_replace():
    proto, onnxruntime = encoder(), runtime.load()
    name = next(node.input[1] for node in proto.graph.node if node.op_type == "Div")
    settings, weight = onnxruntime.SessionOptions(), np.array(9, np.float32)
    settings.add_initializer(name, value := onnxruntime.OrtValue.ortvalue_from_numpy(weight))
    data, options = proto.SerializeToString(), ortkit.Options(fuse=True)
    with pytest.warns(RuntimeWarning, match="not fused: the sess_options may replace"):
        session = compat.InferenceSession(data, settings, options=options)
    plain = runtime.session_class()(data, settings)
    np.testing.assert_array_equal(session.run(None, tokens())[0], plain.run(None, tokens())[0])
    del value


def test_a_scale_that_can_be_fed_stays_so(engine):
    model = encoder()
    name = next(node for node in model.graph.node if node.op_type == "Div").input[1]
    model.graph.input.append(graphs.tensor(name, []))
    fused, plain = both(engine, model)
    assert count(fused_graph(fused, model), FUSED) == 1
    assert_alike(fused, plain, {**tokens(), name: np.array(9, np.float32)})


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


def test_a_model_without_attention_loads_under_a_named_provider(engine):
    session = engine.session(graphs.double(), provider="cpu", fuse=True)
    assert_unfused(session, "no float32 attention")
    assert session.run({"x": np.ones((1, 4), np.float32)})["y"].tolist() == [[2] * 4]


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


def test_a_custom_operators_shapes_let_the_attention_after_it_be_fused():
    model = encoder([{}])
    norm = next(each for each in model.graph.node if each.op_type == "LayerNormalization")
    norm.CopyFrom(graphs.node("Mine", norm.input[:1], norm.output, domain="mine"))
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    mine = ortkit.Operator("mine", "Mine", lambda ctx: ctx.set_output_shape(0, ctx.input_shape(0)))
    target = Target(runtime.CPU_RUNTIME_NAME, None, None)
    with pytest.raises(fusion.NotFusedError, match="no float32 attention"):
        fusion.find(locate(model), target, Checks(), Operators())
    found = fusion.find(locate(model), target, Checks(), Operators([mine]))
    assert count(onnx.load_model_from_string(found.data).graph, FUSED) == 1


def test_python_kernels_are_left_alone():
    model = operators.model([operators.custom("Mine", ["x"], ["y"])])
    mine = operators.operator(lambda inputs, outputs, _: np.copyto(outputs[0], inputs[0]))
    assert_unfused(ortkit.Engine(operators=[mine]).session(model, fuse=True), "into pieces")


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


@pytest.mark.download
def test_minilm(engine, hub_model):
    path = hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    fused, plain = both(engine, path)
    assert count(fused_graph(fused, path), FUSED) == 6
    assert (fused.inputs, fused.outputs) == (plain.inputs, plain.outputs)
    for length in (1, 16, 100):
        ids = np.random.default_rng(0).integers(0, 30522, (6, length), np.int64)
        feeds = {"input_ids": ids, "token_type_ids": ids % 2}
        assert_alike(fused, plain, {**feeds, "attention_mask": awkward_mask(length)})


@pytest.mark.download
def test_minilm_in_int8_is_left_alone(engine, hub_model):
    path = hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    assert_unfused(engine.session(path, fuse=True), "quantises its activations")
