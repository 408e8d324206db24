"""A provider that computes on the CPU, after `plant` has put faults into the graph it is given."""

import numpy as np
import onnx
import onnxruntime

from graphs import node
from ortkit.model import flow
from ortkit.plugin import ProviderInfo, hookimpl


def plant(graph):
    """Tests replace this."""


def spoil(graph, name, op_type="Add", operand=0.5):
    """Follows the node of this name or output with another, in any body too."""
    for index, each in enumerate(list(graph.node)):
        for body in flow.bodies(each):
            spoil(body, name, op_type, operand)
        if name in (each.name, each.output[0], each.op_type):
            value = each.output[0]
            each.output[0], amount = f"{value}/right", f"{value}/amount"
            graph.initializer.append(onnx.numpy_helper.from_array(np.float32(operand), amount))
            graph.node.append(node(op_type, [each.output[0], amount], [value], f"fault{index}"))
    flow.replace_nodes(graph, flow.in_order(graph.node))


def spoil_fusion(graph, first, second):
    """Spoils `second` only where it reads from `first`, whose result is not an output."""
    made_by, outputs = flow.producers(graph.node), {each.name for each in graph.output}
    hidden = {name for name, each in made_by.items() if each.op_type == first} - outputs
    for each in list(graph.node):
        if each.op_type == second and not hidden.isdisjoint(each.input):
            spoil(graph, each.output[0])


@hookimpl
def ortkit_provider_info():
    return ProviderInfo(name="faulty", api_version=1)


@hookimpl
def ortkit_compile(model):
    source = model.source
    proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    plant(proto.graph)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    names = [each.name for each in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))
