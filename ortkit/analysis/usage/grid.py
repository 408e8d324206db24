"""The input size that a stack of convolutions needs in order to fit the weights after it.

Exports often leave height and width free although a dense layer or a table of positions
accepts one size only.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnx import NodeProto

from ortkit import ops
from ortkit.model.graph import Graph, attribute, operand
from ortkit.ops import Trait

_MOST_EXTRA_TOKENS = 8  # class and register tokens have positions too


@dataclass
class _Grid:
    """A grid of n cells a side is made from an input of at least n * stride + margin."""

    stride: int = 1
    margin: int = 0
    channels: int = 0

    def slide(self, graph: Graph, node: NodeProto) -> None:
        weights = graph.constant_shape(operand(node, ops.of(node).weight)) or ()
        kernel = attribute(node, "kernel_shape", weights[2:] or [1])[0]
        reach = (kernel - 1) * attribute(node, "dilations", [1])[0] + 1
        stride, pads = attribute(node, "strides", [1])[0], attribute(node, "pads", [0, 0])
        if not attribute(node, "auto_pad", b"").startswith(b"SAME"):
            self.margin += (reach - pads[0] - pads[len(pads) // 2] - stride) * self.stride
        self.stride *= stride
        self.channels = weights[0] if weights else self.channels


def fitting_sides(graph: Graph, first: NodeProto, axes: int) -> tuple[int, ...]:
    """The length, if one is demanded, of each of the `axes` axes that `first` slides along."""
    grid, reshaped_by = _Grid(), None
    for node in _main_path(graph, first) if axes <= 2 else ():
        if ops.has(node, Trait.CONVOLUTION | Trait.POOL):
            grid.slide(graph, node)
        elif ops.has(node, Trait.PERMUTES) and not ops.has(node, Trait.SAME_SHAPE):
            reshaped_by = node
        elif (
            reshaped_by and grid.channels and (side := _side(graph, node, reshaped_by, grid, axes))
        ):
            # The rounder size is the likelier, unless the windows overhang it.
            return (side * grid.stride + max(grid.margin, 0),)
        elif not ops.has(node, Trait.SAME_SHAPE) and node.op_type != "Concat":
            break
    return ()


def _side(graph: Graph, node: NodeProto, reshaped_by: NodeProto, grid: _Grid, axes: int) -> int:
    """The cells a side that the weights of `node` were made for, or 0."""
    shape = graph.constant_shape(operand(node, ops.of(node).weight)) or ()
    if len(shape) < 2:
        return 0
    if node.op_type == "Add" and shape[-1] == grid.channels:  # a position for each cell
        cells, spare = float(shape[-2]), _MOST_EXTRA_TOKENS
    elif _is_dense_over_all(graph, node, reshaped_by):
        cells, spare = shape[attribute(node, "transB", 0)] / grid.channels, 0
    else:
        return 0
    side = math.isqrt(int(cells)) if axes == 2 else int(cells)
    return side if side > 1 and cells - side**axes <= spare else 0


def _is_dense_over_all(graph: Graph, node: NodeProto, reshaped_by: NodeProto) -> bool:
    """Whether `node` takes the whole grid at once, and not a row or a cell at a time."""
    if not ops.has(node, Trait.PRODUCT):
        return False
    target = graph.constant_shape(operand(reshaped_by, 1))
    return "Gemm" in node.op_type or reshaped_by.op_type == "Flatten" or target == (2,)


def _main_path(graph: Graph, first: NodeProto) -> Iterator[NodeProto]:
    """A node, its first reader, and so on. Keeping to each value's producer rules out a cycle."""
    node: NodeProto | None = first
    while node is not None:
        yield node
        readers = (each for each, _ in graph.readers(node.output[0]) if each.op_type != "Shape")
        node = next((each for each in readers if graph.producer(each.output[0]) is each), None)
