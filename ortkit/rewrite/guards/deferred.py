"""Moving a model's guards to its outputs, for a provider that compiles the graph as a whole.

The provider then keeps all that lies before them in one part. An engine that is given the file
directly may optimise the failing node away, as OpenVINO does, so a refused run also gives NaN.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ortkit.model import flow
from ortkit.model.guards import failing_name, passes_through, passing_name, refusal_in
from ortkit.rewrite.editing import rebuild
from ortkit.rewrite.guards.nodes import Nodes
from ortkit.rewrite.working import WorkingModel
from ortkit.runtime.fatal import GUARD_MARK

_HOLD_NAN = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def with_guards_last(
    model: WorkingModel, original: WorkingModel, limits: Mapping[str, float]
) -> WorkingModel:
    """Moves the guards that `guard_nodes` added to `original`, but for those in bodies.

    More guards keep each input in `limits` finite, and within that size.
    """
    own = [node for node in model.proto.graph.node if GUARD_MARK in node.name]
    guards = [n for n in own if passes_through(n) and n.output[0] not in original.scope_of]
    guarded = model.graph.downstream([*limits, *(guard.output[0] for guard in guards)])
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    outputs = [v for v in proto.graph.output if v.name in guarded - model.graph.inputs.keys()]
    if not outputs:
        return model

    names = {value.name: f"{value.name}/unchecked" for value in outputs}
    for node in flow.all_nodes(proto.graph.node):
        node.output[:] = [names.get(name, name) for name in node.output]
    for guard in guards:  # in running order, so a chain of them leads back to its first value
        names[guard.output[0]] = names.get(guard.input[0], guard.input[0])
    for node in flow.all_nodes(proto.graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]

    nodes = Nodes(f"{outputs[0].name}/last", model.opset)
    factor = nodes.constant([1], np.float32)
    for message, conditions in _conditions(guards, own).items():
        factor = _refusing(nodes, factor, conditions, message)
    for name, limit in limits.items():
        factor = _checking_input(nodes, factor, name, limit)
    factor = nodes.add("Squeeze", factor, nodes.constant([0]))
    for value in outputs:
        nodes += _multiplied(names[value.name], factor, value, model.opset)
    proto.graph.node.extend(nodes)
    rebuild(proto, [], [])
    return WorkingModel(proto, model.folder)


def _conditions(guards: Sequence[NodeProto], own: Sequence[NodeProto]) -> dict[str, list[str]]:
    """By message. A guard's condition is the one value that its check reads from outside."""
    made_by = flow.producers(node for node in own if not passes_through(node))
    conditions: dict[str, list[str]] = defaultdict(list)
    for guard in guards:
        nodes = flow.nodes_behind(guard.input[1:], made_by)
        [message] = filter(None, (refusal_in(node.name) for node in nodes))
        conditions[message] += [name for n in nodes for name in n.input if name not in made_by]
    return conditions


def _refusing(nodes: Nodes, factor: str, conditions: Sequence[str], message: str) -> str:
    """`factor`, which is 1, unless a condition is true. Then the run fails, or else it is 0 / 0."""
    flag = nodes.add("Cast", reduce(partial(nodes.add, "Or"), conditions), to=TensorProto.FLOAT)
    one = nodes.constant([1], np.float32)
    size = nodes.add("Cast", nodes.add("Add", flag, one), to=TensorProto.INT64)
    rest = nodes.add("Sub", nodes.add("Reshape", one, size, name=failing_name(message, size)), flag)
    return nodes.add("Mul", factor, nodes.add("Div", rest, rest))


def _checking_input(nodes: Nodes, factor: str, name: str, limit: float) -> str:
    floats = nodes.add("Cast", name, to=TensorProto.FLOAT)
    if limit == math.inf:
        total = nodes.add("ReduceSum", floats, keepdims=0)
        message = f"This int8 model cannot take the NaN or infinity in input {name!r}. Replace it."
        return _refusing(
            nodes, factor, [nodes.add("IsNaN", nodes.add("Sub", total, total))], message
        )
    message = (
        f"This int8 model takes input {name!r} up to a size of {limit:.3g}, and what it was given "
        "has a NaN or is larger. Optimize again with samples like it, or use the original."
    )
    # An NPU may miss this NaN. But `factor` is then no constant, and gives the nodes after it
    # shapes that only the run knows. So they stay on the host.
    factor = _refusing(nodes, factor, [_any(nodes, nodes.add("IsNaN", floats))], message)
    one = nodes.add("Cast", factor, to=TensorProto.INT64)
    flat = nodes.add("Reshape", floats, nodes.add("Mul", one, nodes.constant([-1])))
    is_within = nodes.add("LessOrEqual", nodes.add("Abs", flat), nodes.constant(limit, np.float32))
    faults = nodes.add("Cast", nodes.add("Not", is_within), to=TensorProto.FLOAT)
    count = nodes.add("Mul", nodes.add("ReduceSum", faults), factor)
    return _refusing(nodes, factor, [nodes.is_nonzero(count)], message)


def _any(nodes: Nodes, flags: str) -> str:
    count = nodes.add("ReduceSum", nodes.add("Cast", flags, to=TensorProto.FLOAT), keepdims=0)
    return nodes.add("Greater", count, nodes.constant(0, np.float32))


def _multiplied(value: str, factor: str, output: ValueInfoProto, opset: int) -> Nodes:
    nodes, kind = Nodes(output.name, opset), output.type.tensor_type.elem_type
    if kind in _HOLD_NAN:
        operands = [value, nodes.add("Cast", factor, to=kind)]
        nodes.append(helper.make_node("Mul", operands, [output.name], passing_name(output.name)))
    else:
        nodes.pass_on(value, nodes.add("Cast", factor, to=TensorProto.INT64))
    return nodes
