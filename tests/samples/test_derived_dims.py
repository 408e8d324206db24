"""Dims follow each other where the graph ties them, and only there."""

import numpy as np
import pytest
from onnx import helper

from graphs import model, node, tensor
from ortkit.errors import InputError

I64 = np.int64
Y = [tensor("y", None)]


def shapes(workload, items=None):
    return [np.shape(value) for value in workload.feeds(items).values()]


def at_once(workload):
    assert not [guess for guess in workload.guesses if guess.startswith("rejected")]
    return shapes(workload)


def decoder(named=True):
    """Attends to an encoder's states, and has 100 positions for its past and new tokens."""
    nodes = [
        node("Shape", ["past_key"], ["start"], start=2, end=3),
        node("Shape", ["input_ids"], ["count"], start=1),
        node("Add", ["start", "count"], ["end"]),
        node("Slice", ["positions", "start", "end", "zero"], ["placed"]),
        node("Gather", ["words", "input_ids"], ["embedded"]),
        node("Add", ["embedded", "placed"], ["queries"]),
        node("Transpose", ["encoder_hidden_states"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["queries", "keys"], ["y"]),
    ]
    inputs = [
        tensor("input_ids", ["batch", "target_length" if named else None], I64),
        tensor("encoder_hidden_states", ["batch", "source_length" if named else None, 8]),
        tensor("past_key", ["batch", 1, "past_length", 8]),
    ]
    weights = {"words": np.ones((50, 8), "f"), "positions": np.ones((100, 8), "f"), "zero": [0]}
    return model(nodes, inputs, Y, weights)


@pytest.mark.parametrize("size", [7, 1500])
@pytest.mark.parametrize("dim", ["source_length", "encoder_hidden_states[1]"])
def test_an_encoders_length_leaves_the_decoders_alone(workload, dim, size):
    found = workload(decoder(dim.isidentifier()), dims=[f"{dim}={size}"])
    assert at_once(found) == [(1, 50), (1, size, 8), (1, 1, 50, 8)]


def test_the_past_gives_way_to_the_new_tokens(workload):
    found = workload(decoder(), dims=["target_length=100"])
    assert at_once(found) == [(1, 100), (1, 64, 8), (1, 1, 0, 8)]
    with pytest.raises(InputError, match=r"100 tokens\. Try --dim target_length=90\.$"):
        workload(decoder(), dims=["target_length=95", "past_length=10", "source_length=1500"])


@pytest.mark.parametrize(
    "tie", [node("Add", ["a", "b"], ["y"]), node("Concat", ["a", "b"], ["y"], axis=2)]
)
@pytest.mark.parametrize("dim", ["time", "other"])
def test_dims_that_meet_follow_each_other(workload, tie, dim):
    inputs = [tensor("a", ["n", "time", 4]), tensor("b", ["n", "other", 4])]
    assert at_once(workload(model([tie], inputs, Y), dims=[f"{dim}=37"])) == [(1, 37, 4)] * 2


def test_a_mask_follows_its_ids_without_a_graph_to_say_so(workload, accepting):
    proto = accepting(tensor("input_ids", ["s0", "s1"], I64), tensor("mask", ["s2", "s3"], I64))
    for dim in ("s1", "s3"):
        assert at_once(workload(proto, dims=[f"{dim}=9"])) == [(1, 9)] * 2


def test_a_tie_that_cannot_be_read_is_found_by_trying(workload):
    inputs = [tensor("a", [1, "time", 4]), tensor("b", [1, "frames", 4])]
    proto = model([node("Einsum", ["a", "b"], ["y"], equation="ntc,ntc->n")], inputs, Y)
    assert shapes(workload(proto, dims=["time=37"])) == [(1, 37, 4)] * 2


def test_a_tie_in_a_branch_that_is_not_taken_can_be_broken(workload):
    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [tensor("out", None)])

    taken = branch(node("Reshape", ["b", "target"], ["out"]))
    other = branch(node("Add", ["a", "b"], ["out"]))
    nodes = [node("If", ["use_it"], ["y"], then_branch=taken, else_branch=other)]
    inputs = [tensor("a", [1, "time"]), tensor("b", [1, "frames"]), tensor("use_it", [], bool)]
    proto = model(nodes, inputs, Y, {"target": [256]})
    assert shapes(workload(proto, dims=["time=5"], values=["use_it=true"]))[1] == (1, 256)


