import numpy as np
import pytest
from onnx import AttributeProto, ValueInfoProto, helper

import graphs
import ortkit
from graphs import node, tensor
from ortkit.shapes import Operator
from real_shapes import infer, observer, verdicts

X = tensor("x", ["n", 4])


def widen(ctx):
    *rest, last = ctx.input_shape(0)
    ctx.set_output_shape(0, [*rest, last * ctx.attribute("times")])


WIDEN = [Operator("test", "Widen", widen, defaults={"times": 2})]


def body(nodes, inputs=(), outputs=None):
    outputs = outputs or [nodes[-1].output[0]]
    outputs = [ValueInfoProto(name=each) if isinstance(each, str) else each for each in outputs]
    return helper.make_graph(nodes, "body", inputs, outputs)


def build(nodes, inputs=(), weights=None, functions=()):
    outputs = [ValueInfoProto(name=name) for name in nodes[-1].output]
    model = graphs.model(nodes, [X, *inputs], outputs, weights, domains=["test"])
    model.functions.extend(functions)
    return model


def choice(**options):
    wide = body([node("Widen", ["x"], ["t"], domain="test")])
    same = body([node("Neg", ["x"], ["t"])])
    return build([node("If", ["flag"], ["y"], then_branch=wide, else_branch=same)], **options)


def test_branches_keep_only_what_they_agree_on():
    shapes = infer(choice(inputs=[tensor("flag", [], bool)]), operators=WIDEN)
    assert shapes["y"].shape == shapes["t"].shape == ("n", None)
    assert "y" in shapes.value_dependent


@pytest.mark.parametrize(("flag", "width"), [(True, 8), (False, 4)])
def test_a_known_condition_picks_its_branch(flag, width):
    assert infer(choice(weights={"flag": flag}), operators=WIDEN)["y"].shape == ("n", width)


def loop(step, seen="old", **options):
    counters = [tensor("step", [], np.int64), tensor("go", [], bool)]
    nodes = [step, node("Neg", [seen], ["seen"])]
    inner = body(nodes, [*counters, tensor("old", None)], ["go", "new", tensor("seen", [None, 4])])
    return build([node("Loop", ["count", "", "x"], ["y", "all"], body=inner)], **options)


def test_a_loop_that_keeps_its_shape():
    shapes = infer(loop(node("Neg", ["old"], ["new"]), weights={"count": np.int64(3)}))
    assert (shapes["y"].shape, shapes["all"].shape) == (("n", 4), (3, "n", 4))


def test_a_loop_that_grows_loses_only_that_dim():
    step = node("Widen", ["old"], ["new"], domain="test")
    shapes = infer(loop(step, "x", weights={"count": np.int64(3)}), operators=WIDEN)
    assert shapes["y"].shape == shapes["old"].shape == ("n", None)
    assert not shapes.value_dependent


def test_a_loop_may_never_run():
    model = loop(node("Neg", ["old"], ["new"]), inputs=[tensor("count", [], np.int64)])
    shapes = infer(model, {"x": (2, 4)})
    assert (shapes["all"].shape, shapes.value_dependent) == ((None, None, 4), {"all"})
    values = observer(model)({"x": np.ones((2, 4), "f"), "count": np.array(0, np.int64)})
    assert not verdicts(shapes, values)["wrong"]


def test_scan_follows_its_axes():
    nodes = [node("Widen", ["column"], ["wide"], domain="test")]
    inner = body(nodes, [tensor("state", None), tensor("column", None)], ["state", "wide"])
    axes = {"scan_input_axes": [-1], "scan_output_axes": [-1]}
    scan = node("Scan", ["x", "x"], ["y", "all"], body=inner, num_scan_inputs=1, **axes)
    shapes = infer(build([scan]), operators=WIDEN)
    assert (shapes["y"].shape, shapes["all"].shape) == (("n", 4), ("2*n", 4))


def test_sequence_map_follows_its_body():
    inner = body([node("Widen", ["item"], ["wide"], domain="test")], [tensor("item", None)])
    nodes = [
        node("SequenceConstruct", ["x", "x"], ["list"]),
        node("SequenceMap", ["list"], ["mapped"], body=inner),
        node("SequenceAt", ["mapped", "zero"], ["y"]),
    ]
    assert infer(build(nodes, weights={"zero": 0}), operators=WIDEN)["y"].shape == ("n", 8)


def function(name, nodes, **options):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("test", 1)]
    return helper.make_function("test", name, ["a", "b"], ["out"], nodes, opsets, **options)


def call(name, source, result, **attributes):
    return node(name, [source], [result], domain="test", **attributes)


def test_each_call_of_a_function_has_its_own_attributes():
    inner = call("Widen", "clipped", "out")
    inner.attribute.add(name="times", ref_attr_name="by", type=AttributeProto.INT)
    nodes = [node("Clip", ["a", "b"], ["clipped"]), inner]
    functions = [
        function("Plain", nodes, attributes=["by"]),
        function("Triple", nodes, attribute_protos=[helper.make_attribute("by", 3)]),
    ]
    calls = [call("Plain", "x", "p"), call("Triple", "p", "q"), call("Triple", "q", "y", by=5)]
    shapes = infer(build(calls, functions=functions), operators=WIDEN)
    assert [shapes[name].shape for name in "pqy"] == [("n", 8), ("n", 24), ("n", 120)]


def test_a_function_that_calls_itself_is_refused():
    model = build([call("F", "x", "y")], functions=[function("F", [call("F", "a", "out")])])
    with pytest.raises(ortkit.ShapeError, match="nest more than 64 deep"):
        infer(model, strict=False)


def test_functions_that_multiply_the_work_are_refused(monkeypatch):
    monkeypatch.setattr("ortkit.shapes.graph._VISITS_PER_NODE", 1)
    functions = [
        function(f"F{level}", [call(f"F{level + 1}", "a", "t"), call(f"F{level + 1}", "t", "out")])
        for level in range(40)
    ]
    with pytest.raises(ortkit.ShapeError, match="multiplies the work"):
        infer(build([call("F0", "x", "y")], functions=functions))


def nested(depth):
    model = build([node("Neg", ["x"], ["y"])], [tensor("flag", [], bool)])
    graph = model.graph
    for _ in range(depth):
        inner = body([node("Neg", ["x"], ["y"])])
        graph.node[0].CopyFrom(node("If", ["flag"], ["y"], else_branch=inner, then_branch=inner))
        graph = graph.node[0].attribute[0].g
    return model


def test_deep_nesting_works_and_very_deep_nesting_is_refused():
    assert infer(nested(25))["y"].shape == ("n", 4)
    with pytest.raises(ortkit.ModelError, match="nests"):
        infer(nested(200))
