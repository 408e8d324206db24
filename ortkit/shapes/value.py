"""What inference carries from node to node."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ortkit.memory.dtypes import Array
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.shapes.formula import Dim, is_known, unknown
from ortkit.shapes.protos import declared_edge, dtype_of, read_tensor, tensor_types
from ortkit.shapes.results import Edge

_LONGEST_FORMULA = 500  # characters; without a limit, each node could double the work
_LARGEST_SIZE = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Value:
    """What holds for one value in every run. A dim that is not known is a symbol of its own."""

    element: int = onnx.TensorProto.UNDEFINED
    shape: tuple[Dim, ...] | None = None
    contents: Array | None = None
    """Known items. Numbers and flags that are known only in part are objects: Dim or None."""
    container: onnx.TypeProto | None = None
    """The type of a sequence, a map or an optional. The fields above are for tensors."""
    is_fed: bool = False
    """Whether its contents depend on those of the model's inputs, or on chance."""
    varies: bool = False
    """Whether its shape does."""

    @property
    def is_typed(self) -> bool:
        return bool(self.element) or self.container is not None

    @property
    def lacks_rank(self) -> bool:
        return self.shape is None and self.container is None

    @property
    def is_exact(self) -> bool:
        """Whether it is a tensor whose shape follows from the named dims."""
        return self.shape is not None and all(map(is_known, self.shape))

    @property
    def constant(self) -> Array | None:
        """The contents, if all of them are known."""
        if self.contents is None or self.element == onnx.TensorProto.STRING:
            return self.contents
        return None if self.contents.dtype == object else self.contents

    @property
    def item(self) -> Dim | None:
        """Its only item, if it has just one and that is known."""
        contents = self.contents
        return contents.item() if contents is not None and contents.size == 1 else None

    def dims(self) -> list[Dim]:
        """The formulas and sizes that appear in its shape or its contents."""
        is_partial = self.contents is not None and self.constant is None
        items = self.contents.flat if is_partial and self.contents is not None else ()
        return [*(self.shape or ()), *(item for item in items if item is not None)]

    def edge(self) -> Edge:
        if self.container is not None:
            return declared_edge(self.container)
        is_tensor = self.element or self.shape is not None
        return Edge(self.shape, dtype_of(self.element), kind="tensor" if is_tensor else None)


def tensor(element: int, shape: Iterable[Dim | None] | None) -> Value:
    """A tensor in which each dim that is None, out of range or too long becomes a new unknown."""
    return Value(element, None if shape is None else tuple(map(_usable, shape)))


def stored(proto: onnx.TensorProto) -> Value:
    """An initializer or a Constant, with its contents if it is small and at hand."""
    value = tensor(proto.data_type, proto.dims)
    if proto.data_location == proto.EXTERNAL or math.prod(proto.dims) > MOST_VALUES_KEPT:
        return value
    try:
        return replace(value, contents=read_tensor(proto))
    except (ValueError, TypeError, LookupError):  # malformed, which is for the runtime to report
        return value


def typed(declared: onnx.TypeProto | None) -> Value:
    """A value of a declared type. The runtime enforces the type but not the shape."""
    if declared is None or declared.WhichOneof("value") in (None, "tensor_type"):
        return Value(declared.tensor_type.elem_type if declared else 0)
    container = onnx.TypeProto()
    container.CopyFrom(declared)
    for each in tensor_types(container):
        each.ClearField("shape")
    return Value(container=container)


def either(first: Value, second: Value) -> Value:
    """What holds for a value that is one of two."""
    if first.container is not None or second.container is not None:
        same = first.container == second.container
        value = first if same else typed(first.container or second.container)
    else:
        shape = None
        if first.shape is not None and second.shape is not None:
            shape = _common_shape(first.shape, second.shape)
        value = tensor(first.element or second.element, shape)
        if _same_contents(first, second):
            value = replace(value, contents=first.contents)
    return replace(
        value, is_fed=first.is_fed or second.is_fed, varies=first.varies or second.varies
    )


def is_short(dim: Dim) -> bool:
    return (
        abs(dim) <= _LARGEST_SIZE + 1 if isinstance(dim, int) else len(str(dim)) <= _LONGEST_FORMULA
    )


def _usable(dim: Dim | None) -> Dim:
    if isinstance(dim, int):
        return dim if 0 <= dim <= _LARGEST_SIZE else unknown()
    return dim if dim is not None and is_short(dim) else unknown()


def _common_shape(first: tuple[Dim, ...], second: tuple[Dim, ...]) -> list[Dim | None] | None:
    if len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def _same_contents(first: Value, second: Value) -> bool:
    if first.contents is None or second.contents is None:
        return False
    return first.contents is second.contents or np.array_equal(first.contents, second.contents)
