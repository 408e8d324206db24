"""Which nodes go to a provider's SDK, to its chain and to the CPU."""

import itertools
import random

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.parser import parse_model

import graphs
import operators
import ortkit
import ortkit_openvino
import routes
from graphs import node, tensor
from ortkit.model import reading
from ortkit.model.cutting import Cut
from ortkit.plugin import hookimpl
from plugins import plugin
from sdks import Sdk

X = np.float32([[1, -2, 3, -4], [0, 5, -6, 7]])


def parsed(text):
    return parse_model(f'<ir_version: 9, opset_import: ["" : 17, "own" : 1]> {text}')


CHAIN = parsed("""g (float[n, 4] x) => (float[n, 4] y) {
    a = Neg(x)  b = Abs(a)  c = Add(b, x)  d = Abs(x)  y = Mul(c, d)
}""")
CHAIN_Y = (abs(X) + X) * abs(X)


def load(proto, sdk, others=None, **options):
    engine = ortkit.Engine({"sdk": sdk, **(others or {})}, operators=[operators.MIX])
    return engine.session(proto, provider="sdk", **options)


@pytest.mark.parametrize("route", routes.ALL)
def test_refused_nodes_run_on_the_cpu(route):
    sdk = Sdk(refuses=["Abs"])
    session = load(CHAIN, sdk)
    assert_array_equal(route(session, {"x": X})["y"], CHAIN_Y)
    assert session.placement() == {"sdk": 3, "cpu": 2}
    assert sdk.compiled == [["Neg"], ["Add", "Mul"]]


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_has_fewer_pieces(seed):
    rng, names, nodes = random.Random(seed), ["x"], []
    for name in "abcdef":
        nodes.append(node(rng.choice(["Add", "Mul"]), rng.choices(names, k=2), [name]))
        names.append(name)
    proto = graphs.model(nodes, [tensor("x", [1])], [tensor(name, [1]) for name in names[1:]])

    def fits(lanes):
        """Whether pieces of these lanes, in this order, can hold every node."""
        made_in = {"x": 0}
        for each in nodes:
            ready = max(made_in[name] for name in each.input)
            if each.op_type not in lanes[ready:]:
                return False
            made_in[each.output[0]] = lanes.index(each.op_type, ready)
        return True

    pieces = Cut(proto, lambda each: int(each.op_type == "Mul")).pieces
    assert fits([piece.nodes[0].op_type for piece in pieces])
    assert not any(map(fits, itertools.product(["Add", "Mul"], repeat=len(pieces) - 1)))


def test_refused_nodes_go_down_the_chain_first():
    second = Sdk(refuses=["Abs"], name="second")
    sdk = Sdk(refuses=["Abs", "Add"], then=["second", "last"])
    session = load(CHAIN, sdk, {"second": second, "last": plugin()})
    assert_array_equal(session.run({"x": X})["y"], CHAIN_Y)
    assert session.placement() == {"sdk": 2, "second": 1, "cpu": 2}
    assert second.compiled == [["Add"]]


def test_an_sdk_cannot_follow_one_of_the_runtimes_providers():
    def ortkit_session_config(options):
        return ortkit.plugin.SessionConfig.from_options(options, then=["sdk"])

    engine = ortkit.Engine({"first": plugin(ortkit_session_config), "sdk": Sdk()})
    with pytest.raises(ortkit.ProviderError, match="Put it first"):
        engine.session(CHAIN, provider="first")


def test_cpu_fallback_off_refuses_only_what_was_not_asked_for():
    with pytest.raises(ortkit.ProviderError, match="cpu_fallback is off: 'Abs d', 'Abs b'"):
        load(CHAIN, Sdk(refuses=["Abs"]), cpu_fallback=False)
    session = load(CHAIN, Sdk(), cpu_fallback=False, cpu_nodes=["Abs"])
    assert session.placement() == {"sdk": 3, "cpu": 2}


def test_an_sdk_that_takes_nothing_is_reported():
    with pytest.warns(RuntimeWarning, match="'sdk' supports none of the nodes"):
        session = load(graphs.double(), Sdk(refuses=["Mul"]))
    assert session.placement() == {"cpu": 1}


