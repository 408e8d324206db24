"""The input size that a stack of convolutions needs in order to fit the weights after it.

Exports often leave height and width free although a dense layer or a table of positions
accepts one size only.
"""

import math
from dataclasses import dataclass

from onnx import NodeProto

from ortkit.model.graph import Graph, attribute, operand

# Operator -> the slot of its weights.
CONVOLUTIONS = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
POOLS = frozenset({"MaxPool", "AveragePool", "LpPool"})
ELEMENTWISE = frozenset(
    {"Identity", "Cast", "CastLike", "Dropout", "Clip", "Abs", "Neg", "Log", "Exp", "Sqrt", "Erf"}
    | {"Add", "Sub", "Mul", "Div", "Pow", "Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Tanh"}
    | {"Sigmoid", "HardSigmoid", "HardSwish", "LRN", "BatchNormalization", "Normalizer"}
    | {"InstanceNormalization", "LayerNormalization", "Scaler", "Imputer"}
    | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
)
_PASSED_THROUGH = ELEMENTWISE | {"Flatten", "Reshape", "Transpose", "Concat"}
_MOST_EXTRA_TOKENS = 8  # class and register tokens have positions too


@dataclass
class _Grid:
    """A grid of n cells a side is made from an input of at least n * stride + margin."""

    stride: int = 1
    margin: int = 0
    channels: int = 0

    def slide(self, graph: Graph, node: NodeProto) -> None:
        weights = graph.constant_shape(operand(node, CONVOLUTIONS.get(node.op_type, 1))) or ()
        kernel = attribute(node, "kernel_shape", weights[2:] or [1])[0]
        reach = (kernel - 1) * attribute(node, "dilations", [1])[0] + 1
        stride, pads = attribute(node, "strides", [1])[0], attribute(node, "pads", [0, 0])
        if not attribute(node, "auto_pad", b"").startswith(b"SAME"):
            self.margin += (reach - pads[0] - pads[len(pads) // 2] - stride) * self.stride
        self.stride *= stride
        self.channels = weights[0] if weights else self.channels


def fitting_sides(graph: Graph, first: NodeProto, axes: int) -> tuple[int, ...]:
    """Likely lengths for each of the `axes` axes along which the node `first` slides."""
    grid, flattened = _Grid(), False
    node: NodeProto | None = first
    while node is not None:
        flattened |= node.op_type in ("Flatten", "Reshape", "Transpose")
        if node.op_type in CONVOLUTIONS or node.op_type in POOLS:
            grid.slide(graph, node)
        elif flattened and (cells := _cells_expected(graph, node, grid.channels)) > 1:
            side = math.floor(cells ** (1 / axes) + 1e-6)
            if cells - side**axes > _MOST_EXTRA_TOKENS:
                break
            # The rounder size is the likelier, unless the windows overhang it.
            return (side * grid.stride + max(grid.margin, 0),)
        elif node.op_type not in _PASSED_THROUGH:
            break
        node = _next(graph, node)
    return ()


def _cells_expected(graph: Graph, node: NodeProto, channels: int) -> int:
    shape = graph.constant_shape(operand(node, 1)) or ()
    if len(shape) < 2 or not channels:
        return 0
    if node.op_type == "Add" and shape[-1] == channels:  # a position for each cell
        return shape[-2]
    if node.op_type in ("Gemm", "MatMul", "MatMulInteger"):
        cells, left_over = divmod(shape[attribute(node, "transB", 0)], channels)
        return 0 if left_over else cells
    return 0


def _next(graph: Graph, node: NodeProto) -> NodeProto | None:
    # Sibling subgraphs may reuse names; keeping to first producers rules out a loop.
    readers = (reader for reader, _ in graph.readers(node.output[0]))
    return next(
        (
            reader
            for reader in readers
            if reader.op_type != "Shape" and graph.producer(reader.output[0]) is reader
        ),
        None,
    )
