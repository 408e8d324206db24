"""The least and the greatest item that an integer value can hold, in any run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeAlias

from onnx import NodeProto, TensorProto, numpy_helper

from ortkit import ops
from ortkit.errors import ShapeError
from ortkit.model.graph import attribute, operand
from ortkit.ops import Trait
from ortkit.shapes.algebra import at_most, maximum, minimum
from ortkit.shapes.formula import Dim
from ortkit.shapes.value import Value, is_short

Bounds: TypeAlias = tuple[Dim, Dim]

_WIDE = (TensorProto.INT32, TensorProto.INT64)
_LARGEST = 2**31 - 1  # within this, no sum or cast wraps around


class IntegerBounds:
    """Follows nodes, which must come in running order. Sizes are taken to fit in an int32."""

    def __init__(self, values: Mapping[str, Value], known: Mapping[str, Bounds]) -> None:
        self._values, self._known = values, dict(known)

    def inside(self, values: Mapping[str, Value], own: Iterable[str]) -> IntegerBounds:
        """For a body, whose `own` names hide the same names outside it."""
        hidden = set(own)
        return IntegerBounds(values, {k: v for k, v in self._known.items() if k not in hidden})

    def of(self, name: str) -> Bounds | None:
        value = self._value(name)
        if value.element == TensorProto.BOOL:
            return 0, 1
        is_integer = value.element in _WIDE or (
            value.constant is not None and value.constant.dtype.kind in "iu"
        )
        if is_integer and value.constant is not None and value.constant.size:
            return int(value.constant.min()), int(value.constant.max())
        items = list(value.contents.flat) if is_integer and value.contents is not None else []
        if items and all(item is not None for item in items):
            return _spanning((item, item) for item in items)
        return self._known.get(name)

    def within(self, name: str, low: Dim, high: Dim) -> bool:
        found = self.of(name)
        return found is not None and at_most(low, found[0]) and at_most(found[1], high)

    def excludes(self, name: str, item: int) -> bool:
        if (constant := self._value(name).constant) is not None:
            return item not in constant.ravel().tolist()
        found = self.of(name)
        if found is not None and item < -_LARGEST and not isinstance(found[0], int):
            return True
        return found is not None and (at_most(item + 1, found[0]) or at_most(found[1], item - 1))

    def follow(self, node: NodeProto) -> None:
        for index, name in enumerate(() if node.domain else node.output):
            if self._value(name).element in _WIDE:
                # A malformed node is for the runtime to report.
                with suppress(ShapeError, LookupError, TypeError):
                    if (found := self._result(node, index)) and all(map(_is_modest, found)):
                        self._known[name] = found

    def _result(self, node: NodeProto, index: int) -> Bounds | None:
        op_type, operands = node.op_type, [self.of(name) for name in node.input]
        if ops.has(node, Trait.MOVES) or op_type == "Cast":
            return operands[0]
        if op_type in ("ArgMax", "ArgMin") or (op_type, index) == ("TopK", 1):
            axis = attribute(node, "axis", -index)
            return 0, (self._value(node.input[0]).shape or ())[axis] - 1
        if op_type == "ConstantOfShape":
            item = int(numpy_helper.to_array(attribute(node, "value")).item())
            return item, item
        if op_type == "Mod" and not attribute(node, "fmod") and (divisor := operands[1]):
            return (0, divisor[1] - 1) if at_most(0, divisor[0]) else None
        if op_type == "Clip" and operand(node, 2) and operands[1] and operands[2]:
            return minimum(operands[1][0], operands[2][0]), operands[2][1]
        known = [each for each in operands[op_type == "Where" :] if each]
        if len(known) < len(operands) - (op_type == "Where"):
            return None
        if op_type in ("Where", "Concat", "Min", "Max"):
            return _spanning(known)
        if op_type == "Range":
            return (known[0][0], known[1][1] - 1) if at_most(1, known[2][0]) else None
        return _arithmetic(op_type, *known) if op_type in ("Add", "Sub", "Mul") else None

    def _value(self, name: str) -> Value:
        return self._values.get(name) or Value()


def _arithmetic(op_type: str, left: Bounds, right: Bounds) -> Bounds | None:
    if op_type == "Add":
        return left[0] + right[0], left[1] + right[1]
    if op_type == "Sub":
        return left[0] - right[1], left[1] - right[0]
    if at_most(0, left[0]) and at_most(0, right[0]):
        return left[0] * right[0], left[1] * right[1]
    return None


def _spanning(bounds: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*bounds, strict=True)
    return minimum(*lows), maximum(*highs)


def _is_modest(bound: Dim) -> bool:
    return abs(bound) <= _LARGEST if isinstance(bound, int) else is_short(bound)
