"""Values that kill the bare runtime. Each test runs in a child, so a death only fails it."""

import numpy as np
import onnx.parser
import pytest

import graphs
import ortkit
import routes
from isolation import PRELUDE, run_isolated
from ortkit.model import flow
from ortkit.model.guards import refusal_in
from ortkit.model.source import locate
from ortkit.model.survey import survey
from ortkit.rewrite.guarded import find_guarded
from ortkit.runtime.fatal import Checks

MODELS = (
    PRELUDE
    + """
import contextlib, onnx, onnx.parser, pathlib, tempfile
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
def assert_limit(call, *arguments, saying):
    try:
        call(*arguments)
    except ortkit.LimitError as error:
        assert all(word in str(error) for word in saying), error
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


def test_a_value_that_becomes_empty_inside_the_model_at_any_opset():
    run_isolated(
        """
        for opset, rank in ((9, "[t, b, 2]"), (11, "[]"), (18, "[]"), (18, "[t, b, 2]")):
            for op_type, gates in (("LSTM", 4), ("GRU", 3)):
                nodes = f"kept = Compress<axis=1>(x, keep) [reader] y = {op_type}<SIZE>(kept, W, R)"
                model = graph(nodes, f"float{rank} x, bool[b] keep", gates=gates)
                model.opset_import[0].version = opset
                session = engine.session(model, provider="cpu")
                none, one = ({**FULL, "keep": np.array([False, kept])} for kept in (False, True))
                for route in routes.ALL:
                    assert_limit(route, session, none, saying=[f"'reader' ({op_type})", "'kept'"])
                    assert route(session, one)["y"].shape == (3, 1, 1, 5)
                if rank == "[]":  # the guard must not make a value of the wrong rank fit
                    refused(session.run, {**one, "x": ones(3, 2, 2, 4)})
        """,
        MODELS,
    )


def test_sizes_that_a_model_wrongly_declares_neither_break_nor_remove_a_guard():
    run_isolated(
        """
        model = graph('''shape = Constant<value_ints=[3, -1, 2]>()
            a = Reshape(x, shape) y = LSTM<SIZE>(a, W, R)''')
        model.graph.value_info.append(graphs.tensor("a", [3, 1, 2]))
        check(model, ways=[routes.run])
        """,
        MODELS,
    )


def test_the_least_integer_is_not_divided_by_minus_one():
    run_isolated(
        """
        forms = {
            "y = OP(a, b) }": 7,
            '''go = Constant<value = bool {1}>() y = If(go)<
                then_branch = t () => (T[] p) { p = OP(a, b) },
                else_branch = e () => (T[] q) { q = Identity(a) }> }''': 13,
            'y = my.F(a, b) } <domain: "my", opset_import: ["" : 18]> F (p, q) => (r) '
            "{ r = OP(p, q) }": 18,
        }
        for form, opset in forms.items():
            for dtype, op_type in ((np.int64, "Div"), (np.int32, "Div"), (np.int64, "Mod")):
                text = ("g (T[n] a, T[m] b) => (T[] y) { " + form).replace("OP", op_type)
                model = build(text.replace("T[", np.dtype(dtype).name + "["))
                model.opset_import[0].version = max(opset, 10 * (op_type == "Mod"))
                session, least = engine.session(model, provider="cpu"), np.iinfo(dtype).min
                run = lambda a, b: session.run({"a": dtype(a), "b": dtype(b)})["y"].tolist()
                expected = [least // 2, -6] if op_type == "Div" else [0, 0]
                assert run([least, 6], [2, -1]) == expected
                assert run([], [-1]) == []
                refused(run, [5], [0])
                if op_type == "Div":
                    assert_limit(run, [least, 6], [-1], saying=["(Div)", str(least), "-1"])
                else:  # which the newest runtimes compute
                    with contextlib.suppress(ortkit.LimitError):
                        assert run([least, 6], [-1]) == [0, 0]
        """,
        MODELS,
    )


def test_a_state_and_a_batching_pool_go_on_after_a_refusal():
    run_isolated(
        """
        model = build('''g (float[t, b, 2] x, bool[t] keep, float[1, b, 5] h_in)
            => (float[?, 1, b, 5] y, float[1, b, 5] h_out) {
            speech = Compress<axis=0>(x, keep) y, h_out = GRU<SIZE>(speech, W, R, , , h_in) }
            ''', gates=3)
        session = engine.session(model, provider="cpu")
        speech, silence = ({**FULL, "keep": np.full(3, kept)} for kept in (True, False))
        state, other = (session.stateful(links={"h_out": "h_in"}) for _ in range(2))
        for _ in range(3):
            assert_limit(state.run, silence, saying=["GRU"])
            assert (state.run(speech)["y"] == other.run(speech)["y"]).all()

        from pools import largest_batch, together
        model = build("g (int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }")
        pool = engine.pool(model, provider="cpu", pool_size=1, batching=ortkit.Batching())
        good, bad = ({"a": np.int64([a]), "b": np.int64([-1])} for a in (6, -2**63))
        first, failed = together(pool, [good, bad])
        assert first.result()["y"] == -6 and type(failed.exception()) is ortkit.LimitError
        together(pool, [good] * 3)
        assert largest_batch(pool) == 3
        """,
        MODELS,
    )


def test_the_drop_in_class_and_external_weights():
    run_isolated(
        """
        import onnxruntime
        from ortkit.compat import InferenceSession
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "model.onnx")
            onnx.save(graph(LSTM, width=40), path, save_as_external_data=True, location="w")
            check(path)
            expected = onnxruntime.InferenceSession(path).run(None, FULL)[0]
            settings = onnxruntime.SessionOptions()
            settings.log_severity_level = 4
            whole = onnx.load(path).SerializeToString()
            for model in (path, whole):
                for options in (None, ortkit.Options(provider="cpu")):
                    session = InferenceSession(model, settings, options=options)
                    for _ in range(2):
                        assert (session.run(None, FULL)[0] == expected).all()
                        assert_limit(session.run, None, EMPTY, saying=["LSTM"])
                        session.set_providers(["CPUExecutionProvider"])
                    assert session._model_bytes is (whole if model is whole else None)
            binding = session.io_binding()
            binding.bind_cpu_input("x", EMPTY["x"])
            binding.bind_output("y")
            assert_limit(session.run_with_iobinding, binding, saying=["LSTM"])
        """,
        MODELS,
    )


def test_a_model_that_needs_no_guard_does_not_import_onnx(tmp_path):
    model = parsed(
        """(float[n, 4] x, int64[n] ids) => (float[n, 4] y, int64[n] z)
        <int64 two = {2}, float[2, 4] table = {1, 2, 3, 4, 5, 6, 7, 8}> {
        e = Gather(table, ids) s = Add(x, e) y = Div(x, s) z = Div(ids, two) }"""
    )
    run_isolated(
        f"""
        from ortkit.compat import InferenceSession
        path = {str(graphs.save(model, tmp_path / "model.onnx"))!r}
        feeds = {{"x": np.ones((600, 4), np.float32), "ids": np.ones(600, np.int64)}}
        ortkit.Engine().session(path, provider="cpu").run(feeds)
        InferenceSession(path).run(None, feeds)
        assert "onnx" not in sys.modules
        """,
        "import sys, numpy as np, ortkit\n",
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
            from ortkit.compat import InferenceSession
            drop_in = InferenceSession(path.with_suffix(".ort"))
            assert_refused(drop_in.run, None, EMPTY)
            assert_refused(lambda: drop_in.run(output_names=None, input_feed=EMPTY))
            assert drop_in.run(None, FULL)[0].size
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
        model = build("g (float[1, n, 1] x, int64 size) => (float[] y) <int64 step = {8}> "
            "{ y = STFT(x, step, , size) }")
        run = engine.session(model, provider="cpu").run
        assert run({"x": ones(1, 64, 1), "size": np.array(16, "q")})["y"].size
        no_size = {"x": ones(1, 64, 1), "size": np.array(0, "q")}
        assert_limit(run, no_size, saying=["STFT", "from 1"])
        """,
        MODELS,
    )


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {text}')


