"""Dims whose name is arithmetic on other dims, such as "height // 8" or "2*s0"."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS = {"floor": math.floor, "ceil": math.ceil, "ceiling": math.ceil}


def evaluate(formula: str, sizes: Mapping[str, int]) -> int | None:
    """The size that `formula` gives, or None if it is not arithmetic on the dims in `sizes`."""
    try:
        tree = ast.parse(formula.strip(), mode="eval").body
        return None if isinstance(tree, ast.Name) else max(0, math.floor(_value(tree, sizes)))
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError):
        return None


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return sizes[name]
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.Call(func=ast.Name(id=name), args=[argument]):
            return _FUNCTIONS[name](_value(argument, sizes))
    raise ValueError("not arithmetic")
