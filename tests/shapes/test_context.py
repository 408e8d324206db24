import math

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

import graphs
import ortkit
from ortkit.shapes import Operator, Operators
from ortkit.shapes.custom import OperatorNode
from real_shapes import infer

FLOATS = helper.make_tensor_type_proto(1, [2])


def ask(function, inputs=("x",), *, y=None, defaults=None, strict=True, **attributes):
    """The shapes of a model in which `function` shapes y, and z = -y."""
    nodes = [
        graphs.node("Op", inputs, ["y", ""], "it", domain="test", **attributes),
        graphs.node("Neg", ["y"], ["z"]),
    ]
    declared = [
        graphs.tensor("x", ["n", 4]),
        graphs.tensor("anything", None),
        helper.make_value_info("list", helper.make_sequence_type_proto(FLOATS)),
        helper.make_value_info("table", helper.make_map_type_proto(7, FLOATS)),
        helper.make_value_info("maybe", helper.make_optional_type_proto(FLOATS)),
    ]
    outputs = [y or ValueInfoProto(name="y")]
    model = graphs.model(nodes, declared, outputs, {"k": np.int64([3, 5])}, domains=["test"])
    operator = Operator("test", "Op", function, defaults=defaults or {})
    return infer(model, operators=[operator], strict=strict)


def test_the_context_describes_the_node():
    def function(ctx):
        assert (ctx.input_count, ctx.output_count) == (6, 2)
        assert [ctx.is_input_valid(i) for i in (-1, 0, 1, 6, "0")] == [0, 1, 0, 0, 0]
        assert [ctx.is_output_valid(i) for i in (-1, 0, 1, 2)] == [0, 1, 0, 0]
        kinds = [ctx.input_edge(index).kind for index in range(2, 6)]
        assert kinds == ["tensor", "sequence", "map", "optional"]
        assert ctx.input_edge(2).dtype == ctx.input_edge(4).key_dtype == np.int64
        assert ctx.constant_input(0) is None
        assert not ctx.constant_input(2).flags.writeable
        ctx.set_output_shape(0, [ctx.input_rank(0), *ctx.constant_input(2)])
        ctx.set_output_type(0, "int32")

    shapes = ask(function, ["x", "", "k", "list", "table", "maybe"])
    assert (shapes["z"].shape, shapes["z"].dtype) == ((2, 3, 5), np.int32)


def test_attributes_come_over_the_defaults():
    seen = {}

    def function(ctx):
        seen.update(ctx.attributes, other=ctx.attribute("other", None))

    given = {"i": 1, "f": 0.5, "s": "é", "ints": [1, 2], "floats": [0.5], "strings": ["a", "b"]}
    ask(function, defaults={"i": 9, "d": 2}, t=numpy_helper.from_array(np.eye(2)), **given)
    np.testing.assert_array_equal(seen.pop("t"), np.eye(2))
    assert seen == {**given, "d": 2, "other": None}


