"""ONNX's own node tests through Session.run, beside the bare runtime. It needs onnx 1.24."""

import warnings
from collections import Counter

from harness import Targets

# isort: split
import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

import ortkit

engine = ortkit.Engine()


def run_bare(model, feeds):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"]).run(None, feeds)


def run_ortkit(model, feeds):
    return list(engine.session(model, provider="cpu", intra_threads=1).run(feeds).values())


def as_python(value):
    if isinstance(value, list):
        return [as_python(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def matches(actual, expected, case):
    if not isinstance(expected, np.ndarray):
        if expected is None or not isinstance(actual, list):
            return actual is expected
        pairs = zip(actual, expected, strict=False)
        return len(actual) == len(expected) and all(matches(*pair, case) for pair in pairs)
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return False
    if expected.dtype.kind in "OU":
        return actual.tolist() == expected.tolist()
    # As in ONNX's own runner, bfloat16 is allowed two units in its last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    return actual.dtype == expected.dtype and np.allclose(
        actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol, equal_nan=True
    )


def outcome(run, case):
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        try:
            feeds = dict(zip(names, as_python(list(inputs)), strict=True))
            actual = run(case.model.SerializeToString(), feeds)
        except Exception as error:
            return type(error).__name__
        if not matches(actual, as_python(list(outputs)), case):
            return "mismatch"
    return "passed"


if __name__ == "__main__":
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
        bare = {case.name: outcome(run_bare, case) for case in cases}
        ours = {case.name: outcome(run_ortkit, case) for case in cases}
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}, {len(cases)} cases")
    print("bare:  ", dict(Counter(bare.values()).most_common()))
    print("ortkit:", dict(Counter(ours.values()).most_common()))
    lost = [name for name in bare if bare[name] == "passed" != ours[name]]
    targets = Targets()
    targets.at_least("cases passed", Counter(ours.values())["passed"], 1740)
    targets.at_most("cases that only the bare runtime passes", len(lost), 0, " ".join(lost))
    targets.exit()
