"""Inference for one built-in operator: onnx's answer, refined where dims are symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ortkit.shapes.formula import UndecidedError
from ortkit.shapes.rules import extras, layout, models, slicing, windows
from ortkit.shapes.rules.call import Call
from ortkit.shapes.rules.contents import with_contents
from ortkit.shapes.value import Value, tensor, typed

_T = TypeVar("_T")
_REFINEMENTS = {**layout.RULES, **models.RULES, **slicing.RULES, **windows.RULES}


def refine(op_type: str, call: Call, outputs: list[Value]) -> list[Value]:
    """Improve on what onnx says of a standard operator."""
    if op_type == "SplitToSequence" and call.has(1) and not call.get("keepdims", 1):
        return [typed(outputs[0].container)]  # the runtime may drop the axis that onnx keeps
    if rule := _REFINEMENTS.get(op_type):
        try:
            shapes = apply(rule, call)
        except UndecidedError:
            shapes = []
        refined = [tensor(old.element, new) for old, new in zip(outputs, shapes, strict=False)]
        outputs = [*refined, *outputs[len(refined) :]]
    return with_contents(op_type, call, outputs)


def extra_outputs(domain: str, op_type: str, call: Call) -> Sequence[Value] | None:
    """The first outputs of an operator that onnx cannot infer, or None if there is no rule."""
    rule = extras.RULES.get(domain, {}).get(op_type)
    return None if rule is None else with_contents(op_type, call, apply(rule, call))


def apply(rule: Callable[[Call], _T], call: Call) -> _T:
    """Run a rule. Rules take a node to be well formed, and one that is not has unknown outputs."""
    try:
        return rule(call)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UndecidedError(f"its inputs or attributes are not valid ({error!r})") from error
