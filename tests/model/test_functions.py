"""Local functions, on every route that expands them."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import graphs
import ortkit
from graphs import node, tensor
from ortkit.lazy_model import Model
from ortkit.model.functions import inline
from ortkit.model.source import locate
from ortkit.tools.inspect import inspect_model

X = np.arange(8, dtype=np.float32).reshape(2, 4)
OPSETS = [helper.make_opsetid(*entry) for entry in (("", 17), ("local", 1), ("test", 1))]


def call(name, inputs, outputs, **attributes):
    return node(name, inputs, outputs, domain="local", **attributes)


def function(name, nodes, inputs=("a",), outputs=("b",), **defaults):
    protos = [helper.make_attribute(*each) for each in defaults.items()]
    return helper.make_function("local", name, inputs, outputs, nodes, OPSETS, [], protos)


def referring(target, name, to):
    target.attribute.add(name=name, ref_attr_name=to, type=AttributeProto.INT)
    return target


def build(nodes, functions, outputs="y"):
    results = [tensor(name, None) for name in outputs]
    proto = graphs.model(nodes, [tensor("x", ["n", 4])], results, domains=["local", "test"])
    proto.functions.extend(functions)
    return proto


def with_default_axis(*before):
    """A softmax down the columns, by the default of an attribute that is passed through a call."""
    softmax = referring(node("Softmax", ["t" if before else "a"], ["b"]), "axis", "along")
    inner = function("Inner", [*before, softmax], along=1)
    outer = function("Outer", [referring(call("Inner", ["a"], ["b"]), "along", "by")], by=0)
    return build([call("Outer", ["x"], ["y"])], [inner, outer])


def test_the_graph_check_of_a_pool_sees_a_default(engine):
    with pytest.warns(RuntimeWarning, match="Softmax mixes the rows"):
        engine.pool(with_default_axis(), batching=ortkit.Batching()).close()


def test_a_model_with_kernels_sees_a_default():
    def copy(inputs, outputs, attributes):
        outputs[0][...] = inputs[0]

    def same(ctx):
        ctx.set_output_shape(0, ctx.input_shape(0))

    proto = with_default_axis(node("Copy", ["a"], ["t"], domain="test"))
    with ortkit.Engine(operators=[ortkit.Operator("test", "Copy", same, kernel=copy)]) as engine:
        result = engine.session(proto).run({"x": X})["y"]
    np.testing.assert_allclose(result, np.exp(X) / np.exp(X).sum(0), rtol=1e-5)


def test_shape_inference_sees_a_default(engine):
    flatten = function("F", [referring(node("Flatten", ["a"], ["b"]), "axis", "at")], at=0)
    proto = build([call("F", ["x"], ["y"])], [flatten])
    assert engine.infer_shapes(proto)["y"].shape == (1, "4*n")
    assert Model(locate(proto)).analysis().shapes["y"].shape == (1, "4*n")


def test_inspect_sees_a_default(engine):
    gather = referring(node("Gather", ["table", "a"], ["b"]), "axis", "along")
    nodes, ids = [call("F", ["x", "t"], ["y"])], tensor("x", ["n"], np.int64)
    weights = {"t": np.ones((50, 7), "f")}
    proto = graphs.model(nodes, [ids], [tensor("y", None)], weights, domains=["local"])
    proto.functions.append(function("F", [gather], ("a", "table"), along=1))
    assert inspect_model(engine, locate(proto)).inputs[0].range == (0, 6)


def test_an_inlined_model_gives_the_same_results(engine):
    def branch(op_type):
        return helper.make_graph([node(op_type, ["x"], ["r"])], op_type, [], [tensor("r", None)])

    nodes = [
        node("Clip", ["a", "least"], ["x"], "clip"),  # "x" is also the model's input
        node("Constant", [], ["go"], value=helper.make_tensor("go", 9, [], [True])),
        node("If", ["go"], ["b"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]
    calls = [call("F", ["x"], ["t"]), call("F", ["t"], ["u", "z"]), node("Add", ["u", "z"], ["y"])]
    flat = inline(build(calls, [function("F", nodes, ("a", "least"), ("b", "a"))], "yu"))
    assert not flat.functions
    results = engine.session(flat).run({"x": X})
    np.testing.assert_equal(results, {"y": 0 * X, "u": X})


def test_a_function_that_calls_itself_is_refused_or_left_opaque():
    proto = build([call("F", ["x"], ["y"])], [function("F", [call("F", ["a"], ["b"])])])
    with pytest.raises(ortkit.ModelError, match="call themselves"):
        inline(proto)
    analysis = Model(locate(proto)).analysis()
    assert ([each.op_type for each in analysis.graph.nodes], analysis.shapes) == (["F"], {})
