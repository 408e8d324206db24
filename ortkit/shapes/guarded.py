"""The form in which shape functions get symbolic dims."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import NoReturn

from ortkit.shapes.algebra import is_equal, is_less, maximum
from ortkit.shapes.formula import Dim, Formula, UndecidedError, as_dim, terms


class GuardedFormula(Formula):
    """A Formula that compares as the number it stands for, and refuses to guess.

    If `n == 1` were simply False, a shape function would take a branch that is wrong for some n.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Formula | numbers.Real):
            return super().__eq__(other)
        return self._decided(is_equal(as_dim(self), as_dim(other)), other)

    def __lt__(self, other: Dim) -> bool:
        return self._decided(is_less(as_dim(self), as_dim(other)), other)

    def __gt__(self, other: Dim) -> bool:
        return self._decided(is_less(as_dim(other), as_dim(self)), other)

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __ge__(self, other: Dim) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __abs__(self) -> Dim:
        return guard(maximum(as_dim(self), -as_dim(self)))

    def __lshift__(self, bits: int) -> Dim:
        return self * (1 << operator.index(bits))

    def __rshift__(self, bits: int) -> Dim:
        return self // (1 << operator.index(bits))

    def _needs_number(self, *_: object) -> NoReturn:
        raise UndecidedError(f"{self} is symbolic, and a number is needed")

    # What works on an int must not be an error here, even where it has no formula.
    __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = __invert__ = _needs_number
    __rlshift__ = __rrshift__ = __rpow__ = __round__ = __trunc__ = bit_length = _needs_number

    def __hash__(self) -> int:
        raise UndecidedError(f"{self} is symbolic, so it cannot be looked up")

    def _apply(self, operation: Callable[[Dim, Dim], Dim], left: object, right: object) -> Dim:
        return guard(super()._apply(operation, left, right))

    def _decided(self, answer: bool | None, other: object) -> bool:
        if answer is None:
            raise UndecidedError(f"how {self} compares with {other} depends on the sizes")
        return answer


def guard(dim: Dim) -> Dim:
    return dim if isinstance(dim, int) else GuardedFormula(terms(dim))
