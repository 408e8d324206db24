"""Making inner values of a model into outputs, even from inside an If, a Loop or a Scan.

- A value of a branch that did not run is empty.
- A value of a Loop is a sequence, with the array of each iteration.
- A Scan cannot give a sequence, so it stacks the arrays. So does a Loop before opset 13.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from ortkit.errors import ModelError
from ortkit.memory.dtypes import element_of
from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.rewrite import bodies
from ortkit.rewrite.bodies import Scope
from ortkit.rewrite.working import WorkingModel
from ortkit.shapes import Edge

_FIRST_OPSET_CARRYING_SEQUENCES, _FIRST_OPSET_SCANNING_ONE_ROW = 13, 9


def showing(model: WorkingModel, values: Iterable[str]) -> WorkingModel:
    """A version with these values as outputs too. Read them with `arrays_of`."""
    proto, names = model.draft(), sorted(set(values))
    has_inner = any(model.scope_of[name].outer for name in names)
    show(proto, names, model.analysis.shapes if has_inner else {})
    return model.with_proto(proto)


def arrays_of(model: WorkingModel, value: str, outputs: Mapping[str, Any]) -> list[NDArray[Any]]:
    """What a shown value of `model` held, each time that one run computed it."""
    shown = outputs[value] if isinstance(outputs[value], list) else [outputs[value]]
    if _stacks(model.scope_of[value], model.opset):
        shown = [array for stack in shown for array in stack]
    return [array for array in shown if array.size]


def why_hidden(scope: Scope, opset: int) -> str | None:
    """Why the values of a scope cannot be shown, if they cannot."""
    for each in scope.outwards()[:-1]:
        kind = flow.operator_name(each.owner)
        if kind not in ("If", "Loop", "Scan") or (
            kind == "Scan" and opset < _FIRST_OPSET_SCANNING_ONE_ROW
        ):
            return f"it is inside a {kind}, whose values cannot be read"
        if each is not scope and _stacks(each, opset):
            return f"it is in a body within a {kind}, whose values cannot be read"
    return None


def show(model: ModelProto, values: Iterable[str], shapes: Mapping[str, Edge]) -> None:
    """Add tensors to a model's outputs, in place. Raises ModelError if `why_hidden` refuses.

    Names must be unique: see `make_names_unique`. A value in a body needs its dtype
    from `shapes`, and is otherwise taken to be float32.
    """
    top, opset = model.graph, flow.opset_versions(model).get("", 0)
    scope_of = bodies.scope_of(top)
    declared = {value.name: value for value in top.input}
    outputs = {value.name for value in top.output}
    swaps: dict[str, str] = {}
    for name in dict.fromkeys(each for each in values if each not in outputs):
        scope = scope_of[name]
        edge = shapes.get(name, Edge())
        if scope.outer is None:
            top.output.append(declared.get(name) or _declared(name, edge))
            continue
        if reason := why_hidden(scope, opset):
            raise ModelError(f"The value {name!r} cannot be an output: {reason}.")
        element = TensorProto.FLOAT if edge.dtype is None else element_of(edge.dtype).code
        result = _Route(name, element).out_of(scope, opset)
        top.output.append(ValueInfoProto(name=result))
        swaps |= {name: result, result: name}
    bodies.rename(top, swaps)  # so that each output has the name that was asked for
    for scope in reversed(bodies.scopes(top) if swaps else ()):
        flow.replace_nodes(scope.graph, flow.in_order(scope.graph.node))


def _declared(name: str, edge: Edge) -> ValueInfoProto:
    """The runtime works out an output's type, but a provider's own compiler may need it stated.

    Free dims get no names, since the runtime would trust those when it reuses memory.
    """
    if edge.dtype is None or edge.kind != "tensor":
        return ValueInfoProto(name=name)
    dims = [dim if isinstance(dim, int) else None for dim in edge.shape or ()]
    shape = None if edge.shape is None else dims
    return helper.make_tensor_value_info(name, element_of(edge.dtype).code, shape)


def _stacks(scope: Scope, opset: int) -> bool:
    kind = scope.owner.op_type
    return kind == "Scan" or (kind == "Loop" and opset < _FIRST_OPSET_CARRYING_SEQUENCES)


class _Route:
    """The nodes and outputs that take one value out to the main graph."""

    def __init__(self, value: str, element: int) -> None:
        self._value, self._element, self._count = value, element, 0

    def out_of(self, scope: Scope, opset: int) -> str:
        """Returns the name that it has there."""
        *around, top = scope.outwards()
        value = self._add(scope, "Identity", [self._value])  # it may be an output already
        if _stacks(scope, opset):
            value = self._stack(around.pop(0), value)
        if all(each.owner.op_type == "If" for each in around):
            for branch in around:
                value = self._leave_branch(branch, value, None)
            return value
        # One sequence is handed inwards through every loop, and comes back longer.
        so_far = {top: self._add(top, "SequenceEmpty", [], dtype=self._element)}
        for outer, each in pairwise([top, *reversed(around)]):
            so_far[each] = so_far[outer]
            if each.owner.op_type == "Loop":
                each.owner.input.append(so_far[outer])
                so_far[each] = self._name()
                each.graph.input.append(self._typed(so_far[each], is_sequence=True))
        value = self._add(around[0], "SequenceInsert", [so_far[around[0]], value])
        for each in around:
            if each.owner.op_type == "If":
                value = self._leave_branch(each, value, so_far[each])
            else:  # carried values come after the condition, and before those that are stacked
                carried = len(each.owner.input) - 2
                each.graph.output.insert(carried, self._typed(value, is_sequence=True))
                each.owner.output.insert(carried - 1, value := self._name())
        return value

    def _stack(self, scope: Scope, value: str) -> str:
        for each in scope.owner.attribute:
            if each.name in ("scan_output_axes", "scan_output_directions"):
                each.ints.append(0)
        scope.graph.output.append(self._typed(value, is_sequence=False))
        scope.owner.output.append(stacked := self._name())
        return stacked

    def _leave_branch(self, branch: Scope, value: str, so_far: str | None) -> str:
        """The other branch gives an empty tensor, or else the sequence `so_far` as it is."""
        graphs = [attribute(branch.owner, side) for side in ("then_branch", "else_branch")]
        other = Scope(graphs[graphs[0] is branch.graph])
        empty = helper.make_tensor("", self._element, [0], [])
        nothing = self._add(other, "Constant", [], value=empty)
        if so_far:  # Identity takes no sequence in opset 13
            longer = self._add(other, "SequenceInsert", [so_far, nothing])
            nothing = self._add(other, "SequenceErase", [longer])
        for scope, name in ((branch, value), (other, nothing)):
            scope.graph.output.append(self._typed(name, is_sequence=bool(so_far)))
        branch.owner.output.append(result := self._name())
        return result

    def _typed(self, name: str, *, is_sequence: bool) -> ValueInfoProto:
        kind = helper.make_tensor_type_proto(self._element, None)
        return helper.make_value_info(
            name, helper.make_sequence_type_proto(kind) if is_sequence else kind
        )

    def _add(self, scope: Scope, op_type: str, inputs: list[str], **attributes: Any) -> str:
        output = self._name()
        scope.graph.node.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def _name(self) -> str:
        self._count += 1
        return f"{self._value}/shown/{self._count}"
