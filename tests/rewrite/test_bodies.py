"""Showing and lowering what is inside If, Loop and Scan."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from graphs import model, node, tensor
from ortkit.accuracy import metrics
from ortkit.errors import ModelError
from ortkit.model import flow
from ortkit.model.source import locate
from ortkit.rewrite import bodies
from ortkit.rewrite.saving import save
from ortkit.rewrite.showing import arrays_of, showing
from ortkit.rewrite.working import WorkingModel

RANDOM = np.random.default_rng(0)
MATRIX, OTHER = RANDOM.normal(0, 1 / 8, (2, 64, 64)).astype(np.float32)


def body(nodes, inputs, outputs, **weights):
    tensors = [from_array(array, name) for name, array in weights.items()]
    return onnx.helper.make_graph(nodes, "body", inputs, outputs, tensors)


def choice(value, output, flag="flag", second=MATRIX):
    """Each branch has its own copy of a weight, one as an initializer and one as a Constant."""
    product, result = node("MatMul", ["bent", "w"], [output]), [tensor(output, None)]
    constant = node("Constant", [], ["w"], value=from_array(second))
    first = body([node("Relu", [value], ["bent"]), product], [], result, w=MATRIX)
    other = body([constant, node("Abs", [value], ["bent"]), product], [], result)
    return node("If", [flag], [output], then_branch=first, else_branch=other)


def loop(nodes, start="x", output="y", prefix=""):
    """`nodes` make "after" from "before". It also stacks its steps, which nothing reads."""
    step, go, again, before, after, counted = (
        prefix + name for name in ("step", "go", "again", "before", "after", "counted")
    )
    copies = [node("Identity", [go], [again]), node("Identity", [step], [counted])]
    inputs = [tensor(step, [], np.int64), tensor(go, [], bool), tensor(before, None)]
    outputs = [tensor(again, [], bool), tensor(after, None), tensor(counted, [], np.int64)]
    inner = body([*copies, *nodes], inputs, outputs)
    return node("Loop", ["steps", "", start], [output, f"{output}/steps"], body=inner)


def scan(nodes):
    """`nodes` make "after" from "before", which is a row of x."""
    inner = body(nodes, [tensor("before", [64])], [tensor("after", [64])])
    return node("Scan", ["x"], ["y"], body=inner, num_scan_inputs=1, scan_output_axes=[0])


def whole(*nodes, opset=17):
    inputs = [tensor("x", ["n", 64]), tensor("flag", [], bool), tensor("steps", [], np.int64)]
    weights = {"outer": OTHER, "one": np.int64(1)}
    return model(nodes, inputs, [tensor("y", ["m", 64])], weights, opset=opset)


def feeds(flag=True, steps=3, rows=4):
    x = RANDOM.normal(size=(rows, 64)).astype(np.float32)
    return {"x": x, "flag": np.array(flag), "steps": np.array(steps, np.int64)}


PRODUCT = node("MatMul", ["before", "outer"], ["after"])
GROWING = [
    node("Concat", ["before", "x"], ["longer"], axis=0),
    node("MatMul", ["longer", "outer"], ["after"]),
]
FIRST_STEP = node("Less", ["step", "one"], ["is_first"])
NESTED = whole(loop([FIRST_STEP, choice("before", "after", "is_first")]))


@pytest.fixture
def shown(engine, tmp_path):
    def shown(proto, values, given):
        working = WorkingModel.copy_of(locate(proto), tmp_path)
        outputs = engine.session(showing(working, values).source, provider="cpu").run(given)
        expected = engine.session(proto, provider="cpu").run(given)["y"]
        np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)
        return [arrays_of(working, name, outputs) for name in values]

    return shown


@pytest.mark.parametrize("flag", [True, False])
def test_only_the_branch_that_ran_shows_its_values(shown, flag):
    given = feeds(flag)
    # Attributes are sorted by name, so the else branch comes first and keeps its names.
    of_else, of_then = shown(whole(choice("x", "y")), ["bent", "bent_"], given)
    expected = np.maximum(given["x"], 0) if flag else np.abs(given["x"])
    np.testing.assert_array_equal(of_then if flag else of_else, [expected])
    assert not (of_else if flag else of_then)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_loop_shows_each_iteration_whatever_its_shape(shown, steps):
    longer, before, step = shown(
        whole(loop(GROWING), opset=13), ["longer", "before", "step"], feeds(steps=steps)
    )
    assert [len(each) for each in longer] == [8, 12, 16][:steps]
    assert [len(each) for each in before] == [4, 8, 12][:steps]
    assert step == list(range(steps))


def test_bodies_within_a_loop_show_each_time_that_they_ran(shown):
    assert list(map(len, shown(NESTED, ["bent", "bent_"], feeds()))) == [2, 1]
    inner = loop([node("Neg", ["inner before"], ["inner after"])], "before", "after", "inner ")
    assert len(*shown(whole(loop([inner])), ["inner after"], feeds())) == 9


def test_a_scan_and_an_old_loop_show_each_iteration(shown):
    given = feeds()
    np.testing.assert_array_equal(*shown(whole(scan([PRODUCT])), ["before"], given), given["x"])
    [before] = shown(whole(loop([PRODUCT]), opset=11), ["before"], given)
    np.testing.assert_allclose(before[:2], [given["x"], given["x"] @ OTHER], atol=1e-5)


def test_a_branch_within_a_scan_is_left_alone(lower, shown):
    proto = whole(scan([choice("before", "after")]))
    with pytest.raises(ModelError, match="within a Scan"):
        shown(proto, ["bent"], feeds())
    assert sum("within a Scan" in why for why in lower(proto, [feeds()])[0].skipped.values()) == 2


@pytest.mark.parametrize("is_int8", [False, True], ids=["float16", "int8"])
@pytest.mark.parametrize(
    "proto",
    [whole(choice("x", "y", second=OTHER)), whole(loop(GROWING)), whole(scan([PRODUCT])), NESTED],
    ids=["If", "Loop", "Scan", "nested"],
)
def test_layers_in_bodies_are_lowered(lower, engine, tmp_path, proto, is_int8):
    samples = [feeds(flag, rows=20) for flag in (True, False)]
    lowering, lowered = lower(proto, samples if is_int8 else None)
    assert lowering.layers
    assert not lowering.skipped
    assert [each.op_type for each in lowered.proto.graph.node] == [proto.graph.node[0].op_type]
    save(lowered, tmp_path / "new.onnx", external=False)
    onnx.checker.check_model(tmp_path / "new.onnx", full_check=True)
    assert (tmp_path / "new.onnx").stat().st_size < 0.8 * 2 * MATRIX.nbytes
    old, new = (engine.session(each, provider="cpu") for each in (proto, tmp_path / "new.onnx"))
    for given in (feeds(True), feeds(False)):
        assert metrics.cosine(old.run(given)["y"], new.run(given)["y"]) > 0.999


def test_equal_weights_of_two_branches_become_one(tmp_path):
    working = WorkingModel.copy_of(locate(whole(choice("x", "y"))), tmp_path)
    top, *branches = (each.graph for each in bodies.scopes(working.proto.graph))
    assert [len(each.initializer) for each in (top, *branches)] == [1, 0, 0]


def test_a_branch_that_no_sample_took_stays_as_it_was(lower, engine):
    proto, given = whole(choice("x", "y")), feeds(False)
    lowering, lowered = lower(proto, [feeds(True, rows=20)])
    assert (len(lowering.layers), len(lowering.skipped)) == (1, 1)
    old, new = (engine.session(each, provider="cpu") for each in (proto, lowered.source))
    np.testing.assert_array_equal(old.run(given)["y"], new.run(given)["y"])


def test_a_layer_before_a_loop_is_not_moved_into_it(lower):
    _, lowered = lower(
        whole(
            node("MatMul", ["x", "outer"], ["once"]),
            loop([node("Add", ["before", "once"], ["after"])]),
        )
    )
    [inner] = flow.bodies(lowered.proto.graph.node[-1])
    assert "MatMul" not in {each.op_type for each in inner.node}


def test_what_a_loop_carries_follows_the_inputs_that_it_takes_in(lower, engine):
    """Its first value is a constant, but the later ones may be as loud as x."""
    nodes = [node("MatMul", ["before", "outer"], ["mixed"]), node("Add", ["mixed", "x"], ["after"])]
    proto = whole(loop(nodes, start="zeros"))
    proto.graph.initializer.append(from_array(np.zeros((1, 64), np.float32), "zeros"))
    _, lowered = lower(proto, [feeds(rows=100) for _ in range(3)])
    loud = feeds()
    loud["x"] *= 100
    old, new = (engine.session(each, provider="cpu") for each in (proto, lowered.source))
    assert metrics.cosine(old.run(loud)["y"], new.run(loud)["y"]) > 0.999
