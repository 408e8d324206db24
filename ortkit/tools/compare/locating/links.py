"""Which of B's values stands for each of A's, and how one is turned into the other."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortkit.accuracy.metrics import is_float
from ortkit.memory.dtypes import Array, DType
from ortkit.model.graph import operand
from ortkit.shapes import Edge
from ortkit.tools.compare.locating.version import Version, is_tensor

# What `optimize`, and the runtime's own quantiser, call a value that stays in a lower precision.
_LOWERED = re.compile(r"(.+)(?:/int8_*/bytes|/float16_*/half|_quantized)")
_CENTRING = 0.9  # the share of the mean to remove. At 1, a channel of one item would become 0


@dataclass(frozen=True)
class Link:
    name: str
    """B's name for the value."""
    dtypes: tuple[DType | None, DType | None] = (None, None)
    """A's and B's, if they are known."""
    zero: int | None = None
    """The zero point, if B holds the value in bytes."""
    steps: Array | None = None
    """What one step of those bytes is worth, by channel."""

    def to_b(self, value: Any) -> Any:
        if self.steps is not None and (dtype := self.dtypes[1]):
            limits = np.iinfo(dtype)
            value = (np.rint(np.nan_to_num(value / self.steps)) + self.zero).clip(
                limits.min, limits.max
            )
        return _as(value, self.dtypes[1])

    def to_a(self, value: Any) -> Any:
        if self.steps is not None:
            value = (value.astype(np.float32) - self.zero) * self.steps
        return _as(value, self.dtypes[0])

    def fitted(self, exact: Array, stored: Array) -> Link:
        """With the steps that best turn these bytes into these floats.

        The graph does not hold them, as each channel's factor is folded into the weights nearby.
        """
        limits, others = np.iinfo(stored.dtype), tuple({*range(exact.ndim)} - {1})
        counts = (stored > limits.min) & (stored < limits.max)  # the others may be clipped

        def total(values: Array) -> Array:
            return np.asarray(np.where(counts, values, 0).sum(others, float, keepdims=True))

        # Much of a layer's error is an offset, which would bias the fit, so both are centred.
        x, y = (
            each - _CENTRING * total(each) / total(counts).clip(1)
            for each in (exact, stored.astype(float) - self.zero)
        )
        squares, products = total(x * x), total(x * y)
        steps = squares / np.where(is_seen := products > 0, products, 1)
        return replace(self, steps=np.where(is_seen, steps, steps[is_seen].max(initial=0) or 1))


def link(a: Version, b: Version, name: str, in_b: str) -> Link:
    return Link(in_b, (a.shapes.get(name, Edge()).dtype, b.shapes.get(in_b, Edge()).dtype))


def find_links(a: Version, b: Version) -> dict[str, Link]:
    """For the tensors that nodes of both versions compute, by A's names."""
    links: dict[str, Link] = {}
    for in_b in b.made_by:  # in running order, so that the first form of a value stands for it
        for name, found in _candidates(a, b, in_b):
            if name in a.made_by and name not in a.fixed and in_b not in b.fixed:
                links.setdefault(name, found)
    return links


def _candidates(a: Version, b: Version, in_b: str) -> Iterator[tuple[str, Link]]:
    name = lowered[1] if (lowered := _LOWERED.fullmatch(in_b)) and in_b not in a.made_by else in_b
    readers = [node for node, _ in b.model.graph.readers(in_b)]
    is_clipped = a.model.graph.producer(name, "Relu", "Clip")
    # The runtime's quantiser drops such a node, as the QuantizeLinear after it clips anyway.
    is_dropped = is_clipped and name == in_b and not b.model.graph.producer(in_b, "Relu", "Clip")
    if is_dropped and [node.op_type for node in readers] == ["QuantizeLinear"]:
        in_b = readers[0].output[0]
    first, second = a.shapes.get(name, Edge()), b.shapes.get(in_b, Edge())
    if not _may_be_alike(first, second):
        return
    found = link(a, b, name, in_b)
    if first.dtype is None or second.dtype is None or first.dtype == second.dtype:
        yield name, found
    elif is_float(np.empty(0, first.dtype)):
        if is_float(np.empty(0, second.dtype)):
            yield name, found
        elif (zero := _zero_point(b, in_b)) is not None and not _is_only_pooled(a, name):
            yield name, replace(found, zero=zero)


def _is_only_pooled(a: Version, name: str) -> bool:
    """A MaxPool rounds nothing, but after a cut it would be blamed for its input's rounding."""
    return {node.op_type for node, _ in a.model.graph.readers(name)} == {"MaxPool"}


def _may_be_alike(first: Edge, second: Edge) -> bool:
    """Two exports may give one name to unrelated values."""
    if {first.kind, second.kind} - {"tensor", None}:
        return False
    if first.shape is None or second.shape is None:
        return True
    dims = zip(first.shape, second.shape, strict=False)
    clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in dims)
    return len(first.shape) == len(second.shape) and not clash


def _zero_point(b: Version, value: str) -> int | None:
    """An operator takes a quantised value's scale and zero point right after the value."""
    for node, slot in b.model.graph.readers(value):
        if node.op_type == "DequantizeLinear" or node.op_type.startswith("QLinear"):
            zero = b.model.graph.constant(operand(node, slot + 2))
            return int(zero.item()) if zero is not None and zero.size == 1 else None
    return None


def _as(value: Any, dtype: DType | None) -> Any:
    if dtype is None or not (is_tensor(value) or isinstance(value, np.generic)):
        return value
    with np.errstate(over="ignore"):  # B would overflow too
        return np.asarray(value, dtype)
