"""Which dims merging changes, and what formulas of them come to for the requests that merge."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ortkit.analysis.coupling.conditions import Conditions, UnprovenError
from ortkit.analysis.coupling.intervals import Interval, Measurement, derive, point
from ortkit.errors import ShapeError
from ortkit.shapes.algebra import at_most
from ortkit.shapes.formula import Atom, Dim, Formula, as_atom, product, rebuilt, substitute, terms
from ortkit.shapes.value import Value

NOT_FOLLOWED = "has a shape that cannot be followed"
MIXES_ROWS = "mixes the rows of a batch"


@dataclass(frozen=True)
class Axis:
    """An axis that is longer in a merged run. A reshape may have folded several into it."""

    factors: tuple[Dim, ...]
    """The sizes of those axes, the outermost first."""
    rows: int
    """How many of them are the batch dim."""
    padded: int
    """How many have padding at their end."""

    @property
    def size(self) -> Dim:
        return product(self.factors)


class Sizes:
    """The dims of one proof, and the conditions that it has assumed so far.

    Args:
        rows: The names that the inputs give to the batch dim. The first stands for all.
        padded: The names of the padded dims, each with the one that stands for it.
        sources: Where a request shows the size of each named dim.
    """

    def __init__(
        self, rows: Collection[str], padded: Mapping[str, str], sources: Mapping[str, Measurement]
    ) -> None:
        self._rows = next(iter(rows))
        self._names = {**padded, **dict.fromkeys(rows, self._rows)}
        self.padded = frozenset(padded.values())
        self.merged = self.padded | {self._rows}
        self._sources, self.conditions = sources, Conditions()
        self._not_negative: list[Dim] = []
        self._ones: set[Dim] = set()
        self._simplified: dict[Dim, Dim] = {}
        self.rows = self.simplified(Atom(self._rows, "name").as_dim())

    def changes(self, dim: object) -> bool:
        """Whether `dim` can differ between a merged run and a solo one."""
        return isinstance(dim, Formula) and not dim.names.isdisjoint(self.merged)

    def has_rows(self, dim: object) -> bool:
        return isinstance(dim, Formula) and self._rows in dim.names

    def describe(self, *dims: object) -> str:
        """The padded dims, or else the batch dim, that these depend on."""
        names = {name for dim in dims if isinstance(dim, Formula) for name in dim.names}
        return " and ".join(map(repr, sorted(names & self.padded))) or "the batch"

    def axis(self, *factors: Dim) -> Axis:
        kept: list[Dim] = []
        for factor in (each for each in factors if each != 1):
            if factor != self.rows and (self.has_rows(factor) or not self._grows(factor)):
                raise UnprovenError(NOT_FOLLOWED)
            if kept and not self.changes(factor) and not self.changes(kept[-1]):
                kept[-1] *= factor
            else:
                kept.append(factor)
        rows = kept.count(self.rows)
        return Axis(tuple(kept), rows, sum(map(self.changes, kept)) - rows)

    def uniform_axis(self, dim: Dim) -> Axis:
        """An axis along which all values are equal, so that the order of its factors is free."""
        if self.has_rows(dim) and (rest := dim // self.rows) * self.rows == dim:
            return self.axis(self.rows, rest)
        return self.axis(dim)

    def assume(self, small: Dim, large: Dim) -> None:
        """Hold back the requests for which `small <= large` is false."""
        if self._is_at_most(small, large):
            return
        gap = large - small
        # Requests are tested one by one. A merged run takes each padded dim from one of them,
        # or from a bucket that was tested in the same way.
        is_one_dim = isinstance(gap, Formula) and len(gap.names & self.merged) <= 1
        if not (self._grows(gap) or (is_one_dim and not self.has_rows(gap))):
            raise UnprovenError(NOT_FOLLOWED)
        reason = f"the graph keeps requests apart only where {small} <= {large}"
        interval = self.interval(substitute(gap, {self._rows: 1}))
        if not self.conditions.require(interval, 0, math.inf, reason):
            raise UnprovenError(NOT_FOLLOWED)
        self._not_negative.append(gap)
        self._simplified.clear()

    def assume_one(self, dim: Dim) -> bool:
        """Hold back the requests for which `dim` is not 1. False if it is no input's own dim."""
        if self.changes(dim) or not (atom := as_atom(dim)) or atom.text not in self._sources:
            return False
        name = self._sources[atom.text].input
        reason = f"input {name!r} is broadcast to other requests only where {atom.text!r} is 1"
        self.conditions.require(self.interval(dim), 1, 1, reason)
        self._ones.add(dim)
        self._simplified.clear()
        return True

    def interval(self, dim: Dim) -> Interval:
        """The value of `dim` in a request's solo run."""
        if isinstance(dim, int):
            return point(dim)
        if not dim.names <= self._sources.keys():
            return Interval()
        names = sorted(dim.names)

        def evaluate(*sizes: Interval) -> Interval:
            try:
                return point(
                    dim.evaluate({n: int(s.high) for n, s in zip(names, sizes, strict=True)})
                )
            except (OverflowError, ShapeError):  # no request is at hand, or it divides by zero
                return Interval()

        return derive(evaluate, *(Interval(0, recipe=self._sources[name]) for name in names))

    def simplified_value(self, value: Value) -> Value:
        shape = value.shape and tuple(map(self.simplified, value.shape))
        if value.contents is None or value.constant is not None:
            return replace(value, shape=shape)
        items = [self.simplified(i) if isinstance(i, Formula) else i for i in value.contents.flat]
        contents = np.array(items, object).reshape(value.contents.shape)
        return replace(value, shape=shape, contents=contents)

    def simplified(self, dim: Dim) -> Dim:
        """`dim` given the assumptions so far, and that no merged request is empty."""
        if isinstance(dim, int):
            return dim
        if (known := self._simplified.get(dim)) is None:
            known = self._simplified[dim] = rebuilt(dim, self._atom)
        return known

    def _atom(self, atom: Atom) -> Dim:
        if atom.function is None:
            if atom.text in self._names:
                return Atom(self._names[atom.text], "name", (1, math.inf)).as_dim()
            return 1 if atom.as_dim() in self._ones else atom.as_dim()
        operands = [self.simplified(each) for each in atom.operands]
        size = operands[0]
        if atom.kind == "or" and isinstance(size, Formula) and size.names <= self._sources.keys():
            self.assume(1, size)
            return size
        for each in operands if atom.kind in ("min", "max") else ():
            pairs = ((each, other) if atom.kind == "min" else (other, each) for other in operands)
            if all(self._is_at_most(*pair) for pair in pairs):
                return each
        return atom.function(*operands)

    def _is_at_most(self, small: Dim, large: Dim) -> bool:
        return any(at_most(small + gap, large) for gap in (0, *self._not_negative))

    def _grows(self, dim: Dim) -> bool:
        """Whether `dim` is certain to be no smaller in a merged run than in a solo one."""

        def grows(atom: Atom) -> bool:
            if atom.function is None or not self.changes(atom.as_dim()):
                return True
            if atom.kind == "//":
                return isinstance(atom.operands[1], int) and self._grows(atom.operands[0])
            return atom.kind in ("min", "max") and all(map(self._grows, atom.operands))

        return all(
            coefficient > 0
            and all(map(grows, atoms))
            and (len(atoms) == 1 or all(atom.bounds[0] >= 0 for atom in atoms))
            for atoms, coefficient in terms(dim)
            if any(self.changes(atom.as_dim()) for atom in atoms)
        )
