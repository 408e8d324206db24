"""Comparing, combining and simplifying dims.

Apart from `for_real_sizes`, each answer holds at every size, 0 and 1 included.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress

from ortkit.shapes.formula import (
    Atom,
    Bounds,
    Dim,
    Formula,
    UndecidedError,
    as_atom,
    bounds,
    rebuilt,
    substitute,
    terms,
)

_PROOF_DEPTH = 3


def at_most(left: Dim, right: Dim) -> bool:
    """Whether `left <= right` can be proved. False says nothing."""
    return _never_negative(right - left, _PROOF_DEPTH)


def is_less(left: Dim, right: Dim) -> bool | None:
    """Whether `left < right`, or None if that depends on the sizes."""
    return True if at_most(left + 1, right) else False if at_most(right, left) else None


def is_equal(left: Dim, right: Dim) -> bool | None:
    """Whether `left == right`, or None if that depends on the sizes."""
    if left == right:
        return True
    return False if at_most(left + 1, right) or at_most(right + 1, left) else None


def minimum(*dims: Dim) -> Dim:
    kept = _without_redundant(_flatten("min", dims), at_most)
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _combine("min", "min({0})", kept, (min(lows), min(highs)), minimum)


def maximum(*dims: Dim) -> Dim:
    kept = _without_redundant(_flatten("max", dims), lambda a, b: at_most(b, a))
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _combine("max", "max({0})", kept, (max(lows), max(highs)), maximum)


def ceil_divide(top: Dim, bottom: int) -> Dim:
    return (top + bottom - 1) // bottom


def unless_zero(size: Dim, fallback: Dim) -> Dim:
    """`size or fallback`, for two dims that are not negative."""
    if isinstance(size, int):
        return size or fallback
    if size == fallback or at_most(1, size) or _vanishes_with(size, fallback):
        return size
    text = f"({size} or {fallback})"
    limits = (min(1, max(0, bounds(fallback)[0])), math.inf)
    return Atom(text, "or", limits, (size, fallback), unless_zero).as_dim()


def broadcast(*dims: Dim) -> Dim:
    """The size to which `dims` broadcast, in any run in which they do."""
    sizes = [dim for dim in _flatten("broadcast", dims) if dim != 1]
    numbers: list[Dim] = [size for size in sizes if isinstance(size, int)]
    if len(numbers) > 1:
        raise UndecidedError(f"the sizes {numbers} do not broadcast")
    kept = numbers or _without_redundant(sizes, _is_one_only_with) or [1]
    # Not max alone: 0 with 1 gives 0.
    return _combine("broadcast", "(max({0})*min(1, {0}))", kept, (0, math.inf), broadcast)


def broadcast_shapes(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(broadcast(*column) for column in columns)[::-1]


def _never_negative(dim: Dim, depth: int) -> bool:
    if bounds(dim)[0] >= 0:
        return True
    for monomial, factor in terms(dim) if depth else ():
        if len(monomial) == 1 and monomial[0].operands:
            rest = dim - factor * monomial[0].as_dim()
            return _never_negative_by_cases(rest, factor, monomial[0], depth - 1)
    return False


def _never_negative_by_cases(rest: Dim, factor: int, atom: Atom, depth: int) -> bool:
    """Whether `rest + factor*atom >= 0`, going by what the atom is made of."""
    if atom.kind == "//":
        top, bottom = atom.operands
        if not isinstance(bottom, int):
            return False
        worst = top if factor < 0 else top - bottom + 1
        return _never_negative(bottom * rest + factor * worst + bottom - 1, depth)
    # The atom equals one of its operands. An extreme is also bounded by each of them.
    cases = (_never_negative(rest + factor * operand, depth) for operand in atom.operands)
    return any(cases) if atom.kind == ("max" if factor > 0 else "min") else all(cases)


def _is_one_only_with(size: Dim, other: Dim) -> bool:
    """Whether `other` is 1 wherever `size` is, so that broadcasting never stretches `size`."""
    atom = as_atom(size)
    if atom and atom.function is None and _at(other, atom.text, 1) == 1:
        return True
    return at_most(2, size)


def _vanishes_with(size: Formula, other: Dim) -> bool:
    """Whether `other` is 0 wherever `size` is."""
    (monomial, _), *more = terms(size)
    return not more and all(a.function is None and _at(other, a.text, 0) == 0 for a in monomial)


def _at(dim: Dim, name: str, size: int) -> Dim | None:
    try:
        return substitute(dim, {name: size})
    except (UndecidedError, ZeroDivisionError):
        return None


def _flatten(kind: str, dims: Iterable[Dim]) -> list[Dim]:
    flat: list[Dim] = []
    for dim in dims:
        atom = as_atom(dim)
        flat += atom.operands if atom and atom.kind == kind else [dim]
    return list(dict.fromkeys(flat))


def _without_redundant(dims: list[Dim], replaces: Callable[[Dim, Dim], bool]) -> list[Dim]:
    kept: list[Dim] = []
    for dim in dims:
        if not any(replaces(other, dim) for other in kept):
            kept = [*(other for other in kept if not replaces(dim, other)), dim]
    return kept


def _combine(
    kind: str, template: str, dims: list[Dim], limits: Bounds, function: Callable[..., Dim]
) -> Dim:
    if len(dims) == 1:
        return dims[0]
    operands = tuple(sorted(dims, key=lambda dim: (isinstance(dim, int), str(dim))))
    text = template.format(", ".join(map(str, operands)))
    return Atom(text, kind, limits, operands, function).as_dim()


def for_real_sizes(dim: Dim, may_be_zero: Collection[str] = (), *, broadcasts: bool = True) -> Dim:
    """A formula that equals `dim` wherever no tensor is empty.

    The dims named in `may_be_zero`, such as the length of a decoder's past, may still be 0.
    Without `broadcasts`, dims that meet in an elementwise operator are taken to be equal.
    """

    def simplify(atom: Atom) -> Dim:
        if atom.function is None:
            least = 0 if atom.text in may_be_zero else 1
            return Atom(atom.text, atom.kind, (least, math.inf)).as_dim()
        operands = [rebuilt(operand, simplify) for operand in atom.operands]
        if atom.kind == "or" or (atom.kind == "broadcast" and not broadcasts):
            return operands[0]
        return maximum(*operands) if atom.kind == "broadcast" else atom.function(*operands)

    with suppress(UndecidedError, ZeroDivisionError):
        dim = rebuilt(dim, simplify)
        # x[3:] is n - min(n, 3) long, and empty where the minimum is n. That leaves n - 3.
        for atom in _extremes(dim):
            kept = [each for each in atom.operands if _replaced(dim, atom, each) != 0]
            if len(kept) == 1:
                dim = _replaced(dim, atom, kept[0])
    return dim


def _replaced(dim: Dim, old: Atom, new: Dim) -> Dim:
    def change(atom: Atom) -> Dim:
        if atom == old or atom.function is None:
            return new if atom == old else atom.as_dim()
        return atom.function(*(rebuilt(operand, change) for operand in atom.operands))

    return rebuilt(dim, change)


def _extremes(dim: Dim) -> list[Atom]:
    """The minima and maxima in a formula, inner ones first."""
    atoms = [atom for monomial, _ in terms(dim) for atom in monomial]
    inner = [each for atom in atoms for operand in atom.operands for each in _extremes(operand)]
    return [*inner, *(atom for atom in atoms if atom.kind in ("min", "max"))]
