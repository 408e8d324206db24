"""Following a value back through nodes that only rearrange it, or multiply it by a number."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from onnx import NodeProto, TensorProto

from ortkit import ops
from ortkit.errors import ShapeError
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute
from ortkit.ops import Trait
from ortkit.shapes.formula import Dim, Formula, substitute
from ortkit.shapes.value import Value

Layout: TypeAlias = tuple[str, ...]
"""What each axis holds: B the batch, N the heads, H a head's width, S queries and T keys.

An axis may join two of them, so ("B", "S", "NH") has each token's heads side by side.
"""

_JOINED = ("BN", "NH")
_PROBE_SIZES = ((1, 0), (7, 6), (96, 64), (1_000_003, 30))  # the first name's, and the step


class View(NamedTuple):
    """A value that holds the same items as another, which is `factor` times as large."""

    value: str
    layout: Layout
    factor: float = 1


class Layouts:
    def __init__(self, graph: Graph, values: Mapping[str, Value]) -> None:
        self.graph, self._values = graph, values

    def shape(self, value: str) -> tuple[Dim, ...]:
        """That of a float32 value. It is empty for any other, or if the rank is not known."""
        found = self._values.get(value, Value())
        return (found.element == TensorProto.FLOAT and found.shape) or ()

    def number(self, value: str) -> float | None:
        """The only item of a constant that no feed can replace."""
        constant = self._values.get(value, Value()).constant
        return float(constant.item()) if constant is not None and constant.size == 1 else None

    def size(self, view: View, letter: str) -> Dim:
        return self.shape(view.value)[view.layout.index(letter)]

    def views(self, value: str, layout: Layout) -> list[View]:
        """`value`, and then each earlier value that it is only a copy of."""
        found, view = [], View(value, layout)
        while len(self.shape(view.value)) == len(view.layout):
            found.append(view)
            node = self.graph.producer(view.value)
            earlier = next(self._sources(node, view), None) if node else None
            if earlier is None:
                break
            view = earlier
        return found

    def _sources(self, node: NodeProto, view: View) -> Iterator[View]:
        name, (_, layout, factor) = flow.operator_name(node), view
        if name == "Transpose":
            order = list(attribute(node, "perm", range(len(layout))[::-1]))
            before = tuple(layout[order.index(axis)] for axis in range(len(layout)))
            yield View(node.input[0], before, factor)
        elif name == "Mul":
            for rest, other in (node.input, reversed(node.input)):
                if number := self.number(other):
                    yield View(rest, layout, factor * number)
        elif name == "Div" and (number := self.number(node.input[1])):
            yield View(node.input[0], layout, factor / number)
        elif ops.has(node, Trait.RESHAPES) or name == "Cast":
            for before in _regrouped(layout):
                if self._is_regrouping(view, source := View(node.input[0], before, factor)):
                    yield source

    def _is_regrouping(self, *views: View) -> bool:
        """Whether a Reshape joins or parts the axes just as these two layouts say.

        It keeps the number of items, so if all sizes but one agree, that one does too.
        """
        if any(len(self.shape(each.value)) != len(each.layout) for each in views):
            return False
        coarse, fine = sorted(views, key=lambda each: len(each.layout))
        wrong = 0
        for axis in coarse.layout:
            if axis in fine.layout:
                expected = self.size(fine, axis)
            else:
                expected = self.size(fine, axis[0]) * self.size(fine, axis[1])
            wrong += not are_equal(self.size(coarse, axis), expected)
        return wrong <= 1


def are_equal(first: Dim, second: Dim) -> bool:
    """Whether two dims are the same unless the tensor is empty.

    Reshape gives 0 a meaning of its own, so such dims often differ in text: `n` and `(n or 4)`.
    """
    names = sorted({name for d in (first, second) if isinstance(d, Formula) for name in d.names})
    probes = (
        {name: least + step * index for index, name in enumerate(names)}
        for least, step in _PROBE_SIZES
    )
    with suppress(ZeroDivisionError, ShapeError):  # the probed sizes may not suit the model
        return first == second or all(substitute(first, p) == substitute(second, p) for p in probes)
    return False


def _regrouped(layout: Layout) -> Iterator[Layout]:
    """The layouts that have the items in the same order."""
    yield layout
    letters = tuple("".join(layout))
    if letters != layout:
        yield letters
        return
    for index in range(len(letters) - 1):
        if (pair := letters[index] + letters[index + 1]) in _JOINED:
            yield (*letters[:index], pair, *letters[index + 2 :])
