"""Indices that number the rows only so that each row can read its own values.

That is how `mask[arange(batch)[:, None], arange(length)]` is exported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from onnx import NodeProto, TensorProto

from ortkit import ops
from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.facts import OWN, Fact, Step
from ortkit.analysis.coupling.sizes import MIXES_ROWS
from ortkit.model.graph import attribute
from ortkit.ops import Trait
from ortkit.shapes.formula import Dim, product
from ortkit.shapes.value import Value

_RESHAPES = ops.names(Trait.RESHAPES)
_FOLLOWED = {*_RESHAPES, "Add", "Cast", "Concat", "Expand", "Mul", "Range"}


class Term(NamedTuple):
    size: Dim
    stride: Dim


Counter: TypeAlias = Mapping[int, Term]
"""Each item is the sum of its index times a stride, over these axes, counted from the last."""


class Counters:
    def __init__(self, value_of: Callable[[str], Value]) -> None:
        self._value_of = value_of
        self.known: dict[str, Sequence[Counter]] = {}
        """For each value, its counter, or one for each item along its last axis."""

    def follow(self, node: NodeProto) -> None:
        if node.op_type != "Range" and self.known.keys().isdisjoint(node.input):
            return
        if node.domain or node.op_type not in _FOLLOWED:
            return
        result = self._value_of(node.output[0])
        if result.is_exact and result.element in (TensorProto.INT32, TensorProto.INT64):
            shape = result.shape or ()
            counters = self._of(node, shape)
            if counters and all(shape[i] == t.size for each in counters for i, t in each.items()):
                self.known[node.output[0]] = counters

    def _of(self, node: NodeProto, shape: Sequence[Dim]) -> Sequence[Counter]:
        op, known = node.op_type, [self.known.get(name, ()) for name in node.input]
        values = [self._value_of(name) for name in node.input]
        numbers = [value.item for value in values]
        if op == "Range":
            return [{-1: Term(shape[0], 1)}] if (numbers[0], numbers[2]) == (0, 1) else ()
        if any(len(each) > 1 for each in known):
            return ()
        counters = [each[0] for each in known if each]
        if op == "Concat":
            is_last = attribute(node, "axis") in (-1, len(shape) - 1)
            return counters if is_last and shape[-1] == len(counters) == len(known) else ()
        if op in ("Add", "Mul"):
            return _combined(op, counters, numbers[1 if known[0] else 0])
        if not known[0] or op not in _RESHAPES:
            return known[0]
        before, after = _long_axes(values[0].shape or ()), _long_axes(shape)
        if list(before.values()) != list(after.values()):
            return ()
        places = dict(zip(before, after, strict=True))
        return [{places[axis]: term for axis, term in counters[0].items()}]


def read_own_rows(step: Step, counters: Sequence[Counter]) -> Fact:
    """A Gather or GatherND whose indices only run along the axes that they index."""
    data, shape, dims = step.facts[0], step.shape(), step.dims
    first = step.axis(0) if step.op_type == "Gather" else 0
    rank, is_nd = len(step.shape(1)), step.op_type == "GatherND"
    if (
        data.is_size
        or step.get("batch_dims")
        or len(counters) != (step.shape(1)[-1] if is_nd else 1)
    ):
        raise UnprovenError(MIXES_ROWS)
    indexed, shift = range(first, first + len(counters)), rank - is_nd - len(counters)
    placement = {i: i + shift * (i > first) for i in step.in_place(but=indexed)}
    axes = {placement[i]: axis for i, axis in data.axes.items() if i not in indexed}
    for index, counter in zip(indexed, counters, strict=True):
        factors = data.axes[index].factors if index in data.axes else (shape[index],)
        by_stride = {term.stride: (first + rank + i, term.size) for i, term in counter.items()}
        if not len(factors) == len(by_stride) == len(counter):
            raise UnprovenError(MIXES_ROWS)
        for depth, factor in enumerate(factors):
            place, size = by_stride[product(factors[depth + 1 :])]
            if not dims.changes(factor) and not dims.changes(size):
                dims.assume(size, factor)
            elif size != factor or place in axes:
                raise step.refusal(dims.axis(factor if dims.changes(factor) else size))
            else:
                axes[place] = dims.axis(size)
                placement |= {index: place} if axes[place].padded else {}
    for place, dim in enumerate(step.result()):
        if dims.changes(dim) and place not in axes:
            axes[place] = dims.uniform_axis(dim)
    if any(axis.padded > 1 for axis in data.axes.values()):
        return Fact(axes, {OWN: data.at(OWN)})
    return step.fact(axes, lambda where: data.at(where, placement))


def _combined(op: str, counters: Sequence[Counter], number: Dim | None) -> Sequence[Counter]:
    if len(counters) == 2:
        first, second = counters
        return [{**first, **second}] if op == "Add" and first.keys().isdisjoint(second) else ()
    if op == "Add" or number is None:
        return counters if number == 0 else ()
    return [{axis: Term(size, stride * number) for axis, (size, stride) in counters[0].items()}]


def _long_axes(shape: Sequence[Dim]) -> dict[int, Dim]:
    return {axis: dim for axis, dim in enumerate(shape, -len(shape)) if dim != 1}
