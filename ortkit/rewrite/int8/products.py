"""Products by a constant matrix: MatMul, Gemm, and the projections of a fused Attention."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor, sole_reader
from ortkit.rewrite.int8 import scales
from ortkit.rewrite.int8.calibration import Activation, Floats, Observed
from ortkit.rewrite.int8.checks import Checks
from ortkit.rewrite.int8.encodings import Encoding, choose_encoding, choose_proportional
from ortkit.rewrite.int8.operators import quantise, reduce, scale_inputs
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel

OPERATORS = ("MatMul", "Gemm", f"{CONTRIB_DOMAIN}.Attention")

_FEWEST_WEIGHTS = 4096
_ATTENTION_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value", "unidirectional")
# How many times longer than calibration's longest a row may be, by what magnifies its error.
_MOST_GROWTH = {"attention": 2, "saturation": 12}
_KEEP_SIGNS = ("Flatten", "Reshape", "Transpose", "MaxPool", "GlobalAveragePool", "ReduceMean")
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


class _Rows(NamedTuple):
    """The values that hold an encoded activation."""

    stored: str
    peaks: str | None
    """What each row was divided by."""
    shares: str | None
    """How many times the centre was taken from each row."""


class _Stored(NamedTuple):
    """The weights of one product."""

    matrix: str
    steps: str
    bias: str
    correction: str
    """For the mean rounding error, if that is to be scaled with each row. Or else ""."""
    centre: str
    """The centre's product with the matrix, if each row has its own share of it. Or else ""."""


