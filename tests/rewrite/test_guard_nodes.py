"""A guard passes its value on or fails with its message, and analyses look through it."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.rewrite.guards import guard_nodes
from pools import largest_batch, together

MESSAGE = "Input 'x' is above 100. Scale it down."


def guarded(shape, after=None, weights=None, output=None, opset=17):
    """y = after(x), which is refused if any of x is above 100."""
    nodes = [
        node("ReduceMax", ["x"], ["most"], keepdims=0),
        node("Greater", ["most", "limit"], ["too_high"]),
        *guard_nodes("x", "too_high", "safe", MESSAGE, opset=opset),
        after or node("Neg", ["safe"], ["y"]),
    ]
    weights = {"limit": np.float32(100), **(weights or {})}
    ports = [tensor("x", shape)], [tensor("y", output or shape)]
    return graphs.model(nodes, *ports, weights, opset=opset)


@pytest.mark.parametrize("opset", [7, 13, 21])
@pytest.mark.parametrize("shape", [(), (3,), ("n",), ("n", 3), (3, 3)])
def test_a_guard_passes_or_refuses(engine, provider, opset, shape):
    session = engine.session(guarded(shape, opset=opset), provider=provider)
    x = np.full([3] * len(shape), 7, np.float32)
    with pytest.raises(ortkit.LimitError) as refusal:
        session.run({"x": np.full_like(x, 107)})
    assert str(refusal.value) == MESSAGE
    np.testing.assert_array_equal(session.run({"x": x})["y"], -x)


def test_a_guard_is_valid_and_passes_an_empty_value(engine):
    model = guarded(("n", 3))
    onnx.checker.check_model(model, full_check=True)
    assert engine.session(model, provider="cpu").run({"x": np.zeros((0, 3), "f")})["y"].size == 0


def test_a_guard_survives_the_fusion_of_reshapes_and_reads_well_on_the_bare_runtime():
    model = guarded((2, 3), node("Reshape", ["safe", "flat"], ["y"]), {"flat": [6]}, (6,))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.raises(Exception, match=f"Refused: {MESSAGE}"):
        session.run(None, {"x": np.full((2, 3), 101, np.float32)})


def test_shapes_are_inferred_through_a_guard(engine):
    model = guarded(("n", 3), output=(None, None))
    assert onnxruntime.InferenceSession(model.SerializeToString()).get_outputs()[0].shape == [
        "n",
        3,
    ]
    assert str(engine.infer_shapes(guarded(("n", 3)))["y"].shape[0]) == "n"


def test_a_pool_merges_and_pads_and_fails_only_the_offender(engine):
    batching = ortkit.Batching(max_batch=8, pad={"length": 0})
    pool = engine.pool(guarded(("n", "length")), provider="cpu", pool_size=1, batching=batching)
    good = [{"x": np.full((1, length), length, np.float32)} for length in (4, 5, 6)]
    *answers, refused = together(pool, [*good, {"x": np.full((1, 5), 101, np.float32)}])
    assert str(refused.exception()) == MESSAGE
    for futures in (answers, together(pool, good)):
        for feeds, future in zip(good, futures, strict=True):
            np.testing.assert_array_equal(future.result()["y"], -feeds["x"])
    assert largest_batch(pool) == 3
