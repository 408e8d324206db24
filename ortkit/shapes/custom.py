"""Calling a custom operator's shape function for one node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from ortkit._util.text import printable
from ortkit.errors import ShapeError
from ortkit.memory.dtypes import Array, DType, element_of
from ortkit.memory.spec import shapes_conflict
from ortkit.model.flow import node_name
from ortkit.shapes.context import CallState, MisuseError, ShapeContext
from ortkit.shapes.formula import UndecidedError
from ortkit.shapes.operators import Operator
from ortkit.shapes.protos import Attributes, declared_edge
from ortkit.shapes.results import Edge


class OperatorNode:
    """A node with its Operator. `declared` holds the types that the model gives its values."""

    def __init__(
        self,
        operator: Operator,
        node: onnx.NodeProto,
        declared: Mapping[str, onnx.TypeProto] | None = None,
    ) -> None:
        self.operator = operator
        self.label = printable(f"Node {node_name(node)!r} ({operator})")
        self.attributes = Attributes(node, operator.defaults)
        self._output_names = tuple(node.output)
        self._declared = [
            declared_edge((declared or {}).get(name, onnx.TypeProto())) for name in node.output
        ]

    def infer(
        self, inputs: Sequence[Edge | None], constants: Sequence[Array | None]
    ) -> list[Edge | None]:
        """The outputs, None for omitted ones. UndecidedError if the inputs say too little."""
        state = CallState(self.label, self.attributes, inputs, constants, self._output_names)
        try:
            returned = self.operator.infer(ShapeContext(state))
        except (UndecidedError, MisuseError):
            raise
        except Exception as error:
            raise ShapeError(
                f"{self.label}: its shape function raised {type(error).__name__}: {error}"
            ) from error
        finally:
            state.is_open = False
        if returned is not None and not state.shapes:
            raise ShapeError(
                f"{self.label}: its shape function returned a value, which nothing reads. "
                "Call ctx.set_output_shape(index, shape) instead."
            )
        return [
            self._output(state, index) if name else None
            for index, name in enumerate(self._output_names)
        ]

    def outputs_for(
        self, arrays: Sequence[Array | None]
    ) -> list[tuple[tuple[int, ...], DType] | None]:
        """The shape and dtype of each output, for these inputs. Omitted ones are None."""
        inputs = [None if a is None else Edge(a.shape, element_of(a.dtype).dtype) for a in arrays]
        try:
            outputs = self.infer(inputs, arrays)
        except UndecidedError as error:
            raise ShapeError(f"{self.label}: its outputs cannot be sized, as {error}.") from error
        return [self._concrete(index, edge) if edge else None for index, edge in enumerate(outputs)]

    def _output(self, state: CallState, index: int) -> Edge:
        declared = self._declared[index]
        if index not in state.shapes and declared.kind not in ("tensor", None):
            return declared
        first = state.inputs[0] if state.inputs else None
        choices = (state.dtypes.get(index), declared.dtype, first.dtype if first else None)
        edge = Edge(state.shapes.get(index), next((d for d in choices if d is not None), None))
        if _contradicts(edge, declared):
            raise ShapeError(
                f"{self.label}: its shape function makes output {index} {edge}, but the model "
                f"declares {self._output_names[index]!r} as {declared}. Correct one of them."
            )
        return edge

    def _concrete(self, index: int, edge: Edge) -> tuple[tuple[int, ...], DType]:
        shape = tuple(dim for dim in edge.shape or () if isinstance(dim, int))
        if shape != edge.shape or edge.dtype is None:
            method = "set_output_shape" if shape != edge.shape else "set_output_type"
            raise ShapeError(
                f"{self.label}: its shape function left output {index} as {edge}, and a kernel "
                f"needs it in full. Call {method}({index}, ...)."
            )
        return shape, edge.dtype


def _contradicts(edge: Edge, declared: Edge) -> bool:
    is_other_type = declared.dtype is not None and edge.dtype != declared.dtype
    is_container = declared.kind not in ("tensor", None)
    return is_container or is_other_type or shapes_conflict(edge.shape, declared.shape)
