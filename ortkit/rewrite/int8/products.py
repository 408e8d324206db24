"""Products by a constant matrix: MatMul, Gemm, and the projections of a fused Attention."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor, sole_reader
from ortkit.rewrite.int8 import scales
from ortkit.rewrite.int8.calibration import Activation, Floats, Observed
from ortkit.rewrite.int8.encodings import Encoding, choose_encoding
from ortkit.rewrite.int8.operators import quantise, scale_inputs
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel

OPERATORS = ("MatMul", "Gemm", f"{CONTRIB_DOMAIN}.Attention")

_FEWEST_WEIGHTS = 4096
_ATTENTION_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value", "unidirectional")
_MASK, _PAST, _ATTENTION_BIAS = 3, 4, 5


def why_not(model: WorkingModel, node: NodeProto) -> str | None:
    shape = model.weight_shape(node.input[1]) or ()
    if len(shape) != 2:
        return "its weight is not a matrix"
    if math.prod(shape) < _FEWEST_WEIGHTS:
        return "it is too small to gain"
    bias = operand(node, 2)
    if attribute(node, "transA") or (bias and not _is_bias(model, bias, _width(model, node))):
        return "its input is transposed, or its bias is not a constant row"
    if node.op_type == "Attention" and not _is_plain_attention(node):
        return "it has a cache, rotary positions or projections of different sizes"
    return None


@dataclass(frozen=True)
class Product:
    """`output = input @ matrix + bias`, which takes in a following Add of a constant row."""

    model: WorkingModel
    node: NodeProto

    @property
    def input(self) -> Activation:
        return Activation(self.node.input[0], -1)

    @cached_property
    def _add(self) -> tuple[str, str] | None:
        """The bias and the output of that Add."""
        if self.node.op_type == "MatMul":
            add = sole_reader(self.model, self.node.output[0], "Add")
            for name in add.input if add else ():
                shape = self.model.weight_shape(name)  # more axes would change the output's rank
                if add and shape == (_width(self.model, self.node),):
                    return name, add.output[0]
        return None

    @property
    def output(self) -> str:
        return self._add[1] if self._add else str(self.node.output[0])

    def matrix(self) -> Floats:
        matrix = self.model.weight(self.node.input[1])
        matrix = matrix.T if attribute(self.node, "transB") else matrix
        return matrix * np.float32(attribute(self.node, "alpha", 1))

    def bias(self) -> Floats | np.float32:
        name = self._add[0] if self._add else operand(self.node, 2)
        beta = np.float32(attribute(self.node, "beta", 1))
        return self.model.weight(name).ravel() * beta if name else np.float32(0)


class Products:
    def __init__(
        self,
        editor: Editor,
        products: Sequence[Product],
        seen: Mapping[Activation, Observed],
        *,
        by_row: bool,
    ) -> None:
        self._by_row = by_row
        self._editor, self._products, self._seen = editor, products, seen
        self._encoding = cache(self._choose)
        self._weights: dict[str, tuple[str, str, str]] = {}

    @property
    def has_fixed_scales(self) -> bool:
        return any(self._encoding(each.input).least_peak is None for each in self._products)

    def write(self, layers: Collection[str]) -> None:
        chosen = [each for each in self._products if layer_name(each.node) in layers]
        inputs = {each: self._write_input(each) for each in dict.fromkeys(p.input for p in chosen)}
        for product in chosen:
            if product.node.op_type == "Attention":
                packed = self._editor.name(product.output, "projections")
                self._write_product(product, *inputs[product.input], packed)
                self._write_attention(product.node, packed)
            else:
                self._write_product(product, *inputs[product.input], product.output)

    def _choose(self, activation: Activation) -> Encoding:
        """Products that read one activation, as query, key and value do, share its encoding."""
        matrices = [each.matrix() for each in self._products if each.input == activation]
        return choose_encoding(
            self._seen[activation], np.concatenate(matrices, axis=1), by_row=self._by_row
        )

    def _write_input(self, activation: Activation) -> tuple[str, str | None]:
        """Returns the uint8 value, and the peak of each row if it was divided by that."""
        editor, encoding = self._editor, self._encoding(activation)
        value, peak = activation.value, None
        named, weight = partial(editor.name, value), partial(editor.weight, value)
        if encoding.centre is not None:
            value = editor.add("Sub", [value, weight("centre", encoding.centre)], named("centred"))
        if (encoding.divisor != 1).any():
            factor = weight("smoothing", 1 / encoding.divisor)
            value = editor.add("Mul", [value, factor], named("smoothed"))
        if encoding.least_peak is not None:
            sizes = value if encoding.is_one_sided else editor.add("Abs", [value], named("sizes"))
            if editor.model.opset < 18:
                top = editor.add("ReduceMax", [sizes], named("top"), axes=[-1])
            else:
                axes = weight("axes", np.array([-1], np.int64))
                top = editor.add("ReduceMax", [sizes, axes], named("top"))
            peak = _at_least(editor, top, encoding.least_peak, named("peak"))
            inverse = editor.add("Reciprocal", [peak], named("inverse"))
            value = editor.add("Mul", [value, inverse], named("scaled"))
        scale = scale_inputs(editor, activation.value, "rows", encoding.scale)
        return quantise(editor, value, scale, named("rows")), peak

    def _write_product(self, product: Product, rows: str, peak: str | None, output: str) -> None:
        editor = self._editor
        weights, steps, bias = self._stored(product)
        scale = self._encoding(product.input).scale
        step, zero = scale_inputs(editor, product.input.value, "rows", scale)
        multiply = partial(editor.add, "MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
        if peak is None:
            multiply([rows, weights, step, steps, zero, "", bias], output)
        else:
            scaled = multiply([rows, weights, step, steps, zero], editor.name(output, "product"))
            whole = editor.add("Mul", [scaled, peak], editor.name(output, "unscaled"))
            editor.add("Add", [whole, bias], output)

    def _stored(self, product: Product) -> tuple[str, str, str]:
        """The int8 matrix, its steps, and a bias that makes up for the mean rounding error."""
        name = product.output
        if name not in self._weights:
            encoding, matrix = self._encoding(product.input), product.matrix()
            rounded = scales.round_columns(matrix * encoding.divisor[:, None])
            mean, bias = self._seen[product.input].rows.mean(0), product.bias()
            if encoding.centre is not None:
                mean, bias = mean - encoding.centre, bias + _times(encoding.centre, matrix)
            bias = bias + _times(mean / encoding.divisor, rounded.error)
            self._weights[name] = (
                self._editor.weight(name, "weights", rounded.weights),
                self._editor.weight(name, "steps", rounded.steps),
                self._editor.weight(name, "bias", bias),
            )
        return self._weights[name]

    def _write_attention(self, node: NodeProto, packed: str) -> None:
        """The rest of an Attention. QAttention cannot serve, as it takes no additive mask."""
        editor, output = self._editor, node.output[0]
        parts = [editor.name(output, part) for part in ("query", "key", "value")]
        count: dict[str, Any] = {"num_outputs": len(parts)} if editor.model.opset >= 18 else {}
        name = editor.name(output, "Split")
        editor.add_node(helper.make_node("Split", [packed], parts, name, axis=2, **count))
        inputs = [*parts, "", operand(node, _MASK), operand(node, _ATTENTION_BIAS)]
        given = {name: attribute(node, name) for name in _ATTENTION_ATTRIBUTES}
        editor.add("MultiHeadAttention", inputs, output, domain=CONTRIB_DOMAIN, **given)


def _times(row: Floats, matrix: Floats) -> Floats:
    # Not `@`, whose BLAS threads would go on spinning into the timings.
    return np.asarray(np.einsum("k,kn->n", row, matrix), np.float32)


def _at_least(editor: Editor, value: str, least: np.float32, output: str) -> str:
    if editor.model.opset < 8:  # where Max does not broadcast
        return editor.add("Clip", [value], output, min=float(least))
    return editor.add("Max", [value, editor.weight(output, "least", least)], output)


def _width(model: WorkingModel, node: NodeProto) -> int:
    rows, columns = model.weight_shape(node.input[1]) or (0, 0)
    return rows if attribute(node, "transB") else columns


def _is_bias(model: WorkingModel, value: str, width: int) -> bool:
    return model.weight_shape(value) in ((), (1,), (width,), (1, width))


def _is_plain_attention(node: NodeProto) -> bool:
    is_even = len(set(attribute(node, "qkv_hidden_sizes", [0]))) == 1
    has_cache = operand(node, _PAST) or len(flow.producers([node])) > 1
    return is_even and not has_cache and not attribute(node, "do_rotary")
