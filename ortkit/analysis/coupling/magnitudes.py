"""Bounds on what layers give, derived from the weights, for masks that a score could outweigh.

Intervals put BERT's attention scores in the millions, which no mask of -10,000 would hide. But a
normalised vector has a known length. Its projections lie in an ellipsoid, whose longest radius
bounds a query or a key, and a score is at most the product of those two. That gives under 2,000.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from ortkit import ops
from ortkit.memory.dtypes import Array
from ortkit.model.graph import Graph, attribute, operand
from ortkit.model.weights import StoredWeights
from ortkit.ops import Trait
from ortkit.shapes.formula import Dim
from ortkit.shapes.value import Value

_ROUNDING = 1.02  # room for the error of a model's own arithmetic
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


class _UnboundedError(Exception):
    """No rule here bounds a value."""


class _Ellipsoid(NamedTuple):
    """The vectors `u @ radii + centre`, for every `u` of length at most 1."""

    radii: Array
    """A matrix, or only its diagonal."""
    centre: Array

    def times(self, matrix: Array) -> _Ellipsoid:
        radii = self.radii[:, None] * matrix if self.radii.ndim == 1 else self.radii @ matrix
        return _Ellipsoid(radii, self.centre @ matrix)

    def scaled(self, factors: Array) -> _Ellipsoid:
        return _Ellipsoid(self.radii * factors, self.centre * factors)

    def moved(self, offsets: Array) -> _Ellipsoid:
        return _Ellipsoid(self.radii, self.centre + offsets)

    def cut(self, start: int, count: int) -> _Ellipsoid:
        items = slice(start, start + count)
        return _Ellipsoid(self.radii[..., items], self.centre[items])

    def longest(self, group: int) -> float:
        """The greatest length of any of the runs of `group` items that make up a vector."""
        if self.radii.ndim == 1:
            radii = np.abs(self.radii).reshape(-1, group).max(1)
        else:
            parts = self.radii.T.reshape(-1, group, len(self.radii))
            radii = np.sqrt(np.linalg.eigvalsh(parts @ parts.swapaxes(1, 2))[:, -1])
        lengths = radii + np.linalg.norm(self.centre.reshape(-1, group), axis=1)
        return float(lengths.max()) * _ROUNDING


class Magnitudes:
    """Each bound holds for any feeds, and is infinite where none is found."""

    def __init__(self, graph: Graph, values: Mapping[str, Value], weights: StoredWeights) -> None:
        self._graph, self._values, self._weights = graph, values, weights
        self.sizes: dict[str, float] = {}
        """The largest item of each value that merging leaves alone, as the walk finds it."""

    def weight(self, name: str) -> Array | None:
        """The numbers in a constant of any size."""
        array = self._values.get(name, Value()).constant
        array = self._weights.read(name) if array is None else array
        if array is None and (node := self._graph.producer(name, "Identity")):
            return self.weight(node.input[0])
        return array if array is not None and array.size and array.dtype.kind in "biuf" else None

    def gain(self, node: NodeProto) -> float:
        """The most by which a product or a convolution with a weight multiplies a largest item."""
        if (weight := self.weight(operand(node, 1))) is None:
            return math.inf
        summed: int | tuple[int, ...] = -2 if weight.ndim > 1 else 0
        if node.op_type == "Conv":
            summed = tuple(range(1, weight.ndim))
        elif attribute(node, "transB"):
            summed = -1
        return float(np.abs(weight).sum(summed, np.float64).max()) * _ROUNDING

    def is_weighted_mean(self, node: NodeProto) -> bool:
        """Whether it is a product whose left side is a softmax along the axis that is summed."""
        softmax = self._made_by(node.input[0], "Softmax") if node.op_type == "MatMul" else None
        rank = len(self._values.get(node.input[0], Value()).shape or ())
        return softmax is not None and attribute(softmax, "axis", -1) in (-1, rank - 1)

    def largest(self, node: NodeProto) -> float:
        """For the items of a normalisation's output, or of a product of two computed matrices."""
        with suppress(_UnboundedError, ValueError), np.errstate(all="ignore"):
            if node.op_type != "MatMul":
                return _or_infinite(self._normalised(node.output[0], node).longest(1))
            if not any(map(self._graph.constant_shape, node.input)):
                left, right = node.input
                depth = self._size(left, -1)
                row = self._length(left, -1, depth)
                return _or_infinite(row * self._length(right, -2, depth))
        return math.inf

    def score(self, node: NodeProto) -> float:
        """For the product of a query and a key inside a fused attention, before it is scaled."""
        with suppress(_UnboundedError, ValueError), np.errstate(all="ignore"):
            heads, hidden = attribute(node, "num_heads", 1), node.input[0]
            if node.op_type == "MultiHeadAttention" and not operand(node, 3):
                group = self._size(hidden, -1) // heads
                lengths = [self._length(each, -1, group) for each in node.input[:2]]
            elif node.op_type == "Attention" and node.domain:
                packed = self._ellipsoid(hidden).times(self._matrix(node.input[1]))
                packed = packed.moved(self._row(operand(node, 2)))
                width = attribute(node, "qkv_hidden_sizes", [len(packed.centre) // 3])[0]
                lengths = [packed.cut(at, width).longest(width // heads) for at in (0, width)]
            else:
                return math.inf
            # Rotating a query or a key keeps its length.
            return _or_infinite(math.prod(lengths))
        return math.inf

    def _length(self, value: str, axis: int, group: int) -> float:
        """The greatest length of the runs of `group` items along an axis, counted from the last."""
        if self._size(value, axis) % group:
            raise _UnboundedError
        if (node := self._graph.producer(value)) and (earlier := self._before(node, axis)):
            source, source_axis, factor = earlier
            return self._length(source, source_axis, group) * factor
        if axis != -1:
            raise _UnboundedError
        return self._ellipsoid(value).longest(group)

    def _before(self, node: NodeProto, axis: int) -> tuple[str, int, float] | None:
        """If a node only moves or scales the runs along an axis: their input, axis and factor."""
        op, first, shape = node.op_type, operand(node, 0), self._shape(node.output[0])
        if op == "Transpose":
            order = attribute(node, "perm") or range(len(shape))[::-1]
            return first, order[axis] - len(shape), 1
        if op == "Mul":
            for data, factor in (node.input, node.input[::-1]):
                if all(dim == 1 for dim in self._shape(factor)):
                    return data, axis, self.sizes.get(factor, math.inf)
        if op == "Div" and (divisor := abs(self._number(node.input[1]))) > 0:
            return first, axis, 1 / divisor
        is_kept = op == "Reshape" and (axis == -1 or self._shape(first)[axis:] == shape[axis:])
        return (first, axis, 1) if is_kept or _keeps_values(node) else None

    def _ellipsoid(self, value: str) -> _Ellipsoid:
        """One that holds each of a value's vectors along its last axis."""
        if (node := self._graph.producer(value)) is None:
            raise _UnboundedError
        op, first, width = node.op_type, operand(node, 0), self._size(value, -1)
        if ops.has(node, Trait.LAYER_NORM) or self._is_normalisation(node):
            return self._normalised(value, node)
        if op == "MatMul":
            return self._ellipsoid(first).times(self._matrix(node.input[1]))
        if op == "Gemm" and not attribute(node, "transA"):
            matrix = self._matrix(node.input[1]) * attribute(node, "alpha", 1)
            product = self._ellipsoid(first).times(
                matrix.T if attribute(node, "transB") else matrix
            )
            return product.moved(self._row(operand(node, 2)) * attribute(node, "beta", 1))
        if op == "Split" and attribute(node, "axis", 0) in (-1, len(self._shape(value)) - 1):
            earlier = node.output[: list(node.output).index(value)]
            return self._ellipsoid(first).cut(sum(self._size(e, -1) for e in earlier), width)
        if op in ("Add", "Mul"):
            data, row = sorted(node.input, key=lambda each: self.weight(each) is not None)
            if self._size(data, -1) == width:
                change = _Ellipsoid.moved if op == "Add" else _Ellipsoid.scaled
                return change(self._ellipsoid(data), self._row(row))
        elif (op in ("Reshape", "Flatten") or _keeps_values(node)) and self._size(
            first, -1
        ) == width:
            return self._ellipsoid(first)
        raise _UnboundedError

    def _normalised(self, value: str, node: NodeProto) -> _Ellipsoid:
        """The mean of the squares of a normalised vector is at most 1."""
        is_last = attribute(node, "axis", -1) in (-1, len(self._shape(value)) - 1)
        is_norm = ops.has(node, Trait.LAYER_NORM) and attribute(node, "epsilon", 0) >= 0
        if not (is_norm or self._is_normalisation(node)) or not is_last or value != node.output[0]:
            raise _UnboundedError
        width = self._size(value, -1)
        ball = _Ellipsoid(np.full(width, math.sqrt(width)), np.zeros(width))
        if not is_norm:
            return ball
        gain, offset = ops.of(node).weight, ops.of(node).bias
        ball = ball.scaled(self._row(node.input[gain]))
        return ball.moved(self._row(operand(node, offset))) if offset else ball

    def _is_normalisation(self, node: NodeProto) -> bool:
        """Whether it is `x / sqrt(mean(x ** 2) + epsilon)`, as older opsets spell one."""
        if node.op_type == "Div":
            return self._is_root_mean_square(node.input[1], node.input[0])
        for data, factor in (node.input, node.input[::-1]) if node.op_type == "Mul" else ():
            inverse = self._made_by(factor, "Reciprocal", "Div")
            if inverse and (inverse.op_type != "Div" or self._number(inverse.input[0]) == 1):
                return self._is_root_mean_square(inverse.input[-1], data)
        return False

    def _is_root_mean_square(self, value: str, of: str) -> bool:
        root = self._made_by(value, "Sqrt")
        total = root and self._made_by(root.input[0], "Add")
        mean = total and self._made_by(total.input[0], "ReduceMean")
        square = mean and self._made_by(mean.input[0], "Pow", "Mul")
        if not (total and mean and square and self._number(total.input[1]) >= 0):
            return False
        axes = attribute(mean, "axes") or [self._number(operand(mean, 1))]
        is_last = axes in ([-1], [len(self._shape(of)) - 1]) and attribute(mean, "keepdims", 1)
        base, other = map(self._origin, square.input)
        is_square = self._number(other) == 2 if square.op_type == "Pow" else other == base
        return bool(is_last and is_square and base == self._origin(of))

    def _origin(self, value: str) -> str:
        while (node := self._graph.producer(value)) and _keeps_values(node):
            value = node.input[0]
        return value

    def _made_by(self, value: str, *op_types: str) -> NodeProto | None:
        return self._graph.producer(self._origin(value), *op_types)

    def _number(self, value: str) -> float:
        array = self._values.get(value, Value()).constant
        return float(array.item()) if array is not None and array.size == 1 else math.nan

    def _shape(self, value: str) -> tuple[Dim, ...]:
        if (shape := self._values.get(value, Value()).shape) is None:
            raise _UnboundedError
        return shape

    def _size(self, value: str, axis: int) -> int:
        shape = self._shape(value)
        if len(shape) < -axis or not isinstance(size := shape[axis], int) or not size:
            raise _UnboundedError
        return size

    def _matrix(self, value: str) -> Array:
        if (weight := self.weight(value)) is None or weight.ndim != 2:
            raise _UnboundedError
        return weight.astype(np.float64)

    def _row(self, value: str) -> Array:
        """A constant that varies only along the last axis. One that is left out is 0."""
        weight = self.weight(value) if value else np.zeros(1)
        if weight is None or math.prod(weight.shape[:-1]) != 1:
            raise _UnboundedError
        return weight.astype(np.float64).ravel()


def _keeps_values(node: NodeProto) -> bool:
    return node.op_type == "Identity" or (
        node.op_type == "Cast" and attribute(node, "to") in _FLOATS
    )


def _or_infinite(bound: float) -> float:
    return math.inf if math.isnan(bound) else bound
