"""Symbolic dims: polynomials with whole coefficients, kept in one normal form.

Whatever is not a sum or a product, such as a name, `n // 2` or `min(n, 512)`, is an Atom, which
the polynomial treats as a variable. A result with no variable left is a plain int.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from ortkit._util.text import format_names
from ortkit.errors import ShapeError

Dim: TypeAlias = "int | Formula"
"""A size, or a formula of named sizes."""
Monomial: TypeAlias = "tuple[Atom, ...]"
Bounds: TypeAlias = tuple[float, float]

_MOST_TERMS = 256
_serial_numbers = itertools.count()


class UndecidedError(ShapeError):
    """The answer depends on something that is not known. Inference takes that as "unknown"."""


class RejectedError(UndecidedError):
    """onnx finds the node invalid. Inference goes on, since the runtime may be less strict."""


@dataclass(frozen=True, order=True)
class Atom:
    """A variable of a polynomial: a symbol, or `function` applied to `operands`."""

    text: str
    kind: str
    bounds: Bounds = field(default=(0, math.inf), compare=False)
    operands: tuple[Dim, ...] = field(default=(), compare=False)
    function: Callable[..., Dim] | None = field(default=None, compare=False)

    def as_dim(self) -> Dim:
        return polynomial([((self,), 1)])

    def substitute(self, sizes: Mapping[str, int]) -> Dim:
        if self.function is None:
            return sizes[self.text] if self.text in sizes else self.as_dim()
        return self.function(*(substitute(operand, sizes) for operand in self.operands))


class Formula:
    """A dim that is a function of named dims. It supports `+`, `-`, `*`, `//` and `%`.

    Its text is Python arithmetic, and it compares equal to that text.
    """

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self._terms = terms

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the dims that it depends on."""
        return frozenset(symbol.text for symbol in self._symbols)

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        """Compute the formula's value.

        Args:
            sizes: A size for each of `names`.

        Raises:
            ShapeError: A size is missing, or the formula divides by zero.
        """
        if missing := self.names - sizes.keys():
            raise ShapeError(f"To evaluate {self}, give a size to {format_names(sorted(missing))}.")
        try:
            return int(substitute(self, {name: int(sizes[name]) for name in self.names}))
        except ZeroDivisionError:
            raise ShapeError(f"{self} divides by zero at these sizes.") from None

    @cached_property
    def _symbols(self) -> frozenset[Atom]:
        atoms = {atom for monomial, _ in self._terms for atom in monomial}
        inner = (dim._symbols for a in atoms for dim in a.operands if isinstance(dim, Formula))
        return frozenset(atom for atom in atoms if atom.function is None).union(*inner)

    @cached_property
    def _text(self) -> str:
        if (atom := as_atom(self)) and (atom.function is None or atom.kind == "//"):
            return atom.text
        added_first = sorted(self._terms, key=lambda term: (term[1] < 0, not term[0]))
        text = " ".join(_term_text(*term) for term in added_first)
        return text[2:] if text[0] == "+" else f"-{text[2:]}"

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Formula):
            return self._terms == other._terms
        return isinstance(other, str) and other == self._text

    def __index__(self) -> int:
        raise UndecidedError(f"{self} is symbolic, and a number is needed")

    def __add__(self, other: Dim) -> Dim:
        return self._apply(_add, self, other)

    def __sub__(self, other: Dim) -> Dim:
        return self._apply(_subtract, self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return self._apply(_subtract, other, self)

    def __mul__(self, other: Dim) -> Dim:
        return self._apply(_multiply, self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return self._apply(_divide, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self._apply(_divide, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __rdivmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return other // self, other % self

    def __neg__(self) -> Dim:
        return self * -1

    def __pow__(self, exponent: int) -> Dim:
        if not isinstance(exponent, numbers.Integral) or exponent < 0:
            raise UndecidedError(f"{self} to the power of {exponent} is not a whole number")
        return product([self] * exponent)

    def __truediv__(self, other: object) -> Dim:
        raise UndecidedError(f"{self} is symbolic, so it can be divided with // but not with /")

    __radd__, __rmul__, __rtruediv__ = __add__, __mul__, __truediv__

    def _apply(self, operation: Callable[[Dim, Dim], Dim], left: object, right: object) -> Dim:
        return operation(as_dim(left), as_dim(right))


def symbol(name: str) -> Dim:
    return Atom(name, "name").as_dim()


def unknown() -> Dim:
    """A size of which nothing is known, except that it equals itself."""
    return Atom(f"?{next(_serial_numbers)}", "unknown").as_dim()


def is_known(dim: Dim) -> bool:
    """Whether `dim` follows from the named dims alone."""
    return isinstance(dim, int) or not unknowns_in(dim)


def unknowns_in(dim: Dim) -> frozenset[Atom]:
    symbols = () if isinstance(dim, int) else dim._symbols
    return frozenset(atom for atom in symbols if atom.kind == "unknown")


def as_dim(number: object) -> Dim:
    """A plain int or a plain Formula."""
    if isinstance(number, Formula):
        return number if type(number) is Formula else Formula(number._terms)
    if isinstance(number, numbers.Integral):
        return int(number)
    raise UndecidedError(f"a symbolic dim combines with whole numbers only, not with {number!r}")


def as_atom(dim: Dim) -> Atom | None:
    match terms(dim):
        case [((Atom() as atom,), 1)]:
            return atom
    return None


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim._terms if isinstance(dim, Formula) else (((), dim),)


def polynomial(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    """The sum of `parts`, each a product of sorted atoms with its coefficient."""
    total: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = sorted(term for term in total.items() if term[1])
    return Formula(tuple(kept)) if any(monomial for monomial, _ in kept) else total.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result *= dim
    return result


def substitute(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    if isinstance(dim, int) or dim.names.isdisjoint(sizes):
        return dim
    return rebuilt(dim, lambda atom: atom.substitute(sizes))


def rebuilt(dim: Dim, change: Callable[[Atom], Dim]) -> Dim:
    """`dim` with each of its atoms replaced by what `change` gives for it."""
    return sum(factor * product(map(change, atoms)) for atoms, factor in terms(dim))


def bounds(dim: Dim) -> Bounds:
    """Limits between which `dim` lies. They may be loose."""
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms(dim):
        ends: list[float] = [coefficient]
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in ends for b in atom.bounds]  # 0*inf is 0
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def operand_text(dim: Dim) -> str:
    """The text of `dim`, in brackets unless it is safe beside any operator."""
    atom = as_atom(dim)
    return _factor_text(atom) if atom else str(dim) if isinstance(dim, int) else f"({dim})"


def _factor_text(atom: Atom) -> str:
    needs_brackets = atom.kind == "//" or (atom.kind == "name" and not atom.text.isidentifier())
    return f"({atom.text})" if needs_brackets else atom.text


def _term_text(monomial: Monomial, coefficient: int) -> str:
    number = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
    return ("- " if coefficient < 0 else "+ ") + "*".join([*number, *map(_factor_text, monomial)])


def _add(left: Dim, right: Dim) -> Dim:
    return polynomial([*terms(left), *terms(right)])


def _subtract(left: Dim, right: Dim) -> Dim:
    return polynomial([*terms(left), *((monomial, -c) for monomial, c in terms(right))])


def _multiply(left: Dim, right: Dim) -> Dim:
    if len(terms(left)) * len(terms(right)) > _MOST_TERMS:
        raise UndecidedError("the formula grows too long")
    pairs = itertools.product(terms(left), terms(right))
    return polynomial((tuple(sorted(m + n)), c * d) for (m, c), (n, d) in pairs)


def _divide(top: Dim, bottom: Dim) -> Dim:
    if isinstance(bottom, int):
        return _divide_by_number(top, bottom) if bottom >= 0 else _divide_by_number(-top, -bottom)
    if top == bottom:
        return 1
    if len(bottom._terms) == 1:
        factors, number = Counter(bottom._terms[0][0]), bottom._terms[0][1]
        if all(factors <= Counter(monomial) for monomial, _ in terms(top)):
            rest = [(tuple((Counter(m) - factors).elements()), c) for m, c in terms(top)]
            return polynomial(rest) // number
    is_size = min(bounds(top)[0], bounds(bottom)[0]) >= 0
    return _quotient(top, bottom, (0 if is_size else -math.inf, math.inf))


def _divide_by_number(top: Dim, bottom: int) -> Dim:
    whole = polynomial((m, c // bottom) for m, c in terms(top) if not m or c % bottom == 0)
    rest = top - whole * bottom
    if isinstance(rest, int):
        return whole
    common = math.gcd(bottom, *(c for monomial, c in rest._terms if monomial))
    rest, bottom = polynomial((m, c // common) for m, c in rest._terms), bottom // common
    offset = dict(terms(rest)).get((), 0)
    inner = as_atom(rest - offset)
    if inner and inner.kind == "//" and isinstance(first := inner.operands[1], int):
        return whole + (inner.operands[0] + offset * first) // (first * bottom)
    low, high = (end if math.isinf(end) else end // bottom for end in bounds(rest))
    return whole + (int(low) if low == high else _quotient(rest, bottom, (low, high)))


def _quotient(top: Dim, bottom: Dim, limits: Bounds) -> Dim:
    text = f"{operand_text(top)} // {operand_text(bottom)}"
    return Atom(text, "//", limits, (top, bottom), _divide).as_dim()
