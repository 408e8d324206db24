"""What is proved of one value, and one node as the rules see it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import combinations
from typing import TypeAlias

from onnx import NodeProto

from ortkit._util.text import printable
from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.intervals import (
    COMPUTED,
    LARGEST,
    Interval,
    apply,
    either,
    point,
    settled,
    through_layer,
)
from ortkit.analysis.coupling.magnitudes import Magnitudes
from ortkit.analysis.coupling.sizes import MIXES_ROWS, NOT_FOLLOWED, Axis, Sizes
from ortkit.ops import Op
from ortkit.shapes.formula import Dim
from ortkit.shapes.rules.call import Call
from ortkit.shapes.value import Value

_LEAST_GAP = 100  # between scores; e to the minus this is lost beside 1 in any float
_STRONG_MASK = 10 * LARGEST
MOST_PADDED_AXES = 4  # the regions double with each


class WeakMaskError(Exception):
    """A score could outweigh a mask, so the proof needs the bounds that the weights give."""


class Part(Enum):
    """A part of a padded axis, other than all the request's own positions."""

    PADDING = auto()
    FIRST = auto()
    DIAGONAL = auto()  # one of the request's own positions, the same on every padded axis


Region: TypeAlias = frozenset[tuple[int, Part]]
"""The items that lie in these parts of these axes, and are the request's own on all others."""
Axes: TypeAlias = Mapping[int, Axis]
Placement: TypeAlias = Mapping[int, int]
"""Where the axes of an input go."""
OWN: Region = frozenset()


def blame(node: NodeProto, reason: object) -> str:
    """A clause about a model, in which `reason` says what this node does."""
    label = f"{node.op_type} node {printable(node.name)!r}" if node.name else node.op_type
    return f"its {label} {reason}"


def region(part: Part, axes: Iterable[int]) -> Region:
    return frozenset((axis, part) for axis in axes)


def paddings(axes: Axes) -> Iterator[Region]:
    """The regions that together make up the padding of these axes."""
    padded = [index for index, axis in axes.items() if axis.padded]
    if len(padded) > MOST_PADDED_AXES:
        raise UnprovenError(NOT_FOLLOWED)
    for count in range(1, len(padded) + 1):
        yield from (region(Part.PADDING, each) for each in combinations(padded, count))


def regions(axes: Axes) -> list[Region]:
    padded = {index: axis for index, axis in axes.items() if axis.padded}
    found = [OWN, *paddings(axes), *(region(Part.FIRST, [index]) for index in padded)]
    return [*found, region(Part.DIAGONAL, padded)] if len(set(padded.values())) == 1 else found


def has_padding(where: Region) -> bool:
    return any(part is Part.PADDING for _, part in where)


@dataclass(frozen=True)
class Fact:
    """A value that is, in a request's own rows and positions, what its solo run would give.

    With no `axes`, the whole value is the same in both runs.
    """

    axes: Axes = field(default_factory=dict)
    intervals: Mapping[Region, Interval] = field(default_factory=dict)
    is_size: bool = False
    """Instead, it holds sizes that merging changes, and inference knows their formulas."""

    def at(self, where: Region, placement: Placement | None = None) -> Interval:
        """The interval of a region. With `placement`, the region is one of a node's result."""
        if placement is not None:
            parts = dict(where)
            where = frozenset(
                (index, parts[placement[index]])
                for index, axis in self.axes.items()
                if axis.padded and placement.get(index) in parts
            )
        if where in self.intervals:
            return self.intervals[where]
        return COMPUTED if has_padding(where) else self.intervals.get(OWN, COMPUTED)