class Products:
    def __init__(
        self,
        editor: Editor,
        products: Sequence[Product],
        seen: Mapping[Activation, Observed],
        signals: Signals,
        *,
        by_row: bool,
    ) -> None:
        self._editor, self._products, self._seen = editor, products, seen
        self._signals, self._by_row = signals, by_row
        self._checks = Checks(editor, partial(signals.describe, seen=seen))
        self._encoding, self._longest = cache(self._choose), cache(self._choose_longest)
        self._weights: dict[str, _Stored] = {}

    @property
    def has_fixed_scales(self) -> bool:
        return any(self._encoding(each.input).least_peak is None for each in self._products)

    def write(self, layers: Collection[str]) -> None:
        chosen = [each for each in self._products if layer_name(each.node) in layers]
        inputs = {each: self._write_input(each) for each in dict.fromkeys(p.input for p in chosen)}
        for product in chosen:
            if product.node.op_type == "Attention":
                packed = self._editor.name(product.output, "projections")
                self._write_product(product, inputs[product.input], packed)
                self._write_attention(product.node, packed)
            else:
                self._write_product(product, inputs[product.input], product.output)

    def _choose(self, activation: Activation) -> Encoding:
        """Products that read one activation, as query, key and value do, share its encoding."""
        matrices = [each.matrix() for each in self._products if each.input == activation]
        seen, matrix = self._seen[activation], np.concatenate(matrices, axis=1)
        if activation.value not in self._signals.followers:
            return choose_encoding(seen, matrix, by_row=self._by_row)
        is_rectified = _is_rectified(self._editor.model, activation.value)
        return choose_proportional(seen, matrix, is_rectified=is_rectified)

    def _choose_longest(self, activation: Activation) -> float:
        """The length of a smoothed row, beyond which its error is too large for what follows."""
        readers = (each.node for each in self._products if each.input == activation)
        growth = min(
            _MOST_GROWTH.get(self._signals.magnifier_of(n) or "", math.inf) for n in readers
        )
        seen = self._seen[activation]
        rows = self._encoding(activation).smoothed(np.concatenate([seen.rows, seen.extremes]))
        return growth * float(np.linalg.norm(rows, axis=1).max())

    def _write_input(self, activation: Activation) -> _Rows:
        editor, encoding = self._editor, self._encoding(activation)
        value, peaks, shares = activation.value, None, None
        named, weight = partial(editor.name, value), partial(editor.weight, value)
        if encoding.centre is not None:
            centre = weight("centre", encoding.centre)
            if encoding.projection is not None:
                projection = weight("projection", encoding.projection[:, None])
                shares = editor.add("MatMul", [value, projection], named("shares"))
                centre = editor.add("Mul", [shares, centre], named("centres"))
            value = editor.add("Sub", [value, centre], named("centred"))
        if (encoding.divisor != 1).any():
            factor = weight("smoothing", 1 / encoding.divisor)
            value = editor.add("Mul", [value, factor], named("smoothed"))
        if encoding.is_proportional:
            peaks = self._write_checked_peaks(activation, value)
        elif encoding.least_peak is not None:
            sizes = value if encoding.is_one_sided else editor.add("Abs", [value], named("sizes"))
            top = self._over_rows("ReduceMax", activation, sizes)
            peaks = _at_least(editor, top, encoding.least_peak, named("peak"))
        if peaks:
            inverse = editor.add("Reciprocal", [peaks], named("inverse"))
            value = editor.add("Mul", [value, inverse], named("scaled"))
        scale = scale_inputs(editor, activation.value, "rows", encoding.scale)
        return _Rows(quantise(editor, value, scale, named("rows")), peaks, shares)

    def _write_checked_peaks(self, activation: Activation, rows: str) -> str:
        """The largest size in each row, or NaN for a row that is not finite."""
        editor, value = self._editor, activation.value
        named, weight = partial(editor.name, value), partial(editor.weight, value)
        squares = editor.add("Mul", [rows, rows], named("squares"))
        top = self._over_rows("ReduceMax", activation, squares)
        # The runtime's maximum may pass over a NaN, and a sum does not.
        total = self._over_rows("ReduceSum", activation, squares)
        zero = editor.add("Mul", [total, weight("zero", np.float32(0))], named("zero or NaN"))
        least = editor.add("Add", [zero, weight("least", np.square(scales.TINY))], named("floor"))
        peaks = editor.add("Sqrt", [editor.add("Add", [top, least], named("sum"))], named("peak"))
        if math.isfinite(longest := self._longest(activation)):
            return self._checks.size(peaks, value, total, longest**2)
        return peaks

    def _over_rows(self, op_type: str, activation: Activation, rows: str) -> str:
        # Older runtimes ignore a negative axis on an empty value, so -1 is for unknown ranks only.
        last = self._editor.model.analysis.rank(activation.value) - 1
        return reduce(self._editor, op_type, rows, [last], self._editor.name(rows, op_type))

    def _write_product(self, product: Product, rows: _Rows, output: str) -> None:
        editor, stored = self._editor, self._stored(product)
        named, scale = partial(editor.name, output), self._encoding(product.input).scale
        step, zero = scale_inputs(editor, product.input.value, "rows", scale)
        operands = [rows.stored, stored.matrix, step, stored.steps, zero, ""]
        multiply = partial(editor.add, "MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
        if rows.peaks is None:
            multiply([*operands, stored.bias], output)
            return
        scaled = multiply([*operands, stored.correction], named("product"))
        whole = editor.add("Mul", [scaled, rows.peaks], named("unscaled"))
        if rows.shares:
            centres = editor.add("Mul", [rows.shares, stored.centre], named("restored"))
            whole = editor.add("Add", [whole, centres], named("uncentred"))
        editor.add("Add", [whole, stored.bias], output)

    def _stored(self, product: Product) -> _Stored:
        if product.output not in self._weights:
            encoding, matrix = self._encoding(product.input), product.matrix()
            weight = partial(self._editor.weight, product.output)
            rounded = scales.round_columns(matrix * encoding.divisor[:, None])
            rows = encoding.smoothed(self._seen[product.input].rows)
            bias, correction, centre = product.bias(), "", ""
            if encoding.is_proportional:  # a constant correction would swamp a quiet row's answer
                rows /= np.maximum(np.abs(rows).max(1, keepdims=True), scales.TINY)
                correction = weight("correction", _times(rows.mean(0), rounded.error))
            else:
                bias = bias + _times(rows.mean(0), rounded.error)
            if encoding.centre is not None and encoding.is_proportional:
                centre = weight("product of centre", _times(encoding.centre, matrix))
            elif encoding.centre is not None:
                bias = bias + _times(encoding.centre, matrix)
            names = weight("weights", rounded.weights), weight("steps", rounded.steps)
            self._weights[product.output] = _Stored(
                *names, weight("bias", bias), correction, centre
            )
        return self._weights[product.output]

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


def _is_rectified(model: WorkingModel, value: str) -> bool:
    """Whether the graph itself keeps a value from being negative."""
    while node := model.graph.producer(value, *_KEEP_SIGNS):
        value = node.input[0]
    return model.graph.producer(value, "Relu", "Sigmoid") is not None


def _width(model: WorkingModel, node: NodeProto) -> int:
    rows, columns = model.weight_shape(node.input[1]) or (0, 0)
    return rows if attribute(node, "transB") else columns


def _is_bias(model: WorkingModel, value: str, width: int) -> bool:
    return model.weight_shape(value) in ((), (1,), (width,), (1, width))


def _is_plain_attention(node: NodeProto) -> bool:
    is_even = len(set(attribute(node, "qkv_hidden_sizes", [0]))) == 1
    has_cache = operand(node, _PAST) or len(flow.producers([node])) > 1
    return is_even and not has_cache and not attribute(node, "do_rotary")