def guards_of(model, checks, dims=None):
    source = locate(model)
    guarded = find_guarded(source, survey(source, checks), checks, dims or {})
    nodes = flow.model_nodes(onnx.load_model_from_string(guarded.data))
    return [message for node in nodes if (message := refusal_in(node.name))]


def test_layers_share_one_guard_and_fixed_dims_need_none():
    model = parsed(
        """(float[t, b, 2] x, float[1, 8, 2] W, float[1, 8, 2] R) => (float[] y)
        <int64[1] one = {1}> { a = LSTM<hidden_size=2>(x, W, R) s = Squeeze(a, one)
        y = LSTM<hidden_size=2>(s, W, R) }"""
    )
    assert len(guards_of(model, Checks())) == 1
    assert guards_of(model, Checks(), {"b": 3}) == []


def test_a_model_that_does_not_load_with_guards_runs_without_and_says_so(engine, monkeypatch):
    monkeypatch.setattr("ortkit.rewrite.guards.insertion.with_guards", lambda *_: b"damaged")
    model = parsed("(int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }")
    with pytest.warns(RuntimeWarning, match="runs without the guards"):
        session = engine.session(model, provider="cpu")
    assert session.run({"a": np.int64([6]), "b": np.int64([2])})["y"] == 3


def lookup(nodes):
    return parsed(
        """(float[n] x, float[n, 4] scores) => (float[] y) <int64 zero = {0}, int64 three = {3},
        int64 four = {4}, int64[1] last = {-1}, float[4] table = {1, 2, 3, 4}>
        { whole = Cast<to=7>(x) NODES }""".replace("NODES", nodes)
    )


