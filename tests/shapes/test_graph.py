import numpy as np
import onnx
import pytest
from onnx import ValueInfoProto, helper

import graphs
import ortkit
from graphs import node, tensor
from large_graphs import with_huge_weights
from ortkit.shapes import Operator
from real_shapes import infer, observer, sizes_in, verdicts


def build(nodes, inputs, weights=None, **options):
    declared = [tensor(*each) for each in inputs]
    return graphs.model(nodes, declared, [ValueInfoProto(name="y")], weights, **options)


def test_symbolic_dims_broadcast_at_every_size():
    model = build([node("Add", ["a", "b"], ["y"])], [("a", ["n"]), ("b", ["m"])])
    (dim,) = infer(model)["y"].shape
    pairs = [(1, 5), (5, 1), (3, 3), (0, 1), (1, 0)]
    assert [dim.evaluate({"n": n, "m": m}) for n, m in pairs] == [5, 5, 3, 0, 0]


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(0, 512, "min(n, 512)"), (0, 2**63 - 1, "n"), (0, -1, "max(n - 1, 0)")],
)
def test_a_slice_is_clamped_to_a_symbolic_dim(start, end, expected):
    model = build(
        [node("Slice", ["x", "s", "e"], ["y"])], [("x", ["n"])], {"s": [start], "e": [end]}
    )
    assert infer(model)["y"].shape == (expected,)


