"""Every kind of value, in and out, on every route."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

import graphs
import ortkit
import routes
from graphs import node, tensor
from ortkit.memory.dtypes import ELEMENTS, STRING
from producers import Legacy, read_only, unaligned

X = np.arange(8, dtype=np.float32).reshape(2, 4)
NUMERIC = [element for element in ELEMENTS if element is not STRING]
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)

all_routes = pytest.mark.parametrize("route", routes.ALL)
unbound_routes = pytest.mark.parametrize("route", routes.UNBOUND)


def echo(engine, value_info, opset=17):
    return engine.session(graphs.model([], [value_info], [value_info], opset=opset), provider="cpu")


def cast(engine, source, target):
    nodes = [node("Cast", ["x"], ["y"], to=graphs.element_type(target))]
    x, y = tensor("x", ["n"], source), tensor("y", ["n"], target)
    return engine.session(graphs.model(nodes, [x], [y], opset=25), provider="cpu")


def skip_unless_runtime_has(cpu, element):
    try:
        assert cpu.empty([1], element.dtype).ort_value
    except ortkit.TensorError as error:
        pytest.skip(str(error))


@all_routes
@pytest.mark.parametrize("element", NUMERIC, ids=lambda element: element.numpy_name)
def test_every_bit_pattern_survives(engine, cpu, route, element):
    skip_unless_runtime_has(cpu, element)
    patterns = 2 if element.numpy_name == "bool" else min(256, 2**element.bits)
    raw = (np.arange(255 * element.itemsize) % patterns).astype(np.uint8)
    x = raw.view(element.dtype).reshape(15, 17)
    y = route(echo(engine, tensor("x", ["a", "b"], x.dtype), opset=25), {"x": x})["x"]
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())
    assert not np.shares_memory(x, y)


@all_routes
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("bfloat16", [1, -2, 0.5]),
        ("float8_e4m3fn", [1, -2, 0.5]),
        ("float8_e5m2fnuz", [1, -2, 0.5]),
        ("int4", [-8, 7, -1]),
        ("uint4", [15, 0, 9]),
        ("int2", [-2, 1, 0, -1, 1]),
        ("uint2", [3, 1, 0, 2, 1]),
    ],
)
def test_the_runtime_reads_and_writes_the_same_numbers(engine, route, name, values):
    dtype, wide = np.dtype(getattr(ml_dtypes, name)), np.float32(values)
    narrow = route(cast(engine, np.float32, dtype), {"x": wide})["y"]
    assert narrow.dtype == dtype
    assert_array_equal(narrow.astype(np.float32), wide)
    assert_array_equal(route(cast(engine, dtype, np.float32), {"x": wide.astype(dtype)})["y"], wide)


@all_routes
@pytest.mark.parametrize("change", [lambda x: x.astype(">f4"), unaligned, read_only, Legacy])
def test_awkward_arrays(engine, provider, route, change):
    session = engine.session(graphs.double(), provider=provider)
    assert_array_equal(route(session, {"x": change(X)})["y"], 2 * X)


@unbound_routes
@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        np.arange(16, dtype=np.float32).reshape(2, 8)[:, ::2],
        X[::-1, ::-1],
        np.broadcast_to(X[0], (3, 4)),
        np.asfortranarray(X.astype(">f4")),
        Legacy(np.asfortranarray(X)),
    ],
)
def test_layouts_that_need_a_copy(engine, provider, route, x):
    session = engine.session(graphs.double(), provider=provider)
    expected = 2 * (np.from_dlpack(x) if isinstance(x, Legacy) else x)
    assert_array_equal(route(session, {"x": x})["y"], expected)


@all_routes
@pytest.mark.parametrize("x", [np.float32(3), np.array(3, np.float32)])
def test_scalars(engine, provider, route, x):
    y = route(engine.session(graphs.double(()), provider=provider), {"x": x})["y"]
    assert (type(y), y.shape, y) == (np.ndarray, (), 6)


@all_routes
def test_empty_tensors(engine, provider, route):
    y = route(engine.session(graphs.double(), provider=provider), {"x": X[:0]})["y"]
    assert (y.shape, y.dtype) == ((0, 4), np.float32)


@all_routes
def test_tensors_as_feeds(engine, cpu, provider, route):
    session = engine.session(graphs.double(), provider=provider)
    for x in (session.device.from_host(X), cpu.from_host(X), cpu.from_host(X).ort_value):
        assert_array_equal(route(session, {"x": x})["y"], 2 * X)


TEXTS = ["ab", "", "é\0z", "日本"]
STRING_FEEDS = [
    TEXTS,
    np.array(TEXTS),
    np.array(TEXTS, object),
    np.array(TEXTS, ">U3"),
    np.array([text.encode() for text in TEXTS]),
    np.array([text.encode() for text in TEXTS], object),
    np.array(TEXTS[::-1], object)[::-1],
    *([np.array(TEXTS, "T")] if np.__version__ >= "2" else []),
]


@unbound_routes
@pytest.mark.parametrize("x", STRING_FEEDS)
def test_strings(engine, route, x):
    session = engine.session(graphs.unary("Identity", ["n"], object))
    assert route(session, {"x": x})["y"].tolist() == TEXTS


@unbound_routes
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (["a", None], "Item 1 is NoneType"),
        (["a", 3], "is int"),
        ([b"\xff"], "UTF-8"),
        (["\ud800"], "UTF-8"),
    ],
)
def test_what_is_not_text_is_refused(engine, route, x, message):
    session = engine.session(graphs.unary("Identity", ["n"], object))
    with pytest.raises(ortkit.InputError, match=f"Input 'x'.*{message}"):
        route(session, {"x": x})


@unbound_routes
def test_sequences_are_right_on_every_run_and_are_not_the_feeds(engine, route):
    sequence = helper.make_sequence_type_proto(FLOATS)
    proto = graphs.model(
        [node("SequenceInsert", ["items", "x"], ["y"])],
        [helper.make_value_info("items", sequence), tensor("x", None)],
        [helper.make_value_info("y", sequence)],
    )
    session, items = engine.session(proto), [X, X.T.astype(">f4")]
    y = route(session, {"items": items, "x": X[0]})["y"]
    assert [item.tolist() for item in y] == [X.tolist(), X.T.tolist(), X[0].tolist()]
    assert not any(np.shares_memory(item, X) for item in y)
    assert len(route(session, {"items": [], "x": X})["y"]) == 1
    with pytest.raises(ortkit.InputError, match="item 1, must be float32, not float64"):
        route(session, {"items": [X, X.astype(float)], "x": X})
    with pytest.raises(ortkit.InputError, match="must be sequence of float32"):
        route(session, {"items": X, "x": X})


@unbound_routes
def test_optionals(engine, route):
    optional = helper.make_optional_type_proto(FLOATS)
    x, y = (helper.make_value_info(name, optional) for name in "xy")
    session = engine.session(graphs.model([node("Identity", ["x"], ["y"])], [x], [y]))
    assert route(session, {"x": None}) == route(session, {}) == {"y": None}
    assert_array_equal(route(session, {"x": X})["y"], X)


def map_model():
    scores = helper.make_map_type_proto(TensorProto.STRING, FLOATS)
    nodes = [
        node("DictVectorizer", ["x"], ["v"], domain="ai.onnx.ml", string_vocabulary=["a", "b"]),
        node("ZipMap", ["v"], ["y"], domain="ai.onnx.ml", classlabels_strings=["p", "q"]),
    ]
    y = helper.make_value_info("y", helper.make_sequence_type_proto(scores))
    return graphs.model(nodes, [helper.make_value_info("x", scores)], [y], domains=["ai.onnx.ml"])


@unbound_routes
def test_maps(engine, route):
    session = engine.session(map_model())
    assert route(session, {"x": {"b": 2, "a": np.float32(0.5)}}) == {"y": [{"p": 0.5, "q": 2.0}]}
    for bad in ({}, {1: 2.0}, {"a": "1"}, [1.0]):
        with pytest.raises(ortkit.InputError, match="Input 'x' must be"):
            route(session, {"x": bad})


@unbound_routes
def test_bfloat16_beside_values_that_only_run_can_convert(engine, route):
    sequence = helper.make_sequence_type_proto(FLOATS)
    nodes = [
        node("Cast", ["text"], ["wide"], to=TensorProto.FLOAT),
        node("Cast", ["wide"], ["narrow"], to=TensorProto.BFLOAT16),
        node("Identity", ["text"], ["same"]),
        node("SequenceInsert", ["items", "wide"], ["more"]),
    ]
    inputs = [tensor("text", ["n"], object), helper.make_value_info("items", sequence)]
    outputs = [
        tensor("narrow", ["n"], ml_dtypes.bfloat16),
        tensor("same", ["n"], object),
        helper.make_value_info("more", sequence),
    ]
    session = engine.session(graphs.model(nodes, inputs, outputs))
    for items in ([], [X[0]]):
        result = route(session, {"text": ["1.5", "-2"], "items": items})
        assert result["narrow"].astype(float).tolist() == [1.5, -2]
        assert result["same"].tolist() == ["1.5", "-2"]
        assert [item.tolist() for item in result["more"]] == [*map(list, items), [1.5, -2]]


@pytest.mark.parametrize("proto", [graphs.unary("Identity", ["n"], object), map_model()])
def test_bind_refuses_what_has_no_fixed_buffer(engine, proto):
    with pytest.raises(ortkit.InputError, match="no fixed buffer to bind"):
        engine.session(proto).bind({"x": np.array(["a"])})


@all_routes
def test_an_input_or_a_weight_that_is_also_an_output(engine, provider, route):
    x, y, w = tensor("x", ["n", 4]), tensor("y", ["n", 4]), tensor("w", [4])
    proto = graphs.model([node("Mul", ["x", "w"], ["y"])], [x], [y, x, w], {"w": X[1]})
    session, fed = engine.session(proto, provider=provider), X.copy()
    for _ in range(2):
        result = route(session, {"x": fed})
        for name, expected in {"x": X, "y": X * X[1], "w": X[1]}.items():
            assert_array_equal(result[name], expected)
            result[name][...] = -1
        assert_array_equal(fed, X)


@unbound_routes
def test_a_converted_feed_outlives_the_results_that_point_into_it(engine, route):
    x = np.arange(100_000).astype(">f4")
    assert_array_equal(route(echo(engine, tensor("x", ["n"])), {"x": x})["x"], x)
    items = helper.make_value_info("x", helper.make_sequence_type_proto(FLOATS))
    assert_array_equal(route(echo(engine, items), {"x": [x, x]})["x"], [x, x])


@unbound_routes
def test_an_empty_optional_beside_bfloat16(engine, route):
    nodes = [
        node("Cast", ["x"], ["narrow"], to=TensorProto.BFLOAT16),
        node("Optional", [], ["nothing"], type=FLOATS),
    ]
    nothing = helper.make_value_info("nothing", helper.make_optional_type_proto(FLOATS))
    outputs = [tensor("narrow", None, ml_dtypes.bfloat16), nothing]
    result = route(engine.session(graphs.model(nodes, [tensor("x", None)], outputs)), {"x": X})
    assert (result["nothing"], result["narrow"].astype(float).tolist()) == (None, X.tolist())


@all_routes
@pytest.mark.parametrize(
    ("declared", "x", "times"),
    [([1], np.float32(7), ()), (["n", "n"], np.ones(10**7, np.float32), (1,))],
    ids=["a scalar declared as [1]", "too large to allocate"],
)
def test_declarations_that_the_runtime_cannot_check(engine, route, declared, x, times):
    inputs = [tensor("x", ["n"] * x.ndim), tensor("times", [None], np.int64)]
    proto = graphs.model([node("Expand", ["x", "times"], ["y"])], inputs, [tensor("y", declared)])
    assert route(engine.session(proto), {"x": x, "times": np.int64(times)})["y"].shape == x.shape


@all_routes
def test_a_feed_may_replace_an_overridable_weight(engine, route):
    x, w, y = tensor("x", ["n", 4]), tensor("w", []), tensor("y", ["n", 4])
    proto = graphs.model([node("Mul", ["x", "w"], ["y"])], [x, w], [y], {"w": np.float32(2)})
    session = engine.session(proto)
    assert list(session.inputs) == ["x"]
    assert_array_equal(route(session, {"x": X})["y"], 2 * X)
    assert_array_equal(route(session, {"x": X, "w": np.float32(3)})["y"], 3 * X)


@all_routes
@pytest.mark.parametrize("declared", [["n"], [3], [None], None, ["n", 1]])
def test_a_wrong_declared_shape_still_gives_the_right_result(engine, provider, route, declared):
    inputs = [tensor("x", ["n"]), tensor("times", [None], np.int64)]
    nodes = [node("Expand", ["x", "times"], ["y"])]
    session = engine.session(
        graphs.model(nodes, inputs, [tensor("y", declared)]), provider=provider
    )
    y = route(session, {"x": np.float32([7]), "times": np.int64([5])})["y"]
    assert y.tolist() == [7] * 5


@all_routes
@pytest.mark.parametrize("count", [0, 3])
def test_outputs_of_control_flow(engine, route, count):
    feeds = {**graphs.steps(count), "x": np.float32([-4])}
    assert route(engine.session(graphs.countdown()), feeds)["y"] == (4 if count else -4)
