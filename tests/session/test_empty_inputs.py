"""Empty inputs that kill the bare runtime. Each test runs in a child, so a death only fails it."""

from isolation import PRELUDE, run_isolated

MODELS = (
    PRELUDE
    + """
import onnx, onnx.parser, pathlib, tempfile
ones = lambda *shape: np.ones(shape, np.float32)
def build(text, gates=4, width=5):
    header = '<ir_version: 9, opset_import: ["" : 18, "my" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(header + text.replace("SIZE", f"hidden_size={width}"))
    weights = {"W": ones(1, width * gates, 2), "R": ones(1, width * gates, width)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model
def graph(nodes, inputs="float[t, b, 2] x", **keywords):
    return build(f"g ({inputs}) => (float[?, ?, ?, ?] y) {{ {nodes} }}", **keywords)
LSTM, EMPTY, FULL = "y = LSTM<SIZE>(x, W, R)", {"x": ones(3, 0, 2)}, {"x": ones(3, 2, 2)}
def branches(condition):
    return f'''y = If({condition})<
        then_branch = a () => (float[?, ?, ?, ?] p) {{ p = LSTM<SIZE>(x, W, R) }},
        else_branch = b () => (float[?, ?, ?, ?] q) {{
            axis = Constant<value_ints=[1]>() q = Unsqueeze(x, axis) }}>'''
def assert_refused(call, *arguments):
    try:
        call(*arguments)
    except ortkit.InputError as error:
        assert "Input 'x' " in str(error) and "empty" in str(error), error
    else:
        raise AssertionError("not refused")
def check(model, empty=EMPTY, full=FULL, engine=engine, ways=routes.ALL):
    session = engine.session(model, provider="cpu")
    for route in ways:
        assert_refused(route, session, empty)
        assert route(session, full)["y"].size
    with engine.pool(model, provider="cpu") as pool:
        assert_refused(pool.run, empty)
        assert pool.run(full)["y"].size
"""
)


def test_every_route_refuses_them_however_they_reach_the_operator():
    run_isolated(
        """
        check(graph(LSTM))
        for shape in ((3, 0, 2), (0, 2, 2)):
            check(graph("y = GRU<SIZE>(x, W, R)", gates=3), {"x": ones(*shape)})
        after = " y = LSTM<SIZE>(a, W, R)"
        check(graph("r = Relu(x) a = Transpose<perm=[1, 0, 2]>(r)" + after), {"x": ones(0, 3, 2)})
        check(graph("s = Shape(x) a = ConstantOfShape(s)" + after))
        check(graph("a = Concat<axis=0>(x, x)" + after))
        check(graph("s = SequenceConstruct(x) a = ConcatFromSequence<axis=0>(s)" + after))
        check(graph(LSTM, "float[] x"))
        listed = graph("a = ConcatFromSequence<axis=0>(x)" + after, "seq(float[t, b, 2]) x")
        check(listed, {"x": [EMPTY["x"]]}, {"x": [FULL["x"]]}, ways=routes.UNBOUND)
        check(build('''g (float[t, b, 2] x) => (float[?, ?, ?, ?] y) { y = my.Layer(x, W, R) }
            <domain: "my", opset_import: ["" : 18]>
            Layer (a, w, r) => (b) { b = LSTM<SIZE>(a, w, r) }'''))
        check(graph('''two = Constant<value_int=2>() y = Loop(two, , x)<body =
            b (int64 i, bool go, float[?, ?, 2] a)
            => (bool on, float[?, ?, 2] next, float[?, ?, ?] h)
            { on = Identity(go) next = Relu(a) all, h = LSTM<SIZE>(a, W, R) }>
            '''.replace("y = Loop", "last, y = Loop")))

        same = ortkit.Operator("my", "Same",
            lambda ctx: ctx.set_output_shape(0, ctx.input_shape(0)),
            kernel=lambda inputs, outputs, _: np.copyto(outputs[0], inputs[0]))
        with_kernel = ortkit.Engine(operators=[same])
        check(graph("a = my.Same(x)" + after), engine=with_kernel)
        check(graph("a = LSTM<SIZE>(x, W, R) y = my.Same(a)"), engine=with_kernel)
        """,
        MODELS,
    )


def test_a_branch_that_is_not_taken_refuses_nothing():
    run_isolated(
        """
        sized = graph("n = Size(x) some = Cast<to=9>(n)" + branches("some"))
        assert engine.session(sized, provider="cpu").run(EMPTY)["y"].shape == (3, 1, 0, 2)

        flagged = graph(branches("flag"), "float[t, b, 2] x, bool flag")
        session, flag = engine.session(flagged, provider="cpu"), np.array(False)
        feeds = {**EMPTY, "flag": flag}
        binding, pad = session.bind(feeds), session.scratchpad()
        calls = [binding.run, lambda: pad.run(feeds), lambda: session.run(feeds)]
        for call in calls * 3:
            call()
        flag[...] = True
        for call in calls:
            assert_refused(call)
        """,
        MODELS,
    )


def test_the_graph_is_read_only_for_an_empty_feed_and_once_for_all_lengths():
    run_isolated(
        """
        cached = graph("a = Concat<axis=0>(past, x) y = LSTM<SIZE>(a, W, R)",
            "float[t, b, 2] x, float[p, b, 2] past")
        session = engine.session(cached, provider="cpu")
        session.run({**FULL, "past": FULL["x"]})
        assert "ortkit.analysis" not in sys.modules

        from unittest import mock
        from ortkit.analysis import emptiness
        with mock.patch.object(emptiness, "infer", wraps=emptiness.infer) as infer:
            for length in range(1, 9):
                y = session.run({"x": ones(length, 2, 2), "past": ones(0, 2, 2)})["y"]
                assert y.shape == (length, 1, 2, 5)
        assert infer.call_count == 1
        """,
        MODELS,
    )


def test_the_guard_does_not_need_the_file_or_the_weights():
    run_isolated(
        """
        import onnxruntime
        large = graph(LSTM, width=300)
        check(large)
        with tempfile.TemporaryDirectory() as folder:
            path = graphs.save(large, pathlib.Path(folder, "model.onnx"))
            session = engine.session(path, provider="cpu")
            settings = onnxruntime.SessionOptions()
            settings.optimized_model_filepath = str(path.with_suffix(".ort"))
            onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
            check(path.with_suffix(".ort"))
        assert_refused(session.run, EMPTY)
        assert session.run({"x": ones(0, 2, 2)})["y"].size == 0  # which the runtime survives
        """,
        MODELS,
    )


def test_operators_other_than_recurrent_ones():
    run_isolated(
        """
        def refuses(nodes, *shapes):
            feeds = dict(zip("xkv", [ones(*shape) for shape in shapes]))
            inputs = ", ".join(f"float[] {name}" for name in feeds)
            model = build(f"g ({inputs}) => (float[] y) {{ {nodes} }}")
            assert_refused(engine.session(model, provider="cpu").run, feeds)
        refuses("y = Unique<axis=0>(x)", (3, 0))
        refuses("y = ConvTranspose(x, k)", (1, 1, 0, 4, 5), (1, 2, 3, 3, 3))
        refuses("y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, v)", *[(3, 5, 0)] * 3)
        """,
        MODELS,
    )
