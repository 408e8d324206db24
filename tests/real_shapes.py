"""Checking inferred shapes against real runs."""

import numpy as np
import onnx
import onnxruntime

import ortkit
from ortkit.model.source import locate
from ortkit.shapes import Formula, Operators, graph

Level = onnxruntime.GraphOptimizationLevel


def infer(model, inputs=None, dims=None, operators=(), **options):
    return graph.infer(locate(model), Operators(operators), inputs, dims, **options)


def load(model, level=Level.ORT_DISABLE_ALL, save_as=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(save_as or "")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def optimised(model, path, level=Level.ORT_ENABLE_ALL):
    """The graph that the runtime really runs."""
    load(model, level, save_as=path)
    return onnx.load(path)


def observer(model):
    """A function from feeds to every value of the main graph."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    listed = {each.name for each in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in listed)
    session = load(exposed)
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def sizes_in(model, feeds):
    """The size that `feeds` gives to each named dim."""
    return {
        dim.dim_param: size
        for each in model.graph.input
        if isinstance(feeds.get(each.name), np.ndarray)
        for dim, size in zip(each.type.tensor_type.shape.dim, feeds[each.name].shape, strict=False)
    }


def verdict(edge, shape, dtype, sizes=None):
    """Whether `edge` is "right", "wrong", or at least in part "unknown"."""
    if edge.dtype is not None and edge.dtype != dtype:
        return "wrong"
    if edge.shape is None:
        return "unknown"
    try:
        dims = [dim.evaluate(sizes) if isinstance(dim, Formula) else dim for dim in edge.shape]
    except ortkit.ShapeError:
        return "wrong"
    if len(dims) != len(shape) or any(a not in (None, b) for a, b in zip(dims, shape, strict=True)):
        return "wrong"
    return "unknown" if None in dims or edge.dtype is None else "right"


def verdicts(shapes, values, sizes=None):
    """The names of the tensors among `values`, by verdict."""
    names = {"right": [], "unknown": [], "wrong": []}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            names[verdict(shapes[name], value.shape, value.dtype, sizes)].append(name)
    return names