def test_dims_support_arithmetic():
    def function(ctx):
        rows, columns = shape = ctx.input_shape(0)
        ctx.set_output_shape(
            0, [(rows + 1) // 2, np.prod(shape), np.int64(2) * rows % columns, None]
        )

    shapes = ask(function)
    assert shapes["z"].shape == ("(n + 1) // 2", "4*n", "2*n - 4*(n // 2)", None)
    assert shapes["z"].dtype == np.float32
    assert "z" in shapes.value_dependent


@pytest.mark.parametrize(
    "question",
    [
        lambda rows: 1 if rows == 1 else 2,
        lambda rows: 1 if rows + 1 != 3 else 2,
        lambda rows: max(rows, 3),
        lambda rows: rows or 1,
        lambda rows: {1: 5}.get(rows, 6),
        lambda rows: math.ceil(rows / 2),
        lambda rows: int(rows * 1.5),
        lambda rows: len(range(rows)),
    ],
)
def test_a_question_that_a_symbol_cannot_answer_leaves_the_outputs_unknown(question):
    shapes = ask(lambda ctx: ctx.set_output_shape(0, [question(ctx.input_shape(0)[0])]))
    assert shapes["y"].shape is None
    assert [stop.node for stop in shapes.stops] == ["it"]


def test_comparisons_that_hold_at_every_size_are_answered():
    def function(ctx):
        rows, _ = ctx.input_shape(0)
        assert rows == ctx.input_shape(0)[0] != rows + 1
        ctx.set_output_shape(0, [max(rows, 2 * rows + 1)])

    assert ask(function)["y"].shape == ("2*n + 1",)


def test_an_input_of_unknown_rank_leaves_the_outputs_unknown():
    shapes = ask(lambda ctx: ctx.set_output_shape(0, ctx.input_shape(0)), ["anything"])
    assert shapes["y"].shape is None
    assert "rank of 'anything'" in shapes.stops[0].reason


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ctx: ctx.input_shape(4), "input 4"),
        (lambda ctx: ctx.input_edge(-1), "input -1"),
        (lambda ctx: ctx.constant_input(9), "input 9"),
        (lambda ctx: ctx.set_output_shape(2, []), "output 2"),
        (lambda ctx: ctx.input_shape(1), "input 1 is omitted"),
        (lambda ctx: ctx.input_edge(1), "input 1 is omitted"),
        (lambda ctx: ctx.input_rank(2), "input 2 .*sequence"),
        (lambda ctx: ctx.input_shape(3), "input 3 .*optional"),
        (lambda ctx: ctx.set_output_shape(0, [-1]), "output 0 .*negative"),
        (lambda ctx: ctx.set_output_shape(0, [-1 - ctx.input_shape(0)[0]]), "negative"),
        (lambda ctx: ctx.set_output_shape(0, [1.0]), "output 0 .*whole number"),
        (lambda ctx: ctx.set_output_shape(0, 3), "output 0 is a sequence of dims"),
        (lambda ctx: ctx.set_output_type(0, "nonsense"), "output 0 .*dtype"),
        (lambda ctx: ctx.attribute("time"), "Did you mean 'times'"),
        (lambda ctx: ctx.input_shape(0), "returned a value.*set_output_shape"),
        (lambda ctx: ctx.set_output_shape(0, [2, 5]), "output 0 .*declares"),
        (lambda ctx: ctx.set_output_shape(0, [4]), "output 0 .*declares"),
        (lambda ctx: ctx.set_output_type(0, np.int8), "output 0 .*declares"),
    ],
)
def test_misuse_names_the_node_the_operator_and_the_index(function, message):
    with pytest.raises(ortkit.ShapeError, match=rf"'it' \(test\.Op\).*{message}"):
        ask(function, ["x", "", "list", "maybe"], y=graphs.tensor("y", [None, 4]), times=2)


def test_a_context_cannot_be_used_later():
    kept = []
    ask(kept.append)
    for use in (lambda: kept[0].input_count, lambda: kept[0].set_output_shape(0, [])):
        with pytest.raises(ortkit.ShapeError, match=r"'it'.*after the shape function returned"):
            use()


def test_a_function_that_raises_is_reported_with_its_cause():
    with pytest.raises(ortkit.ShapeError, match=r"'it'.*ZeroDivisionError") as caught:
        ask(lambda ctx: 1 // 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "ZeroDivisionError" in ask(lambda ctx: 1 // 0, strict=False).stops[0].reason


def test_arrays_size_the_outputs_of_one_node():
    def function(ctx):
        ctx.set_output_shape(1, [ctx.constant_input(0).sum()] if ctx.input_rank(0) else None)

    node = OperatorNode(Operator("test", "Op", function), graphs.node("Op", ["x", ""], ["", "y"]))
    assert node.outputs_for([np.int8([1, 2]), None]) == [None, ((3,), np.int8)]
    with pytest.raises(ortkit.ShapeError, match=r"set_output_shape\(1"):
        node.outputs_for([np.array(1), None])


def test_operators_are_found_by_version_and_clashes_name_both_sides():
    old, new = (Operator("ai.onnx", "Op", print, version=version) for version in (2, 5))
    operators = Operators([new, old])
    assert [operators.find("", "Op", opset) for opset in (1, 2, 4, 9)] == [None, old, old, new]
    with pytest.raises(ortkit.OptionsError, match=r"Engine.* and by a plugin"):
        operators.add(Operator("", "Op", repr, version=5), "a plugin")
    with pytest.raises(ortkit.OptionsError, match="infer is a function"):
        Operator("test", "Op", None)


@pytest.mark.parametrize("name", ["dynamic", "unknown", "unk"])
def test_a_dim_with_a_placeholder_for_a_name_can_be_given_a_size(name):
    with ortkit.Engine() as engine:
        shapes = engine.infer_shapes(graphs.unary("Relu", (name, 4)), dims={name: 3})
    assert shapes["y"].shape == (3, 4)
