"""Where kernel nodes may stand in a graph, and what a kernel may do."""

import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import graphs
import ortkit
from graphs import node, tensor
from operators import DOMAIN, MIX, REPEAT, custom, model, operator, same_shape, sandwich

X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)
W = np.float32([1, 2, 3, 4])


def load(proto, *operators, **options):
    return ortkit.Engine(operators=operators or [REPEAT, MIX]).session(proto, **options)


def run(proto, *operators, feeds=None, **options):
    return load(proto, *operators, **options).run({"x": X} if feeds is None else feeds)["y"]


def copy(inputs, outputs, attributes):
    outputs[0][...] = inputs[0]


@pytest.mark.parametrize("order", [list, reversed])
def test_branches_that_split_and_join_in_any_order(provider, order):
    nodes = [
        node("Abs", ["x"], ["a"]),
        custom("Mix", ["a", "", "x", "x"], ["b", "", "c"]),
        custom("Mix", ["x"], ["d", "unused"]),
        node("Mul", ["b", "d"], ["e"]),
        custom("Mix", ["e", "c"], ["f"]),
        node("Sub", ["f", "a"], ["y"]),
        custom("Repeat", ["y"], ["dead"]),
    ]
    session = load(model(list(order(nodes))), provider=provider)
    b = abs(X) + 2 * X
    assert_array_equal(session.run({"x": X})["y"], b * X + b + 2 - abs(X))
    assert session.placement() == {provider: 3, "python": 3}


def test_a_size_that_the_runtime_foresees_wrongly_binds_no_later_step():
    window = {"kernel_shape": [2], "strides": [3], "pads": [1, 1], "ceil_mode": 1}
    nodes = [
        node("MaxPool", ["x"], ["a"], **window),
        custom("Mix", ["a"], ["b"]),
        node("Neg", ["b"], ["y"]),
    ]
    proto = graphs.model(nodes, [tensor("x", [1, 1, 5])], [tensor("y", None)], domains=[DOMAIN])
    assert_array_equal(run(proto, feeds={"x": np.float32([[[1, 2, 3, 4, 5]]])}), [[[-1, -4]]])


def test_weights_and_constants_feed_kernels_and_pieces(provider):
    nodes = [
        node("Constant", [], ["k"], value=numpy_helper.from_array(W * 10)),
        node("Neg", ["w"], ["minus"]),
        node("Add", ["x", "minus"], ["a"]),
        custom("Mix", ["a", "w", "k", "minus"], ["b"]),
        node("Mul", ["b", "minus"], ["y"]),
    ]
    session = load(model(nodes, weights={"w": W}), provider=provider)
    assert_array_equal(session.run({"x": X})["y"], (X + 9 * W) * -W)
    assert session.placement() == {provider: 2, "python": 1}  # the constants were folded


def test_a_random_value_is_drawn_once_per_run():
    nodes = [
        node("RandomUniform", [], ["r"], shape=[64]),
        custom("Mix", ["r"], ["a"]),
        node("Sub", ["a", "r"], ["y"]),
    ]
    session = load(model(nodes, [], [tensor("y", None), tensor("a", None)]))
    first, second = session.run({}), session.run({})
    assert not first["y"].any()
    assert (first["a"] != second["a"]).any()


@pytest.mark.parametrize("ir_version", [3, 9])
def test_a_weight_that_is_listed_as_an_input(ir_version):
    nodes = [custom("Mix", ["x", "w"], ["a"]), node("Mul", ["a", "w"], ["y"])]
    proto = model(nodes, [tensor("x", ["n", 4]), tensor("w", [4])], weights={"w": W})
    proto.ir_version = ir_version
    session = load(proto)
    assert list(session.inputs) == ["x"]
    assert_array_equal(session.run({"x": X})["y"], (X + W) * W)
    if ir_version > 3:
        assert_array_equal(session.run({"x": X, "w": -W})["y"], (X - W) * -W)


