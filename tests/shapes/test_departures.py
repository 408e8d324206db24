"""Nodes for which the runtime and onnx's inference disagree. The run decides."""

import numpy as np
import pytest

import graphs
from graphs import node
from ortkit import runtime
from real_shapes import infer, observer, sizes_in, verdicts

FEEDS = {"x": np.ones((1, 4, 6, 1), np.float32), "length": np.array(10, np.int64)}
WEIGHTS = {
    "one": np.int64(1),
    "scalar": np.float32(1),
    "no_axes": np.int64([]),
    "sizes": np.int64([3, 3]),
    "empty": np.ones((1, 1, 0, 1), np.float32),
    "slope": np.ones((2, 1, 1, 1), np.float32),
}
KEEPING_RATIO = {"axes": [-3, -2], "keep_aspect_ratio_policy": "not_smaller"}
CASES = {
    "Squeeze": [node("Squeeze", ["x", "no_axes"], ["y"])],
    "NonZero": [node("NonZero", ["scalar"], ["y"])],
    "PRelu": [node("PRelu", ["x", "slope"], ["y"])],
    "Concat": [node("Concat", ["empty", "x"], ["y"], axis=2)],
    "DFT": [node("DFT", ["x", "length"], ["y"])],
    "Resize": [node("Resize", ["x", "", "", "sizes"], ["y"], **KEEPING_RATIO)],
    "SplitToSequence": [
        node("SplitToSequence", ["x", "one"], ["parts"], axis=1, keepdims=0),
        node("SequenceAt", ["parts", "one"], ["y"]),
    ],
}


@pytest.mark.parametrize("inputs", [None, {"x": FEEDS["x"].shape}])
@pytest.mark.parametrize("case", CASES)
def test_no_shape_is_wrong(case, inputs):
    if case == "Resize" and runtime.load().__version__ < "1.32":
        pytest.skip("older runtimes refuse this graph, so there is no run to compare with")
    declared = [graphs.tensor("x", list("abcd")), graphs.tensor("length", [], np.int64)]
    model = graphs.model(CASES[case], declared, [], WEIGHTS, opset=20)
    values = observer(model)(FEEDS)
    assert not verdicts(infer(model, inputs), values, sizes_in(model, FEEDS))["wrong"]
