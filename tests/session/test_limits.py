import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

import graphs
import ortkit
import routes
from plugins import plugin

WEIGHTS = {
    "words": np.ones((50, 4), np.float32),
    "places": np.ones((12, 4), np.float32),
    "counting": np.arange(12, dtype=np.int64)[None],
    "row": np.ones(4, np.float32),
    **{f"c{n}": np.int64(n) for n in range(3)},
    **{f"v{n}": np.int64([n]) for n in range(3)},
}
LENGTH = "shape = Shape(ids) ends = Gather(shape, v1) n = Gather(shape, c1)"
ADDED = "p = Gather(places, at) w = Gather(words, ids) y = Add(w, p)"
ENCODERS = {
    "sliced": (f"{LENGTH} at = Slice(counting, v0, ends, v1) {ADDED}", 12),
    "expanded": (
        f"{LENGTH} cut = Slice(counting, v0, ends, v1) at = Expand(cut, shape) {ADDED}",
        12,
    ),
    "counted": (f"{LENGTH} at = Range(c0, n, c1) {ADDED}", 12),
    "shifted": (f"{LENGTH} r = Range(c0, n, c1) at = Add(r, c2) {ADDED}", 10),
    "summed": (f"s = CumSum(ids, c1) k = Mul(s, ids) at = Add(k, c1) {ADDED}", 10),
    "unpadded": (
        f"""is = Equal(ids, c0) real = Not(is) m = Cast<to=7>(real)
        s = CumSum(m, c1) k = Mul(s, m) at = Add(k, c1) {ADDED}""",
        10,
    ),
    "fused": (
        """narrow = Cast<to=6>(ids)
        y, m = com.microsoft.EmbedLayerNormalization(narrow, , words, places, , row, row)""",
        12,
    ),
}
ENCODERS["in a branch"] = (
    f"""size = Size(ids) go = Cast<to=9>(size) z = If(go)<
    then_branch = a () => (float[?, ?, 4] y) {{ {ENCODERS["counted"][0]} }},
    else_branch = b () => (float[?, ?, 4] q) {{ q = Gather(words, ids) }}> out = Identity(z)""",
    12,
)

SAME = ortkit.Operator(
    "my",
    "Same",
    lambda ctx: ctx.set_output_shape(0, ctx.input_shape(0)),
    kernel=lambda inputs, outputs, _: np.copyto(outputs[0], inputs[0]),
)


