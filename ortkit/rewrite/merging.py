"""A decoder for the first step and one for the later steps, as the two branches of one model."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortkit.analysis.state.branch import Flag, with_state_read
from ortkit.model import flow
from ortkit.rewrite.editing import rebuild
from ortkit.rewrite.working import WorkingModel

_FLAG = "use_cache_branch"


def merge(first: WorkingModel, later: WorkingModel) -> WorkingModel:
    """One model with an If, in the form that optimum merges them into.

    Its branches reuse names, so a pass needs `WorkingModel.copy_of` it.
    """
    graphs = first.proto.graph, later.proto.graph
    inputs = {each.name: each for graph in reversed(graphs) for each in graph.input}
    outputs = list(first.proto.graph.output)
    branches = {
        f"{name}_branch": _as_branch(graph, outputs)
        for name, graph in zip(("else", "then"), graphs, strict=True)
    }
    choice = helper.make_node("If", [_FLAG], [each.name for each in outputs], **branches)
    flag = helper.make_tensor_value_info(_FLAG, TensorProto.BOOL, [1])
    opsets = flow.opset_versions(first.proto, later.proto)
    proto = helper.make_model(
        helper.make_graph([choice], "merged", [*inputs.values(), flag], outputs),
        ir_version=first.proto.ir_version,
        opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
    )
    return first.with_proto(proto)


def _as_branch(graph: GraphProto, outputs: list[ValueInfoProto]) -> GraphProto:
    """An output that it lacks, such as the cross-attention cache of a later step, is empty."""
    own, nodes = {each.name for each in graph.output}, list(graph.node)
    results = []
    for each in outputs:
        kind = each.type.tensor_type
        results.append(helper.make_tensor_value_info(each.name, kind.elem_type, None))
        if each.name not in own:
            shape = [dim.dim_value for dim in kind.shape.dim]
            empty = np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))
            value = numpy_helper.from_array(empty)
            nodes.append(helper.make_node("Constant", [], [each.name], value=value))
    return helper.make_graph(nodes, graph.name, [], results, graph.initializer)


def take_branch(merged: WorkingModel, flag: Flag, like: ModelProto) -> WorkingModel:
    """The branch for one value of the flag, with the inputs, outputs and metadata of `like`."""
    proto = with_state_read(merged.graph, flag).model
    for own, wanted in (
        (proto.graph.input, like.graph.input),
        (proto.graph.output, like.graph.output),
        (proto.metadata_props, like.metadata_props),
    ):
        del own[:]
        own.extend(wanted)
    rebuild(proto, [], [])
    return merged.with_proto(proto)