def test_supports_can_read_the_dtypes():
    class Narrow(Sdk):
        @hookimpl
        def ortkit_supports(self, node, shapes):
            return all(shapes[name].dtype != np.float64 for name in [*node.input, *node.output])

    proto = parsed("""g (float[n, 4] x) => (double[n, 4] y) {
        a = Neg(x)  b = Cast<to = 11>(a)  y = Neg(b)
    }""")
    assert load(proto, Narrow()).placement() == {"sdk": 1, "cpu": 2}


def test_constants_that_it_refuses_become_its_weights():
    proto = parsed("""g (float[n, 4] x) => (float[n, 4] y) <float w = {-3}> {
        two = Constant<value = float {2}>()  size = Abs(w)  minus = Neg(size)
        a = Mul(x, two)  y = Add(a, minus)
    }""")
    sdk = Sdk(refuses=["Constant", "Abs"])
    session = load(proto, sdk, cpu_fallback=False)
    assert_array_equal(session.run({"x": X})["y"], 2 * X - 3)
    assert sdk.compiled == [["Add", "Mul", "Neg"]]
    assert [each.name for each in sdk.graphs[0].input] == ["x"]


def test_outputs_that_are_inputs_or_weights_bypass_the_sdk():
    proto = parsed("""g (float[n, 4] x) => (float[n, 4] x, float w, float[n, 4] y) <float w = {3}> {
        y = Neg(x)
    }""")
    sdk = Sdk()
    outputs = load(proto, sdk).run({"x": X})
    assert [each.name for each in sdk.graphs[0].output] == ["y"]
    assert_array_equal(outputs["x"], X)
    assert outputs["w"] == 3
    assert not np.shares_memory(outputs["x"], X)


BRANCHES = parsed("""g (float[n, 4] x, bool flag) => (float[n, 4] y) {
    a = Neg(x)
    b = If(flag) <
        then_branch = t () => (float[n, 4] p) { p = Abs(a) },
        else_branch = e () => (float[n, 4] q) { q = Relu(a) }
    >
    y = Add(b, x)
}""")


@pytest.mark.parametrize(("refuses", "cpu_nodes"), [(["Abs"], []), ([], ["Relu"]), ([], ["p"])])
def test_a_node_in_a_body_takes_its_owner_to_the_cpu(refuses, cpu_nodes):
    sdk = Sdk(refuses)
    session = load(BRANCHES, sdk, cpu_nodes=cpu_nodes)
    assert sdk.compiled == [["Neg"], ["Add"]]
    assert_array_equal(session.run({"x": X, "flag": np.array(True)})["y"], abs(X) + X)
    assert_array_equal(session.run({"x": X, "flag": np.array(False)})["y"], X.clip(0))


FUNCTION = parsed("""g (float[n, 4] x) => (float[n, 4] y) { a = own.Twist(x)  y = Add(a, x) }
    <domain: "own", opset_import: ["" : 17]> Twist (u) => (v) { t = Neg(u)  v = Relu(t) }""")


@pytest.mark.parametrize(
    ("refuses", "cpu_nodes", "compiled"),
    [
        (["Twist"], [], [["Add", "Neg", "Relu"]]),
        (["Relu"], [], [["Neg"], ["Add"]]),
        ([], ["Twist"], [["Add"]]),
    ],
)
def test_functions_are_expanded(refuses, cpu_nodes, compiled):
    sdk = Sdk(refuses)
    assert_array_equal(load(FUNCTION, sdk, cpu_nodes=cpu_nodes).run({"x": X})["y"], X.clip(0))
    assert sdk.compiled == compiled


def test_python_kernels_share_the_cut():
    nodes = [node("Neg", ["x"], ["a"]), operators.custom("Mix", ["a"], ["b"])]
    proto = operators.model([*nodes, node("Abs", ["b"], ["c"]), node("Neg", ["c"], ["y"])])
    session = load(proto, Sdk(refuses=["Abs"]))
    on_cpu = ortkit.Engine(operators=[operators.MIX]).session(proto, provider="cpu")
    assert session.placement() == {"sdk": 2, "cpu": 1, "python": 1}
    assert_array_equal(session.run({"x": X})["y"], on_cpu.run({"x": X})["y"])