def test_external_weights_and_attributes(tmp_path, provider):
    def scale(inputs, outputs, attributes):
        outputs[0][...] = (inputs[0] + inputs[1]) * attributes["by"]

    big = np.arange(4096, dtype=np.float32)
    mine = custom("Mine", ["x", "w"], ["a"], by=numpy_helper.from_array(big))
    proto = model(
        [mine, node("Add", ["a", "v"], ["y"])], [tensor("x", [4096])], None, {"w": big, "v": -big}
    )
    path = tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", convert_attribute=True)
    result = run(path, operator(scale), feeds={"x": -big + 1}, provider=provider)
    assert_array_equal(result, 0 * big)
    with pytest.raises(ortkit.ModelError, match="Pass the model's path"):
        load(path.read_bytes(), operator(scale))
    (tmp_path / "w.bin").unlink()
    with pytest.raises(ortkit.ModelError, match=r"missing: 'w\.bin'"):
        load(path, operator(scale))


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_external_weights_and_attributes_behind_links_as_in_a_hub_cache(tmp_path):
    def scale(inputs, outputs, attributes):
        outputs[0][...] = (inputs[0] + inputs[1]) * attributes["by"]

    big = np.arange(4096, dtype=np.float32)
    mine = custom("Mine", ["x", "w"], ["a"], by=numpy_helper.from_array(big))
    proto = model(
        [mine, node("Add", ["a", "v"], ["y"])], [tensor("x", [4096])], None, {"w": big, "v": big}
    )
    blobs, path = tmp_path / "blobs", tmp_path / "snapshot" / "model.onnx"
    for folder in (blobs, path.parent):
        folder.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", convert_attribute=True)
    for file in list(path.parent.iterdir()):
        file.symlink_to(file.rename(blobs / f"hash-of-{file.name}"))
    assert_array_equal(run(path, operator(scale), feeds={"x": 1 - big}), 2 * big)


def choice(inner):
    """y = `inner`'s output t if flag is set, and otherwise x."""
    then = helper.make_graph([inner], "then", [], [tensor("t", None)])
    other = helper.make_graph([node("Identity", ["x"], ["e"])], "else", [], [tensor("e", None)])
    return node("If", ["flag"], ["y"], then_branch=then, else_branch=other, name="choose")


FLAGGED = [tensor("x", ["n", 4]), tensor("flag", [], bool)]


def test_a_later_body_captures_a_kernels_output_and_a_weight():
    nodes = [choice(node("Add", ["a", "w"], ["t"])), custom("Mix", ["x", "x"], ["a"])]
    session = load(model(nodes, FLAGGED, weights={"w": W}))
    assert_array_equal(session.run({"x": X, "flag": np.True_})["y"], 2 * X + W)
    assert_array_equal(session.run({"x": X, "flag": np.False_})["y"], X)


def with_functions(nodes, inputs=None):
    """Outer(x) = Inner(-x), and Inner(x) repeats x `count` times, by default 3."""
    opsets = [helper.make_opsetid(*entry) for entry in (("", 16), ("local", 1), (DOMAIN, 1))]
    repeat = custom("Repeat", ["in"], ["out"])
    repeat.attribute.append(onnx.AttributeProto(name="times", ref_attr_name="count", type="INT"))
    inner = helper.make_function("local", "Inner", ["in"], ["out"], [repeat], opsets)
    inner.attribute_proto.append(helper.make_attribute("count", 3))
    body = [node("Neg", ["in"], ["a"]), node("Inner", ["a"], ["out"], domain="local")]
    outer = helper.make_function("local", "Outer", ["in"], ["out"], body, opsets)
    inputs = inputs or [tensor("x", ["n", 4])]
    proto = graphs.model(nodes, inputs, [tensor("y", None)], domains=["local"])
    proto.functions.extend([inner, outer])
    return proto


def test_kernel_nodes_inside_local_functions():
    nodes = [
        node("Outer", ["x"], ["a"], domain="local"),
        node("Inner", ["a"], ["y"], domain="local", count=2),
    ]
    assert_array_equal(run(with_functions(nodes)), np.tile(-X, (1, 6)))


def test_a_kernel_inside_a_body_is_refused():
    direct = model([choice(custom("Mix", ["x"], ["t"]))], FLAGGED)
    called = with_functions([choice(node("Outer", ["x"], ["t"], domain="local"))], FLAGGED)
    for proto in (direct, called):
        with pytest.raises(ortkit.ModelError, match=r"control-flow body.*inside node 'choose'"):
            load(proto)


def test_a_sequence_passes_beside_a_kernel_but_not_into_one():
    def nodes(fed):
        return [
            node("SequenceConstruct", ["x"], ["items"]),
            custom("Mix", [fed], ["a"]),
            node("SequenceInsert", ["items", "a"], ["more"]),
            node("ConcatFromSequence", ["more"], ["y"], axis=0),
        ]

    assert_array_equal(run(model(nodes("x"))), np.vstack([X, X]))
    with pytest.raises(ortkit.ModelError, match="tensors only, and 'items' has the type sequence"):
        load(model(nodes("items")))