def test_a_computed_zero_in_a_reshape_copies_the_dim():
    nodes = [
        node("Shape", ["like"], ["first"]),
        node("Concat", ["first", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["y"]),
    ]
    model = build(nodes, [("x", [2, 6]), ("like", ["n"])], {"rest": [-1]})
    for size in (0, 3):
        feeds = {"x": np.ones((2, 6), "f"), "like": np.ones(size, "f")}
        assert (
            "y" in verdicts(infer(model), observer(model)(feeds), sizes_in(model, feeds))["right"]
        )


def test_declared_shapes_are_not_trusted():
    nodes = [node("NonZero", ["x"], ["found"]), node("Neg", ["x"], ["y"])]
    model = graphs.model(nodes, [tensor("x", ["n"])], [tensor("y", [7, 7])])
    model.graph.value_info.append(tensor("found", [1, 3], np.int64))
    shapes = infer(model)
    assert (shapes["found"].shape, shapes["y"].shape) == ((1, None), ("n",))
    assert shapes.value_dependent == {"found"}


def test_an_initializer_that_can_be_fed_is_not_a_constant():
    model = build([node("Reshape", ["x", "to"], ["y"])], [("x", [6])], {"to": [2, 3]})
    assert infer(model)["y"].shape == (2, 3)
    model.graph.input.append(tensor("to", [2], np.int64))
    shapes = infer(model)
    assert (shapes["y"].shape, shapes.inputs) == ((None, None), ("x",))
    assert "depends on values" in shapes.stops[0].reason


def test_only_the_node_that_stops_inference_is_listed():
    nodes = [node("Odd", ["x"], ["t"], "first", domain="test"), node("Neg", ["t"], ["y"])]
    shapes = infer(build(nodes, [("x", [2])], domains=["test"]))
    assert [(stop.node, stop.op_type) for stop in shapes.stops] == [("first", "test.Odd")]
    assert "ortkit.Operator" in str(shapes.stops[0])
    assert (shapes["y"].shape, shapes["y"].dtype, shapes.value_dependent) == (None, None, set())


def test_shapes_that_do_not_fit_are_a_stop():
    shapes = infer(build([node("Add", ["a", "b"], ["y"])], [("a", [2]), ("b", [3])]))
    assert shapes["y"].shape is None
    assert "Incompatible dimensions" in shapes.stops[0].reason


def test_nodes_may_come_in_any_order():
    nodes = [node("Concat", ["t", "t"], ["y"], axis=0), node("Neg", ["x"], ["t"])]
    assert infer(build(nodes, [("x", ["n"])]))["y"].shape == ("2*n",)


def test_a_custom_shape_flows_through_shape_arithmetic():
    def halve(ctx):
        ctx.set_output_shape(0, [ctx.input_shape(0)[0] // 2])

    nodes = [
        node("Halve", ["x"], ["half"], domain="test"),
        node("Shape", ["half"], ["size"]),
        node("Tile", ["x", "size"], ["y"]),
    ]
    model = build(nodes, [("x", ["n"])], domains=["test"])
    operators = [Operator("test", "Halve", halve)]
    assert infer(model, operators=operators)["y"].shape == ("n*(n // 2)",)
    assert infer(model, {"x": (5,)}, operators=operators)["y"].shape == (10,)


def test_a_formula_that_keeps_growing_becomes_unknown():
    nodes = []
    for step in range(60):
        nodes += [
            node("Slice", [f"v{step}", "one", "end"], [f"cut{step}"]),
            node("Concat", [f"v{step}", f"cut{step}"], [f"v{step + 1}"], axis=0),
        ]
    shapes = infer(build(nodes, [("v0", ["n"])], {"one": [1], "end": [-1]}))
    assert shapes["v60"].shape == (None,)


JOIN = build([node("Concat", ["a", "b"], ["y"], axis=1)], [("a", ["n", "k"]), ("b", ["n", None])])


@pytest.mark.parametrize(
    ("inputs", "dims", "expected"),
    [
        (None, None, ("n", None)),
        (None, {"n": 0}, (0, None)),
        ({"b": (2, 3)}, None, (2, "k + 3")),
        ({"b": [None, "j"]}, {"k": 1}, ("n", "j + 1")),
        ({"a": ("rows", 2), "b": (None, "j")}, {"j": np.int64(2)}, ("rows", 4)),
    ],
)
def test_inputs_may_be_concrete_symbolic_or_mixed(inputs, dims, expected):
    assert infer(JOIN, inputs, dims)["y"].shape == expected


def test_a_name_given_two_sizes_is_not_guessed_for_a_third_input():
    model = build([node("Neg", ["c"], ["y"])], [(name, ["n"]) for name in "abc"])
    shapes = infer(model, {"a": (2,), "b": (3,)})
    assert [shapes[name].shape for name in "aby"] == [(2,), (3,), (None,)]


@pytest.mark.parametrize(
    ("inputs", "dims", "message"),
    [
        ({"aa": (1, 1)}, None, "Did you mean 'a'"),
        ({"a": (1,)}, None, r"\[n, k\], not \[1\]"),
        ({"a": (1, -1)}, None, "tuple of sizes"),
        ({"a": np.ones((2, 2))}, None, "not ndarray"),
        ({"a": (1, 1)}, {"n": 2}, r"\[2, k\], not \[1, 1\]"),
        (None, {"nn": 1}, "Did you mean 'n'"),
        (None, {"n": 1.5}, "whole number"),
        ([(1, 1)], None, "mapping"),
    ],
)
def test_bad_sizes_are_refused(inputs, dims, message):
    with pytest.raises(ortkit.InputError, match=message):
        infer(JOIN, inputs, dims)


@pytest.mark.parametrize("data", [b"", b"<html>", b"\0\0\0\0ORTM", JOIN.SerializeToString()[:40]])
def test_what_is_not_an_onnx_model_is_refused(data):
    with pytest.raises(ortkit.ModelError):
        infer(data)


def test_weights_are_not_read(tmp_path):
    path = with_huge_weights(tmp_path)
    (tmp_path / "weights.bin").unlink()
    assert infer(path)["y"].shape == ("n", 16384)


def test_small_constants_are_read_from_the_file_of_weights(tmp_path):
    model = build([node("Reshape", ["x", "to"], ["y"])], [("x", ["n", 6])], {"to": [-1, 3]})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert infer(tmp_path / "m.onnx")["y"].shape == ("2*n", 3)


def test_the_items_of_a_sequence_may_differ_from_their_declaration():
    model = build([node("SequenceAt", ["list", "zero"], ["y"])], [], {"zero": 0})
    model.graph.input.append(helper.make_tensor_sequence_value_info("list", 1, ["n"]))
    shapes = infer(model)
    assert (str(shapes["list"]), str(shapes["y"])) == (
        "sequence of float32",
        "float32 of unknown rank",
    )