@pytest.mark.parametrize("largest", [reading.LARGEST_FILE, 3000])
@pytest.mark.parametrize("options", [{"cpu_nodes": ["Abs"]}, {"inner_outputs": ["a"]}])
def test_external_weights_reach_the_sdk(tmp_path, monkeypatch, options, largest):
    monkeypatch.setattr(reading, "LARGEST_FILE", largest)
    w = np.random.default_rng(0).random((4, 400), np.float32)
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Abs", ["a"], ["y"])]
    proto = graphs.model(nodes, [tensor("x", ["n", 4])], [tensor("y", ["n", 400])], {"w": w})
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True)
    sdk = Sdk()
    session = load(tmp_path / "m.onnx", sdk, **options)
    assert_allclose(session.run({"x": X})["y"], abs(X @ w), atol=1e-5)
    if w.nbytes < largest:
        assert isinstance(sdk.sources[0], bytes)
    else:
        assert not sdk.sources[0].exists()


def test_an_index_that_the_model_computes_is_checked_on_the_cpu():
    proto = parsed("""g (float[n] x) => (float[n] y) <float[3] table = {5, 6, 7}> {
        ids = Cast<to = 7>(x)  y = Gather(table, ids)
    }""")
    sdk = Sdk()
    session = load(proto, sdk, cpu_fallback=False)
    assert_array_equal(session.run({"x": np.float32([2, 0])})["y"], [7, 5])
    assert (session.placement(), sdk.compiled) == ({"sdk": 2}, [["Cast"], ["Gather"]])
    with pytest.raises(ortkit.LimitError):
        session.run({"x": np.float32([3])})


FROM_SHAPES = {
    "tuples": """grid = Concat<axis = 0>(n, m, ones)  r = Unsqueeze(rows, last_two)
        c = Unsqueeze(columns, ones)  i = Expand(r, grid)  j = Expand(c, grid)
        ids = Concat<axis = -1>(i, j)  z = GatherND(mask, ids)""",
    "flat": """width = Shape<start = 1>(mask)  r = Unsqueeze(rows, ones)  starts = Mul(r, width)
        ids = Add(starts, columns)  flat = Reshape(mask, rest)  z = Gather(flat, ids)""",
    "no exact bounds": """a = Abs(columns)  z = Gather<axis = 1>(mask, a)""",
}


@pytest.mark.parametrize("refuses", [[], ["Range"]], ids=["whole", "in pieces"])
@pytest.mark.parametrize("lookup", FROM_SHAPES)
def test_an_index_that_follows_from_another_inputs_shape_is_checked(lookup, refuses):
    proto = parsed(f"""g (float[n, m] x, float[n, m] mask) => (float[n, m] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] ones = {{1}}, int64[1] rest = {{-1}},
         int64[2] last_two = {{1, 2}}> {{
        n = Shape<end = 1>(x)  m = Shape<start = 1>(x)  a0 = Squeeze(n)  a1 = Squeeze(m)
        rows = Range(zero, a0, one)  columns = Range(zero, a1, one)
        {FROM_SHAPES[lookup]}  y = Neg(z)
    }}""")
    session = load(proto, sdk := Sdk(refuses=refuses))
    assert (len(sdk.compiled) == 1) == (not refuses and lookup != "no exact bounds")
    assert_array_equal(session.run({"x": X, "mask": X})["y"], -X)
    assert_array_equal(session.run({"x": X[:, :3], "mask": X})["y"], -X[:, :3])
    assert session.run({"x": X[:, :0], "mask": X[:1]})["y"].size == 0
    with pytest.raises(ortkit.OrtkitError) as refusal:
        session.run({"x": X, "mask": X[:, :3]})
    reason = f"{refusal.value} {refusal.value.__context__}"
    assert "along an axis of size" in reason or "index beyond its table 'mask'" in reason