@dataclass(frozen=True)
class Step(Call):
    """A node with the facts of its inputs. Its methods raise UnprovenError where a proof fails."""

    op: Op
    op_type: str
    facts: Sequence[Fact]
    results: Sequence[Value]
    dims: Sizes
    node: NodeProto
    magnitudes: Magnitudes | None
    """None as long as every mask is too strong for the layers' sizes to matter."""

    def result(self, index: int = 0) -> list[Dim]:
        """The shape of an output."""
        if (shape := self.results[index].shape) is None:
            raise UnprovenError(NOT_FOLLOWED)
        return [self.dims.simplified(dim) for dim in shape]

    def in_place(self, slot: int = 0, but: Collection[int] = ()) -> dict[int, int]:
        return {axis: axis for axis in range(len(self.shape(slot))) if axis not in but}

    def from_the_right(self, slot: int, rank: int) -> dict[int, int]:
        """Where broadcasting to `rank` puts an input's axes."""
        own = len(self.shape(slot))
        return {axis: axis + rank - own for axis in range(own)}

    def align(
        self, placements: Mapping[int, Placement], *, stretch: bool = True
    ) -> dict[int, Axis]:
        """The merged axes of the result. Inputs must agree on them, and leave none unplaced."""
        axes: dict[int, Axis] = {}
        for slot, placement in placements.items():
            for index, axis in self.facts[slot].axes.items():
                if index not in placement:
                    raise self.refusal(axis)
                if (other := axes.setdefault(placement[index], axis)) != axis:
                    raise self.refusal(axis if axis.rows else other)
        for slot, placement in placements.items():
            for index, target in placement.items():
                if target in axes and index not in self.facts[slot].axes:
                    dim = self.dims.simplified(self.shape(slot)[index])
                    if not (stretch and (dim == 1 or self.dims.assume_one(dim))):
                        raise self.refusal(axes[target])
        return axes

    def fact(self, axes: Axes, interval_at: Callable[[Region], Interval]) -> Fact:
        # Only padding can be masked, so a proof about rows needs no intervals.
        return Fact(axes, {r: interval_at(r) for r in regions(axes)} if self.dims.padded else {})

    def product(self, *factors: Interval) -> Interval:
        """What a layer gives, if that is no larger than the product of the sizes of these."""
        return through_layer(*(factors if self.magnitudes else (*map(settled, factors), COMPUTED)))

    def gain(self) -> Interval:
        """The most by which the weight in input 1 can multiply the size of input 0."""
        gain = self.magnitudes.gain(self.node) if self.magnitudes else math.inf
        return point(gain) if math.isfinite(gain) else COMPUTED

    def layer(self, axes: Axes, gain: Interval = COMPUTED, bias: int | None = None) -> Fact:
        """Values no larger than `gain` times those of input 0, plus those of the input `bias`."""
        data = self.facts[0]

        def interval_at(where: Region) -> Interval:
            read = regions(data.axes) if has_padding(where) else [OWN]
            total = self.product(either(*map(data.at, read)), gain)
            has_bias = bias is not None and self.has(bias)
            return apply("Add", total, self.facts[bias or 0].at(OWN)) if has_bias else total

        return self.fact(axes, interval_at)

    def moved(self, placement: Placement, added: Axes | None = None) -> Fact:
        """Input 0's values, with its axes placed so and repeated along the `added` ones."""
        axes = {**self.align({0: placement}), **(added or {})}
        return self.fact(axes, lambda where: self.facts[0].at(where, placement))

    def refusal(self, axis: Axis) -> UnprovenError:
        if axis.rows:
            return UnprovenError(MIXES_ROWS)
        dims = self.dims.describe(*axis.factors)
        return UnprovenError(f"works along {dims}, and no mask is proved to hide the padding")

    def require_plain(self, axis: Axis) -> None:
        """A node may work along an axis only if it is one padded dim, with none folded in."""
        if axis.rows or len(axis.factors) > 1:
            raise self.refusal(axis)

    def require_zero_padding(self, axis: Axis) -> None:
        """All the padding of input 0 must be 0, for that of `axis` to be harmless."""
        for where in paddings(self.facts[0].axes):
            self.require(self.facts[0].at(where), 0, 0, axis)

    def require(self, interval: Interval, low: float, high: float, axis: Axis) -> None:
        """The padding of `axis` is harmless if `interval` lies within these bounds."""
        dims = self.dims.describe(*axis.factors)
        reason = f"could reach the padding of {dims}, given their masks or values"
        if axis.rows or not self.holds(interval, low, high, reason):
            raise self.refusal(axis)

    def holds(self, interval: Interval, low: float, high: float, reason: str) -> bool:
        """Hold back the requests for which `interval` leaves these bounds. False if all would."""
        return self.dims.conditions.require(interval, low, high, blame(self.node, reason))

    def require_masked(
        self, axes: Axes, index: int, score_at: Callable[[Region], Interval]
    ) -> None:
        """Along this axis, the padding must score far below one of the request's own positions."""
        best = score_at(region(Part.FIRST, [index]))
        padded = [each for each, axis in axes.items() if axis.padded]
        if len(padded) == 2 and axes[padded[0]] == axes[padded[1]]:
            best = apply("Max", best, score_at(region(Part.DIAGONAL, padded)))
        padding = score_at(region(Part.PADDING, [index]))
        if self.magnitudes is None and padding.high > -_STRONG_MASK:
            raise WeakMaskError
        self.require(padding, -math.inf, -_LEAST_GAP, axes[index])
        self.require(apply("Sub", best, padding), _LEAST_GAP, math.inf, axes[index])


Outcome: TypeAlias = Fact | UnprovenError
Rule: TypeAlias = Callable[[Step], Fact | Sequence[Outcome]]
"""Gives the facts of a node's first outputs, or one fact for all of them."""