@pytest.mark.parametrize(
    "x", [np.array(["a", "é"], object), np.ones(3, ml_dtypes.bfloat16), np.array(True)]
)
def test_other_dtypes_and_scalars(x):
    nodes = [
        node("Identity", ["x"], ["a"]),
        custom("Mine", ["a"], ["b"]),
        node("Identity", ["b"], ["y"]),
    ]
    proto = model(nodes, [tensor("x", x.shape, x.dtype)], [tensor("y", x.shape, x.dtype)])
    assert_array_equal(run(proto, operator(copy), feeds={"x": x}), x, strict=True)


def positives(first):
    """The flat indices of the positive values, whose count only a run can tell."""

    def infer(ctx):
        if first:
            ctx.set_output_type(0, np.int64)
        ctx.set_output_shape(0, [(ctx.constant_input(0) > 0).sum()])
        ctx.set_output_type(0, np.int64)

    def kernel(inputs, outputs, attributes):
        outputs[0][...] = np.flatnonzero(inputs[0] > 0)

    return operator(kernel, infer)


def test_a_shape_may_depend_on_values_if_the_type_comes_first():
    proto = model([custom("Mine", ["x"], ["a"]), node("Cast", ["a"], ["y"], to=1)])
    assert run(proto, positives(first=True)).tolist() == [5, 6, 7]
    with pytest.raises(ortkit.ShapeError, match="set_output_type before anything else"):
        run(proto, positives(first=False))


def test_the_operator_is_chosen_by_opset():
    proto = model([custom("Mine", ["x"], ["y"])])
    versions = [operator(lambda i, o, a, v=v: o[0].fill(v), version=v) for v in (1, 3, 5)]
    proto.opset_import[1].version = 4
    assert run(proto, *versions).max() == 3


def test_a_kernel_may_replace_one_of_the_runtimes_operators():
    relu = ortkit.Operator("", "Relu", same_shape, kernel=copy)
    assert_array_equal(run(graphs.unary("Relu"), relu), X)


def test_what_a_kernel_leaves_unwritten_is_zero():
    session = load(model([custom("Mine", ["x"], ["y"])]), operator(lambda *_: None))
    for _ in range(20):
        np.full(X.size + 16, 9, np.float32)  # leaves a dirty block of that size to be reused
        assert not session.run({"x": X})["y"].any()


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda inputs, outputs, _: inputs[0].fill(0), "read-only"),
        (lambda inputs, outputs, _: inputs[1].fill(0), "read-only"),
        (lambda inputs, outputs, _: inputs[0] * 2, "fill its outputs in place"),
        (lambda inputs, outputs, _: outputs.__setitem__(0, X), "AttributeError"),
        (lambda *_: sys.exit(1), "SystemExit"),
        (lambda: None, "TypeError"),
    ],
)
def test_a_kernel_that_breaks_the_rules(kernel, reason):
    with pytest.raises(ortkit.RunError, match=reason):
        run(model([custom("Mine", ["x", "w"], ["y"])], weights={"w": W}), operator(kernel))


@pytest.mark.parametrize(
    ("infer", "reason"),
    [
        (lambda ctx: 1 / 0, "ZeroDivisionError"),
        (lambda ctx: None, "set_output_shape"),
        (lambda ctx: ctx.set_output_shape(0, (2**40, 2**40)), "too large"),
        (lambda ctx: ctx.set_output_shape(0, (2, 4, 1)), "declares 'y'"),
    ],
)
def test_a_shape_function_that_does_not_do(infer, reason):
    proto = model([custom("Mine", ["x"], ["y"])], None, [tensor("y", [None, None])])
    with pytest.raises(ortkit.ShapeError, match=reason):
        run(proto, operator(copy, infer))


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([custom("Mix", ["a"], ["y"]), node("Neg", ["y"], ["a"])], "cycle"),
        ([custom("Mix", ["nowhere"], ["y"])], "'nowhere'"),
        ([custom("Mix", ["x"], ["a"]), custom("Other", ["a"], ["y"])], "com.example:Other"),
    ],
)
def test_a_broken_graph(nodes, reason):
    with pytest.raises(ortkit.ModelError, match=reason):
        load(model(nodes))


def test_a_shape_function_alone_does_not_make_a_node_run():
    with pytest.raises(ortkit.ModelError, match="op_libraries"):
        load(sandwich(), operator(None, op_type="Repeat"))


def test_too_many_threads_over_all_the_pieces():
    nodes = [node("Identity", ["x"], ["v0"]), node("Identity", ["v40"], ["y"])]
    for step in range(40):
        nodes += [
            custom("Mix", [f"v{step}"], [f"m{step}"]),
            node("Neg", [f"m{step}"], [f"v{step + 1}"]),
        ]
    assert_array_equal(run(model(nodes), intra_threads=1), X)
    with pytest.raises(ortkit.OptionsError, match="41 pieces"):
        load(model(nodes), intra_threads=200)