@pytest.mark.parametrize(
    ("zeros", "count"), [("Sub(up, up)", 4), ("Cast<to = 7>(flags)", 1), ("Range(zero, m, m)", 4)]
)
def test_a_loose_bound_refuses_no_index_that_fits(zeros, count):
    proto = parsed(f"""g (float[n] x, float[k] other) => (float[j] y)
        <int64 zero = {{0}}, int64 one = {{1}}> {{
        m = Size(other)  up = Range(zero, m, one)  flags = Cast<to = 9>(up)
        ids = {zeros}  y = Gather(x, ids)
    }}""")
    assert set(load(proto, Sdk()).run({"x": X[0, :1], "other": X[0, :count]})["y"]) == {1}


def test_a_constant_index_inside_a_body_is_checked_unless_it_must_fit():
    text = """g (float[{}] x, bool flag) => (float y) <int64 two = {{2}}> {{
        y = If(flag) <
            then_branch = t () => (float p) {{ p = Gather(x, two) }},
            else_branch = e () => (float q) {{ q = ReduceMax<keepdims = 0>(x) }}>
    }}"""
    assert "cpu" not in load(parsed(text.format(4)), Sdk()).placement()
    with pytest.warns(RuntimeWarning, match="run on the CPU"):
        session = load(parsed(text.format("n")), Sdk())
    assert session.run({"x": X[0], "flag": np.array(True)})["y"] == 3
    assert session.run({"x": X[0, :2], "flag": np.array(False)})["y"] == 1
    with pytest.raises(ortkit.LimitError, match="index beyond its table 'x'"):
        session.run({"x": X[0, :2], "flag": np.array(True)})


def test_a_long_list_of_constant_indices_is_checked_against_a_free_axis():
    def taking(size):
        ports = [tensor("x", [size])], [tensor("y", [2000])]
        weights = {"ids": np.arange(2000, dtype=np.int64) % 4}
        return graphs.model([node("Gather", ["x", "ids"], ["y"])], *ports, weights)

    load(taking(4), sdk := Sdk())
    assert sdk.compiled == [["Gather"]]
    session = load(taking("n"), Sdk())
    assert_array_equal(session.run({"x": X[0]})["y"], np.tile(X[0], 500))
    with pytest.raises(ortkit.LimitError, match="index beyond its table 'x'"):
        session.run({"x": X[0, :3]})


def test_ids_that_both_branches_look_up_are_checked():
    proto = parsed("""g (int64[n] ids, bool flag) => (float[n] y) <float[3] table = {5, 6, 7}> {
        y = If(flag) <
            then_branch = t () => (float[n] p) { p = Gather(table, ids) },
            else_branch = e () => (float[n] q) { rows = Gather(table, ids)  q = Neg(rows) }
        >
    }""")
    session, flag = load(proto, Sdk()), np.array(False)
    assert session.placement() == {"sdk": 4}
    assert_array_equal(session.run({"ids": np.int64([2, -3]), "flag": flag})["y"], [-7, -5])
    with pytest.raises(ortkit.LimitError, match="'ids' holds 3"):
        session.run({"ids": np.int64([3]), "flag": flag})


IN_A_BODY = {
    "one branch": """z = If(flag) <
        then_branch = t () => (float p) { p = Gather(table, last) },
        else_branch = e () => (float q) { q = Gather(table, zero) }>""",
    "computed": """z = If(flag) <
        then_branch = t () => (float p) { a = Abs(last)  p = Gather(table, a) },
        else_branch = e () => (float q) { b = Abs(last)  q = Gather(table, b) }>""",
    "a Loop's counter": """count = Add(last, one)  z = Loop(count, flag, start) <
        body = b (int64 i, bool go, float old) => (bool on, float new) {
            on = Identity(go)  new = Gather(table, i)
        }>""",
    "a Loop's carried value": """count = Add(last, one)  end, z = Loop(count, flag, zero, start) <
        body = b (int64 i, bool go, int64 k, float old) => (bool on, int64 next, float new) {
            on = Identity(go)  next = Add(k, one)  new = Gather(table, k)
        }>""",
}


