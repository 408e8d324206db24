"""Dims that follow from others: by the graph's equations, or by a name such as "height // 8"."""

import ast
import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ortkit.analysis.dims import EXTENTS, Dim, Kind
from ortkit.analysis.equal_dims import solve
from ortkit.analysis.roles import COMPANIONS, Role
from ortkit.analysis.signature import InputSignature
from ortkit.shapes import Formula

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS = {"floor": math.floor, "ceil": math.ceil, "ceiling": math.ceil}


def find_derived_dims(
    signature: InputSignature, pinned: Collection[str], free: Collection[str]
) -> dict[str, int | Formula]:
    """Those of the `free` dims that follow others, each as a formula of those before it."""
    equations = [e for e in signature.equations if all(n in pinned or n in free for n in e.names)]
    with_name = defaultdict(list)
    for equation in equations:
        for name in equation.names:
            with_name[name].append(equation)
    # The benchmark sets the batch, so it follows nothing.
    settled = {*pinned, *(dim.name for dim in signature.of_kind(Kind.BATCH))}
    derived: dict[str, int | Formula] = {}

    def propagate(pending: deque[Formula]) -> None:
        while pending:
            equation = pending.popleft()
            if len(names := equation.names - settled) == 1:
                [name] = names
                if solution := solve(equation, name):
                    derived[name] = solution[0] // solution[1]
                    settled.add(name)
                    pending.extend(with_name[name])

    data = (e for e in signature.inputs if e.role not in COMPANIONS and e.role is not Role.WEIGHTS)
    in_data = {dim.name for each in data for dim in each.dims}

    def rank(dim: Dim) -> tuple[bool, bool, bool, int]:
        # A dim that another is a multiple of goes first, so that no division leaves a remainder.
        is_factor = any((s := solve(e, dim.name)) and s[1] > 1 for e in with_name[dim.name])
        order = (*EXTENTS[:-1], dim.kind).index(dim.kind)
        return not is_factor, not dim.demanded, dim.name not in in_data, order

    propagate(deque(equations))
    for dim in sorted((signature.dims[name] for name in free), key=rank):
        settled.add(dim.name)
        propagate(deque(with_name[dim.name]))
    return derived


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