# Operator, attributes, the data's declared shape, and the shapes of all inputs.
WEIGHTED = [
    ("MatMul", {}, [None, 37], [(1, 37), (37, 128)]),
    ("MatMul", {}, [None, 5, None], [(1, 5, 256), (256, 128)]),
    ("Gemm", {"transB": 1}, [None, 37], [(1, 37), (128, 37), (128,)]),
    ("Conv", {}, [None, 5, 9, 9], [(1, 5, 9, 9), (128, 5, 3, 3), (128,)]),
    ("Conv", {"kernel_shape": [5, 2]}, [None] * 4, [(1, 3, 224, 224), (128, 3, 5, 2)]),
    ("Conv", {"group": 3}, [None, 6, 9], [(1, 6, 9), (3, 2, 3), (3,)]),
    ("Conv", {"group": 7}, [None, None, 9], [(1, 7, 9), (7, 1, 3)]),
    ("ConvTranspose", {}, [None, 5, 9], [(1, 5, 9), (5, 128, 3), (128,)]),
    ("BatchNormalization", {}, [None, 5, 9], [(1, 5, 9), *[(5,)] * 4]),
    ("LayerNormalization", {}, [None, 37], [(1, 37), (37,), (37,)]),
    ("GRU", {"hidden_size": 7}, [9, None, 5], [(9, 1, 5), (1, 21, 5), (1, 21, 7), (1, 42)]),
]


@pytest.mark.parametrize(("op", "attributes", "declared", "expected"), WEIGHTED)
def test_weights_are_sized_by_their_operator(workload, op, attributes, declared, expected):
    weights = [tensor(f"w{i}", [None] * len(shape)) for i, shape in enumerate(expected[1:])]
    inputs = [tensor("x", declared), *weights]
    found = workload(model([node(op, [v.name for v in inputs], ["y"], **attributes)], inputs, Y))
    assert at_once(found) == expected
    assert (list(found.batch_axes), found.items) == (["x"], 1)


def layers():
    nodes = [
        node("Flatten", ["x"], ["flat"]),
        node("Transpose", ["w"], ["turned"]),
        node("MatMul", ["flat", "turned"], ["product"]),
        node("Add", ["product", "b"], ["hidden"]),
        node("MatMul", ["hidden", "last"], ["y"]),
    ]
    inputs = [tensor("x", [None, 3, None]), tensor("w", [None, None]), tensor("b", [None])]
    return model(nodes, inputs, Y, {"last": np.ones((11, 2), "f")})


@pytest.mark.parametrize("flags", [{"dims": ["x[2]=7"]}, {"shapes": ["w=11x21"]}])
def test_weights_fit_the_layers_on_both_sides(workload, flags):
    found = workload(layers(), **flags)
    assert at_once(found) == [(1, 3, 7), (11, 21), (11,)]
    assert shapes(found, 4) == [(4, 3, 7), (11, 21), (11,)]


def test_weights_on_the_left_size_the_leading_dim(workload):
    nodes, weights = [node("MatMul", ["w", "x"], ["y"])], {"w": np.ones((2, 37), "f")}
    assert at_once(workload(model(nodes, [tensor("x", [None, 5])], Y, weights))) == [(37, 5)]


def test_an_input_multiplied_by_itself_is_not_weights(workload):
    nodes = [node("Transpose", ["x"], ["t"]), node("MatMul", ["x", "t"], ["y"])]
    assert workload(model(nodes, [tensor("x", [None, 4])], Y)).batch_axes == {"x": 0}