def build(nodes, inputs="int64[b, t] ids"):
    result = "out" if "out =" in nodes else "y"
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1, "my" : 1]>
        g ({inputs}) => (float[] {result}) {{ {nodes} }}"""
    )
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in WEIGHTS.items())
    return model


def ids(length, value=1):
    return {"ids": np.full((2, length), value, np.int64)}


@pytest.mark.parametrize(("nodes", "limit"), ENCODERS.values(), ids=ENCODERS)
def test_a_length_beyond_the_positions_names_the_longest_that_runs(engine, nodes, limit):
    session = engine.session(build(nodes), provider="cpu")
    for route in routes.ALL:
        with pytest.raises(ortkit.LimitError, match=rf"'ids' has length 20 on axis 1.* {limit}\."):
            route(session, ids(20))
        route(session, ids(limit))
    with pytest.raises(ortkit.LimitError):
        session.run(ids(limit + 1))
    with pytest.raises(ortkit.LimitError, match=r"'ids' holds 50, .* below 50"):
        session.run({"ids": np.int64([[1, 50]])})


@pytest.mark.parametrize("name", [name for name in ENCODERS if name != "in a branch"])
def test_a_length_is_refused_before_the_run_on_the_cpu_too(engine, name):
    nodes, limit = ENCODERS[name]
    session = engine.session(build(nodes), provider="cpu")
    for route in routes.ALL:
        with pytest.raises(ortkit.LimitError, match=rf"at most {limit}\.") as caught:
            route(session, ids(limit + 1))
        assert caught.value.__cause__ is None  # so no run failed


def test_inputs_that_disagree_do_not_make_a_harmless_slice_a_limit(engine):
    nodes = f"""{LENGTH} p = Slice(places, v0, ends) s = ReduceSum<keepdims=0>(p)
        a = Add(x, s) y = Add(a, z)"""
    session = engine.session(build(nodes, "int64[b, t] ids, float[n] x, float[m] z"))
    feeds = ids(20) | {"x": np.ones(2, np.float32)}
    with pytest.raises(ortkit.RunError):
        session.run(feeds | {"z": np.ones(3, np.float32)})
    assert session.run(feeds | {"z": np.ones(2, np.float32)})["y"].tolist() == [50, 50]


def test_a_cache_counts_towards_the_length(engine):
    nodes = f"""{LENGTH} sizes = Shape(past) start = Gather(sizes, c0) stop = Add(start, n)
        at = Range(start, stop, c1) {ADDED}"""
    session = engine.session(build(nodes, "int64[b, t] ids, float[p] past"), provider="cpu")
    with pytest.raises(ortkit.LimitError, match=r"length 5 .* 9 of input 'past' .* most 3, .* 12"):
        session.run(ids(5) | {"past": np.ones(9, np.float32)})


def test_a_pool_gives_it_to_the_one_request(engine):
    with engine.pool(build(ENCODERS["sliced"][0]), batching=ortkit.Batching()) as pool:
        good, long, large = (pool.submit(each) for each in (ids(4), ids(13), ids(4, 50)))
        assert good.result()["y"].shape == (2, 4, 4)
        for error in (long.exception(), large.exception()):
            assert type(error) is ortkit.LimitError
            assert isinstance(error, ortkit.RunError)
            assert isinstance(error, ortkit.InputError)


def test_it_is_named_across_python_kernels():
    engine = ortkit.Engine(operators=[SAME])
    nodes = f"""{LENGTH} e = Gather(words, ids) w = my.Same(e)
        p = Slice(places, v0, ends) y = Add(w, p)"""
    session = engine.session(build(nodes), provider="cpu")
    for feeds, message in ((ids(20), "'ids' has length 20"), (ids(2, -51), "'ids' holds -51")):
        with pytest.raises(ortkit.LimitError, match=message):
            session.run(feeds)


def test_ids_that_only_partly_reach_a_table_are_named_when_the_runtime_refuses_them(engine):
    session = engine.session(build("i = Slice(ids, v0, v1, v1) y = Gather(words, i)"))
    session.run({"ids": np.int64([[1, 99]])})
    with pytest.raises(ortkit.LimitError, match="'ids' holds 70"):
        session.run({"ids": np.int64([[70, 99]])})


@pytest.mark.parametrize(
    "harmless",
    [
        f"{LENGTH} p = Slice(places, v0, ends)",
        f"{LENGTH} r = Range(c0, n, c1) at = Min(r, c2) p = Gather(places, at)",
        "at = Clip(ids, c0, c2) p = Gather(places, at)",
    ],
)
def test_no_limit_is_blamed_for_another_fault(engine, harmless):
    nodes = f"{harmless} s = ReduceSum<keepdims=0>(p) r2 = Reshape(x, v2) y = Add(r2, s)"
    session = engine.session(build(nodes, "int64[b, t] ids, float[n] x"), provider="cpu")
    session.run(ids(20, 99) | {"x": np.ones(2, np.float32)})
    with pytest.raises(ortkit.RunError, match="be reshaped") as caught:
        session.run(ids(20, 99) | {"x": np.ones(3, np.float32)})
    assert not isinstance(caught.value, ortkit.InputError)


@pytest.fixture(params=["test", pytest.param("webgpu", marks=pytest.mark.webgpu)])
def load_off_the_cpu(request):
    if request.param == "test" and (
        "AzureExecutionProvider" not in onnxruntime.get_available_providers()
    ):
        pytest.skip("this wheel has no second provider that needs no hardware")
    with ortkit.Engine({"test": plugin(runtime_name="AzureExecutionProvider")}) as engine:
        yield lambda model: engine.session(model, provider=request.param)


@pytest.mark.filterwarnings("ignore:.*supports none of the nodes")
@pytest.mark.parametrize("name", ["counted", "shifted", "summed", "unpadded", "fused"])
def test_other_providers_never_see_a_position_beyond_its_table(load_off_the_cpu, name):
    nodes, limit = ENCODERS[name]
    session = load_off_the_cpu(build(nodes))
    for route in routes.ALL:
        route(session, ids(limit))
        with pytest.raises(ortkit.LimitError, match=rf"at most {limit}\.") as caught:
            route(session, ids(limit + 1))
        assert caught.value.__cause__ is None  # so no run failed
    if name in ("summed", "unpadded"):  # padding takes no position
        session.run({"ids": np.pad(ids(limit)["ids"], [(0, 0), (0, 9)])})


@pytest.mark.filterwarnings("ignore:.*supports none of the nodes")
def test_other_providers_never_see_an_id_beyond_its_table(load_off_the_cpu):
    model = graphs.lookup()
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    session, x = load_off_the_cpu(model), np.int32([-3, 2])
    binding, pad = session.bind({"x": x}), session.scratchpad()
    calls = [binding.run, lambda: pad.run({"x": x})]
    calls += [lambda route=route: route(session, {"x": x}) for route in routes.ALL]
    for call in calls * 3:
        call()
    assert session.run({"x": x})["y"].tolist() == [5, 7]
    for x[1] in (3, -4):
        for call in calls:
            with pytest.raises(ortkit.LimitError, match=f"'x' holds {x[1]}") as caught:
                call()
            assert caught.value.__cause__ is None  # so no run failed


@pytest.mark.webgpu
@pytest.mark.parametrize("capture", [False, True, "all"])
def test_ids_that_are_on_the_device_are_checked_too(engine, capture):
    session = engine.session(graphs.lookup(), provider="webgpu", capture_graph=capture)
    x = session.device.from_host(np.int64([0, 2]))
    binding = session.bind({"x": x})
    calls = [binding.run, *(lambda route=route: route(session, {"x": x}) for route in routes.ALL)]
    for call in calls * 2:
        call()
    x.copy_from(np.int64([0, 3]))
    for call in calls:
        with pytest.raises(ortkit.LimitError, match="'x' holds 3"):
            call()


def test_positions_that_are_fed_are_refused_before_the_run(engine):
    model = build(f"at = Identity(position_ids) {ADDED}", "int64[b, t] ids, int64[t] position_ids")
    session = engine.session(model, provider="cpu")
    session.run(ids(20) | {"position_ids": np.arange(20, dtype=np.int64) % 12})
    with pytest.raises(ortkit.LimitError, match="'position_ids' holds 19") as caught:
        session.run(ids(20) | {"position_ids": np.arange(20, dtype=np.int64)})
    assert caught.value.__cause__ is None  # so no run failed


@pytest.mark.download
@pytest.mark.parametrize("fuse", [False, True])
def test_minilm(engine, hub_model, fuse):
    path = hub_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    session = engine.session(path if fuse else path.read_bytes(), provider="cpu", fuse=fuse)
    feeds = {name: np.ones((1, 600), np.int64) for name in session.inputs}
    with pytest.raises(ortkit.LimitError, match=r"'input_ids' has length 600 .* at most 512\."):
        session.run(feeds)
    feeds = {name: array[:, :8] for name, array in feeds.items()}
    with pytest.raises(ortkit.LimitError, match=r"'token_type_ids' holds 2, .* below 2"):
        session.run(feeds | {"token_type_ids": feeds["input_ids"] * 2})