@pytest.mark.parametrize("name", ["sdk", pytest.param("openvino", marks=pytest.mark.openvino)])
@pytest.mark.parametrize("body", IN_A_BODY)
def test_an_index_inside_a_body_is_checked_on_the_cpu(name, body):
    if name == "openvino" and not ortkit_openvino.has_package():
        pytest.skip("needs the package openvino")
    proto = parsed(f"""g (float[n] x, int64 last, bool flag) => (float y)
        <int64 zero = {{0}}, int64 one = {{1}}, float start = {{0}}> {{
        table = Neg(x)  {IN_A_BODY[body]}  y = Neg(z)
    }}""")
    session = ortkit.Engine({"sdk": Sdk()}).session(proto, provider=name)
    feeds = {"x": np.float32([5, 6, 7]), "flag": np.array(True)}
    with pytest.raises(ortkit.LimitError, match="index beyond its table 'table'"):
        session.run(feeds | {"last": np.array(3, np.int64)})
    assert session.run(feeds | {"last": np.array(2, np.int64)})["y"] == 7
    assert session.placement()[name] >= 2


def test_a_misdeclared_value_crosses_a_cut():
    proto = parsed("""g (float[n, 4] x, int64[k] shape) => (float[a, b] y) <float[1, 4] flat> {
        flat = Reshape(x, shape)  y = Abs(flat)
    }""")
    session = load(proto, Sdk(refuses=["Abs"]))
    assert_array_equal(session.run({"x": X, "shape": np.int64([2, 4])})["y"], abs(X))


def test_an_optional_crosses_a_cut():
    proto = parsed("""g (optional(float[n, 4]) x) => (bool y) {
        same = Identity(x)  y = OptionalHasElement(same)
    }""")
    session = load(proto, Sdk(refuses=["OptionalHasElement"], wrap=lambda _: passing_on))
    assert [session.run({"x": x})["y"] for x in (X, None)] == [True, False]


def passing_on(feeds):
    return {"same": feeds["x"]}


def test_a_function_in_cpu_nodes_runs_beside_a_python_kernel():
    mix = operators.custom("Mix", ["y"], ["z"])
    proto = onnx.ModelProto.FromString(FUNCTION.SerializeToString())
    proto.graph.node.append(mix)
    proto.graph.output[0].name = "z"
    proto.opset_import.add(domain=mix.domain, version=1)
    engine = ortkit.Engine(operators=[operators.MIX])
    named, plain = (engine.session(proto, provider="cpu", cpu_nodes=n) for n in (["Twist"], []))
    assert_array_equal(named.run({"x": X})["z"], plain.run({"x": X})["z"])


def test_cpu_nodes_on_one_of_the_runtimes_providers(engine, provider):
    session = engine.session(CHAIN, provider=provider, cpu_nodes=["d", "Add"])
    assert session.placement() == ({"cpu": 5} if provider == "cpu" else {provider: 3, "cpu": 2})
    assert session.options.cpu_nodes == ("d", "Add")
    for feed in (X, session.device.from_host(X)):
        assert_array_equal(session.run({"x": feed})["y"], CHAIN_Y)
    session.shrink_memory()


@pytest.mark.parametrize("name", ["cpu", "sdk"])
def test_a_misspelt_cpu_node_gets_the_near_matches(name):
    with pytest.raises(ortkit.OptionsError, match=r"'Abss'.*Did you mean 'Abs'"):
        ortkit.Engine({"sdk": Sdk()}).session(CHAIN, provider=name, cpu_nodes=["Abss"])


def test_threads_that_fit_the_cores_are_lowered_to_fit_many_pieces(monkeypatch):
    monkeypatch.setattr("ortkit.session.pieces.building.MOST_THREADS", 3)
    monkeypatch.setattr("ortkit.session.pieces.building.usable_cores", lambda: 8)
    assert load(CHAIN, Sdk(refuses=["Abs"]), intra_threads=8).options.intra_threads == 3
