"""Formulas without the terms that matter only for empty tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress

from ortkit.shapes.algebra import maximum
from ortkit.shapes.formula import Atom, Dim, UndecidedError, product, terms


def for_real_sizes(dim: Dim, may_be_zero: Collection[str] = (), *, broadcasts: bool = True) -> Dim:
    """A formula that equals `dim` wherever no tensor is empty.

    The dims named in `may_be_zero`, such as the length of a decoder's past, may still be 0.
    Without `broadcasts`, dims that meet in an elementwise operator are taken to be equal.
    """

    def simplify(atom: Atom) -> Dim:
        if atom.function is None:
            least = 0 if atom.text in may_be_zero else 1
            return Atom(atom.text, atom.kind, (least, math.inf)).as_dim()
        operands = [_rebuilt(operand, simplify) for operand in atom.operands]
        if atom.kind == "or" or (atom.kind == "broadcast" and not broadcasts):
            return operands[0]
        return maximum(*operands) if atom.kind == "broadcast" else atom.function(*operands)

    with suppress(UndecidedError, ZeroDivisionError):
        dim = _rebuilt(dim, simplify)
        # x[3:] is n - min(n, 3) long, and empty where the minimum is n. That leaves n - 3.
        for atom in _extremes(dim):
            kept = [each for each in atom.operands if _replaced(dim, atom, each) != 0]
            if len(kept) == 1:
                dim = _replaced(dim, atom, kept[0])
    return dim


def _rebuilt(dim: Dim, change: Callable[[Atom], Dim]) -> Dim:
    return sum(factor * product(map(change, atoms)) for atoms, factor in terms(dim))


def _replaced(dim: Dim, old: Atom, new: Dim) -> Dim:
    def change(atom: Atom) -> Dim:
        if atom == old or atom.function is None:
            return new if atom == old else atom.as_dim()
        return atom.function(*(_rebuilt(operand, change) for operand in atom.operands))

    return _rebuilt(dim, change)


def _extremes(dim: Dim) -> list[Atom]:
    """The minima and maxima in a formula, inner ones first."""
    atoms = [atom for monomial, _ in terms(dim) for atom in monomial]
    inner = [each for atom in atoms for operand in atom.operands for each in _extremes(operand)]
    return [*inner, *(atom for atom in atoms if atom.kind in ("min", "max"))]
