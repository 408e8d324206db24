"""Finding products by a constant matrix: MatMul, Gemm, and a fused Attention's projections."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto

from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.rewrite.editing import CONTRIB_DOMAIN, sole_reader
from ortkit.rewrite.int8.calibration import Activation, Floats
from ortkit.rewrite.int8.windows import original_name
from ortkit.rewrite.working import WorkingModel

OPERATORS = ("MatMul", "Gemm", f"{CONTRIB_DOMAIN}.Attention")

_FEWEST_WEIGHTS = 4096
_PAST = 4


def why_not(model: WorkingModel, node: NodeProto) -> str | None:
    shape = Product(model, node).shape
    if len(shape) != 2:
        return "its weight is not a matrix"
    if math.prod(shape) < _FEWEST_WEIGHTS:
        return "it is too small to gain"
    bias, rows = operand(node, 2), ((), (1,), shape[1:], (1, shape[1]))
    if attribute(node, "transA") or (bias and model.weight_shape(bias) not in rows):
        return "its input is transposed, or its bias is not a constant row"
    if node.op_type == "Attention" and not _is_plain_attention(node):
        return "it has a cache, rotary positions or projections of different sizes"
    return None


@dataclass(frozen=True, eq=False)
class Product:
    """`output = input @ matrix + bias`, which takes in a following Add of a constant row."""

    model: WorkingModel
    node: NodeProto

    @property
    def layer(self) -> str:
        return original_name(self.node)

    @property
    def input(self) -> Activation:
        return Activation(self.node.input[0], -1)

    @cached_property
    def _add(self) -> tuple[str, str] | None:
        """The bias and the output of that Add."""
        add = sole_reader(self.model, self.node.output[0], "Add")
        if add and self.node.op_type == "MatMul":
            for name in add.input:
                if self.model.weight_shape(name) == self.shape[1:]:  # more axes may add to the rank
                    return name, add.output[0]
        return None

    @property
    def output(self) -> str:
        return self._add[1] if self._add else str(self.node.output[0])

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.model.weight_shape(self.node.input[1]) or ()
        return shape[::-1] if attribute(self.node, "transB") else shape

    def matrix(self) -> Floats:
        matrix = self.model.weight(self.node.input[1])
        matrix = matrix.T if attribute(self.node, "transB") else matrix
        return matrix * np.float32(attribute(self.node, "alpha", 1))

    @cached_property
    def digest(self) -> bytes:
        """Equal for products by equal matrices, however the graph stores them."""
        return digest_of(self.matrix())

    def bias(self) -> Floats | np.float32:
        name = self._add[0] if self._add else operand(self.node, 2)
        beta = np.float32(attribute(self.node, "beta", 1))
        return self.model.weight(name).ravel() * beta if name else np.float32(0)


def digest_of(matrix: Floats) -> bytes:
    return hashlib.sha256(repr(matrix.shape).encode() + matrix.tobytes()).digest()


def _is_plain_attention(node: NodeProto) -> bool:
    is_even = len(set(attribute(node, "qkv_hidden_sizes", [0]))) == 1
    has_cache = operand(node, _PAST) or len(flow.producers([node])) > 1
    return is_even and not has_cache and not attribute(node, "do_rotary")
