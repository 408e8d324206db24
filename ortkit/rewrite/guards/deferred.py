"""Moving a model's guards to its outputs, for a provider that compiles the graph as a whole.

The provider then keeps all that lies before them in one part. An engine that is given the file
directly may optimise the failing node away, as OpenVINO does, so a refused run also gives NaN.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

from ortkit.model import flow
from ortkit.model.guards import failing_name, passes_through, passing_name, refusal_in
from ortkit.rewrite.editing import Editor, rebuild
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

    named = Editor(model, "checks").name
    names = {value.name: named(value.name, "before") for value in outputs}
    _bypass(proto, guards, names)
    nodes = Nodes(named(outputs[0].name, "last"), model.opset)
    factor = nodes.constant([1], np.float32)
    for message, conditions in _conditions(guards, own).items():
        condition = reduce(partial(_on_device, nodes, "Or"), conditions)
        flag = _on_device(nodes, "Cast", condition, to=TensorProto.FLOAT)
        factor = _refusing(nodes, factor, flag, message)
    for name, limit in limits.items():
        if limit < math.inf:
            factor = _checking_size(nodes, factor, name, limit)
        else:
            factor = _checking_finite(nodes, factor, name)
    factor = nodes.add("Squeeze", factor, nodes.constant([0]))
    for value in outputs:
        nodes += _multiplied(names[value.name], factor, value, model.opset)
    proto.graph.node.extend(nodes)
    rebuild(proto, [], [])
    return model.with_proto(proto)


def _bypass(proto: ModelProto, guards: Sequence[NodeProto], renamed: Mapping[str, str]) -> None:
    """Renames some values, and has the readers of each guard read what it would pass on."""
    names = dict(renamed)
    for guard in guards:  # in running order, so a chain of them leads back to its first value
        names[guard.output[0]] = names.get(guard.input[0], guard.input[0])
    for node in flow.all_nodes(proto.graph.node):
        node.output[:] = [renamed.get(name, name) for name in node.output]
        node.input[:] = [names.get(name, name) for name in node.input]


def _conditions(guards: Sequence[NodeProto], own: Sequence[NodeProto]) -> dict[str, list[str]]:
    """By message. A guard's condition is the one value that its check reads from outside."""
    made_by = flow.producers(node for node in own if not passes_through(node))
    conditions: dict[str, list[str]] = defaultdict(list)
    for guard in guards:
        nodes = flow.nodes_behind(guard.input[1:], made_by)
        [message] = filter(None, (refusal_in(node.name) for node in nodes))
        conditions[message] += [name for n in nodes for name in n.input if name not in made_by]
    return conditions


def _refusing(nodes: Nodes, factor: str, flag: str, message: str) -> str:
    """`factor`, which is 1, if the float `flag` is 0. If it is 1, the run fails or gives 0 / 0."""
    one = nodes.constant([1], np.float32)
    size = nodes.add("Cast", nodes.add("Add", flag, one), to=TensorProto.INT64)
    rest = nodes.add("Sub", nodes.add("Reshape", one, size, name=failing_name(message, size)), flag)
    return nodes.add("Mul", factor, nodes.add("Div", rest, rest))


def _checking_finite(nodes: Nodes, factor: str, name: str) -> str:
    add = partial(_on_device, nodes)
    total = add("ReduceSum", add("Cast", name, to=TensorProto.FLOAT), keepdims=0)
    flag = add("Cast", add("IsNaN", add("Sub", total, total)), to=TensorProto.FLOAT)
    message = f"This int8 model cannot take the NaN or infinity in input {name!r}. Replace it."
    return _refusing(nodes, factor, flag, message)


def _checking_size(nodes: Nodes, factor: str, name: str, limit: float) -> str:
    add, as_float = nodes.add, partial(nodes.add, "Cast", to=TensorProto.FLOAT)
    message = (
        f"This int8 model takes input {name!r} up to a size of {limit:.3g}, and what it was given "
        "has a NaN or is larger. Optimize again with samples like it, or use the original."
    )

    def refusing(count: str) -> str:
        flag = as_float(add("Greater", count, nodes.constant(0, np.float32)))
        return _refusing(nodes, factor, flag, message)

    # An NPU may miss this NaN. But `factor` is then no constant, and gives the nodes after it
    # shapes that only the run knows. So they stay on the host.
    floats = as_float(name)
    factor = refusing(add("ReduceSum", as_float(add("IsNaN", floats)), keepdims=0))
    shape = add("Mul", add("Cast", factor, to=TensorProto.INT64), nodes.constant([-1]))
    sizes = add("Abs", add("Reshape", floats, shape))
    faults = add("Not", add("LessOrEqual", sizes, nodes.constant(limit, np.float32)))
    return refusing(add("Mul", add("ReduceSum", as_float(faults)), factor))


def _on_device(nodes: Nodes, op_type: str, *inputs: str, **attributes: Any) -> str:
    """Adds a node without a guard's name, which would keep it from a provider's own SDK."""
    return nodes.add(op_type, *inputs, name=f"{nodes.result} {len(nodes)}", **attributes)


def _multiplied(value: str, factor: str, output: ValueInfoProto, opset: int) -> Nodes:
    """Integers have no NaN, so they only wait for the checks."""
    nodes, kind = Nodes(value, opset), output.type.tensor_type.elem_type
    if kind in _HOLD_NAN:
        nodes.add("Mul", value, nodes.add("Cast", factor, to=kind), name=passing_name(value))
    else:
        nodes.pass_on(value, nodes.add("Cast", factor, to=TensorProto.INT64))
    nodes[-1].output[0] = output.name
    return nodes
