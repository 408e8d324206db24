"""Finding out whether a caller's SessionOptions replace a weight, which they cannot be asked."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortkit import runtime
from ortkit.model.source import ModelSource

_LOG_FATAL_ONLY = 4


def replaces_fused_weights(settings: Any, original: ModelSource, fused: ModelSource) -> bool:
    """Whether `add_initializer` may have given a weight that fusion has copied into another."""
    from onnx import TensorProto, helper, numpy_helper

    from ortkit.model.reading import read_structure

    kept = {each.name for each in read_structure(fused).graph.initializer}
    names = [e.name for e in read_structure(original).graph.initializer if e.name not in kept]
    if (copy := runtime.copy_settings(settings)) is None:
        return True
    # A model of these weights alone, which gives them back unless they have been replaced.
    own = np.array([-123.25], np.float32)
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [f"{name}/read"]) for name in names],
        "weights",
        [],
        [helper.make_tensor_value_info(f"{name}/read", TensorProto.FLOAT, None) for name in names],
        [numpy_helper.from_array(own, name) for name in names],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    copy.enable_profiling, copy.optimized_model_filepath = False, ""
    copy.log_severity_level = _LOG_FATAL_ONLY
    copy.graph_optimization_level = runtime.load().GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        probe = runtime.session_class()(model.SerializeToString(), copy, [runtime.CPU_RUNTIME_NAME])
        return not all(np.array_equal(each, own) for each in probe.run(None, {}))
    except Exception:  # a replacement has another shape or type
        return True