@pytest.mark.parametrize(
    ("nodes", "count"),
    [
        ("i = Identity(whole)", 1),
        ("i = Clip(whole, zero, three)", 0),
        ("i = Clip(whole, zero, four)", 1),
        ("i = Mod(whole, four)", 0),
        ("i = ArgMax<axis=1>(scores)", 0),
        ("m = ArgMax<axis=1>(scores) i = Add(m, three)", 1),
        ("i = ArgMax<axis=0>(scores)", 1),
        ("b = Greater(whole, zero) i = Where(b, zero, three)", 0),
    ],
)
def test_an_index_is_guarded_unless_it_is_proved_to_be_in_range(nodes, count):
    model = lookup(f"{nodes} y = Gather(table, i)")
    assert len(guards_of(model, Checks(indices=True))) == count
    assert guards_of(model, Checks()) == []  # the CPU refuses it itself


@pytest.mark.webgpu
@pytest.mark.parametrize("capture", [False, "all"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(table, whole)",
        "y = GatherElements(table, whole)",
        "i = Unsqueeze(whole, last) y = GatherND(table, i)",
        "y = Gather<axis=1>(scores, whole)",
        "i = Unsqueeze(whole, last) y = ScatterND(table, i, x)",
        """size = Size(x) go = Cast<to=9>(size) y = If(go)<
        then_branch = a () => (float[] p) { i = Cast<to=7>(x) p = Gather(table, i) },
        else_branch = b () => (float[] q) { q = Identity(x) }>""",
        """size = Size(x) go = Cast<to=9>(size) i = Cast<to=6>(x) y = If(go)<
        then_branch = a () => (float[] p) { p = Gather(table, i) },
        else_branch = b () => (float[] q) { q = Identity(x) }>""",
    ],
)
def test_a_computed_index_is_refused_on_a_gpu_as_on_the_cpu(engine, nodes, capture):
    session = engine.session(lookup(nodes), provider="webgpu", capture_graph=capture)
    assert ("check that says" in session.unapplied.get("capture_graph", "")) == bool(capture)
    good = {"x": np.float32([3, -4]), "scores": np.float32([[5, 6, 7, 8]] * 2)}
    expected = engine.session(lookup(nodes), provider="cpu").run(good)["y"]
    for route in routes.ALL:
        np.testing.assert_array_equal(route(session, good)["y"], expected)
        for beyond in (4, -5):
            with pytest.raises(ortkit.LimitError, match="index beyond its table"):
                route(session, good | {"x": np.float32([0, beyond])})


@pytest.mark.webgpu
@pytest.mark.parametrize("step", ["Identity", "Cast<to=7>"])
def test_an_index_from_outside_a_branch_is_guarded(engine, step):
    nodes = """size = Size(x) go = Cast<to=9>(size) y = If(go)<
        then_branch = a () => (float[] p) { i = STEP(whole) p = Gather(table, i) },
        else_branch = b () => (float[] q) { q = Identity(x) }>"""
    session = engine.session(lookup(nodes.replace("STEP", step)), provider="webgpu")
    for index in range(4):
        feeds = {"x": np.float32([index]), "scores": np.ones((1, 4), np.float32)}
        assert session.run(feeds)["y"] == index + 1
    with pytest.raises(ortkit.LimitError, match="index beyond its table"):
        session.run(feeds | {"x": np.float32([4])})
