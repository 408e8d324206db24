"""Inference for one built-in operator: onnx's answer, refined where dims are symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import TypeVar

from onnx import TensorProto

from ortkit.ops import Op
from ortkit.shapes.formula import UndecidedError
from ortkit.shapes.rules.call import Call, Dims
from ortkit.shapes.rules.contents import with_contents
from ortkit.shapes.value import Value, tensor, typed

_T = TypeVar("_T")


@cache
def find_rule(name: str) -> Callable[[Call], Sequence[Dims | Value | None]]:
    """A rule gives the shapes of a node's first outputs. None withdraws even an output's rank.

    For an output with a dtype of its own, the rule gives a Value.
    """
    return resolve_name(f"{__name__}.{name}")  # type: ignore[no-any-return]


def refine(op: Op, op_type: str, call: Call, outputs: list[Value]) -> list[Value]:
    """Improve on what onnx says of a standard operator."""
    if op_type == "SplitToSequence" and call.has(1) and not call.get("keepdims", 1):
        return [typed(outputs[0].container)]  # the runtime may drop the axis that onnx keeps
    with suppress(UndecidedError):
        pairs = zip(outputs, _shapes(op, call) if op.shape else (), strict=False)
        refined = [_as_value(old.element, new) for old, new in pairs]
        outputs = [*refined, *outputs[len(refined) :]]
    return with_contents(op_type, call, outputs)


def infer_without_onnx(op: Op, op_type: str, call: Call) -> list[Value]:
    """The first outputs of an operator that onnx cannot infer."""
    if op.dtype is None:
        raise UndecidedError("it has no shape function; give it one with an ortkit.Operator")
    shapes, dtype = _shapes(op, call), op.dtype
    element = getattr(TensorProto, dtype) if isinstance(dtype, str) else call.input(dtype).element
    return with_contents(op_type, call, [_as_value(element, shape) for shape in shapes])


def _shapes(op: Op, call: Call) -> Sequence[Dims | Value | None]:
    return apply(find_rule(op.shape), call.select(*op.operands) if op.operands else call)


def _as_value(element: int, shape: Dims | Value | None) -> Value:
    return shape if isinstance(shape, Value) else tensor(element, shape)


def apply(rule: Callable[[Call], _T], call: Call) -> _T:
    """Run a rule. Rules take a node to be well formed, and one that is not has unknown outputs."""
    try:
        return rule(call)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UndecidedError(f"its inputs or attributes are not valid ({error!r})") from error
