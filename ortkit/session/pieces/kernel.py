"""One node that runs in Python: its shape function sizes the outputs, and its kernel fills them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto

from ortkit._util.text import describe_error
from ortkit.errors import ModelError, RunError, ShapeError, TensorError
from ortkit.memory import host
from ortkit.memory.dtypes import Array, DType, element_of
from ortkit.memory.spec import Shape, TensorSpec, checked_shape
from ortkit.session.pieces.staged import read_only
from ortkit.shapes import Edge, Operator, ShapeContext
from ortkit.shapes.custom import OperatorNode


class Kernel:
    def __init__(
        self,
        operator: Operator,
        node: NodeProto,
        declared: Mapping[str, TypeProto],
        edges: Mapping[str, Edge],
        constants: Mapping[str, Array],
    ) -> None:
        """`edges` and `constants` are what is known of the node's inputs before any run."""
        assert operator.kernel is not None
        self._function = operator.kernel
        self._node = OperatorNode(operator, node, declared)
        self._input_slots, self._output_slots = tuple(node.input), tuple(node.output)

        self._check_tensors(edges)
        foreseen = OperatorNode(_forgiving(operator), node, declared).infer(
            [edges.get(name) for name in node.input], [constants.get(name) for name in node.input]
        )
        self.results = {n: edge for n, edge in zip(node.output, foreseen, strict=True) if edge}
        """What the nodes that follow are loaded to expect."""
        self._check_tensors(self.results)
        self._specs = {name: _as_spec(edge) for name, edge in self.results.items()}

    def run(self, values: Mapping[str, Any]) -> dict[str, Array]:
        inputs = tuple(read_only(values.get(name)) for name in self._input_slots)
        sizes = zip(self._output_slots, self._node.outputs_for(inputs), strict=True)
        results = {name: self._blank(name, *size) for name, size in sizes if size}
        # Views, so that a kernel that reshapes one in place changes nothing here.
        outputs = tuple(results[name].view() if name else None for name in self._output_slots)
        try:
            returned: object = self._function(inputs, outputs, self._node.attributes)
        except (Exception, SystemExit) as error:
            raise RunError(
                f"{self._node.label}: its kernel raised {describe_error(error)}."
            ) from error
        if returned is not None and not any(returned is output for output in outputs):
            raise RunError(
                f"{self._node.label}: its kernel returned a {type(returned).__name__}. It must "
                "fill its outputs in place, as in outputs[0][...] = result, and return nothing."
            )
        try:
            return {name: host.normalized(array) for name, array in results.items()}
        except TensorError as error:
            raise RunError(f"{self._node.label}: its kernel wrote bad text. {error}") from error

    def _blank(self, name: str, shape: Shape, dtype: DType) -> Array:
        """Zeros, so that an output which a kernel leaves unwritten shows no old memory."""
        expected = self._specs[name]
        if dtype != expected.dtype or not expected.admits(shape):
            raise ShapeError(
                f"{self._node.label}: its shape function makes {name!r} {Edge(shape, dtype)}, but "
                f"made it {expected} when the model was loaded. Have it call set_output_type "
                "before anything else, and give None for a dim that it cannot know yet."
            )
        try:
            array = host.empty(checked_shape(shape, element_of(dtype)), dtype)
        except TensorError as error:
            raise ShapeError(f"{self._node.label}: {name!r} is too large. {error}") from error
        if dtype.kind != "O":
            array.reshape(-1).view(np.uint8).fill(0)
        return array

    def _check_tensors(self, edges: Mapping[str, Edge]) -> None:
        for name, edge in edges.items():
            if edge.kind != "tensor":
                raise ModelError(
                    f"{self._node.label}: a Python kernel takes and gives tensors only, and "
                    f"{name!r} has the type {edge}. Convert it in the graph."
                )
            if edge.dtype is None:
                raise ShapeError(
                    f"{self._node.label}: the type of {name!r} is not known. Have its shape "
                    "function call set_output_type before anything else."
                )


def _forgiving(operator: Operator) -> Operator:
    """At load, a correct shape function may fail for want of a run's sizes. That is no error."""

    def infer(context: ShapeContext) -> None:
        try:
            operator.infer(context)
        except Exception:
            for index in range(context.output_count):
                context.set_output_shape(index, None)

    return dataclasses.replace(operator, infer=infer)


def _as_spec(edge: Edge) -> TensorSpec:
    assert edge.dtype is not None
    if edge.shape is None:
        return TensorSpec(None, edge.dtype)
    return TensorSpec(tuple(d if isinstance(d, int) else None for d in edge.shape), edge.dtype)
