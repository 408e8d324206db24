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
from ortkit.rewrite.int8.operators import quantise, scale_inputs
from ortkit.rewrite.int8.scales import TINY, Scale
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel

OPERATORS = ("MatMul", "Gemm", f"{CONTRIB_DOMAIN}.Attention")

_FEWEST_WEIGHTS = 4096
_HEADROOM = 1.2  # for values beyond those that calibration saw
_QUIET_CHANNELS = 0.9
# Smoothing and per-row scales each take a pass over the activation, so they must earn it.
_LEAST_SMOOTHING_GAIN, _LEAST_PER_ROW_GAIN = 2, 3
_FEWEST_ROWS_FOR_A_RANGE = 200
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


@dataclass(frozen=True)
class _Encoding:
    """How an activation becomes uint8: divided by `divisor`, by its row's peak, then by `scale`."""

    divisor: Floats
    scale: Scale
    least_peak: np.float32 | None = None
    """None where rows have no scale of their own."""
    is_one_sided: bool = False
    """Whether a row's peak is its largest value, and not its largest size."""

    def steps(self, rows: Floats) -> Floats | np.float32:
        if self.least_peak is None:
            return self.scale.step
        smoothed = (rows if self.is_one_sided else np.abs(rows)) / self.divisor
        return np.asarray(np.maximum(smoothed.max(1), self.least_peak) * self.scale.step)


def _fixed(seen: Observed, divisor: Floats) -> _Encoding:
    low, high = (seen.low / divisor).min(), (seen.high / divisor).max()
    return _Encoding(divisor, Scale.spanning(low * _HEADROOM, high * _HEADROOM))


def _per_row(seen: Observed, divisor: Floats) -> _Encoding:
    """Activations such as GELU's have a floor, and need few of the 256 values below zero."""
    depth = -float((seen.low / divisor).min()) * _HEADROOM
    usual = float(np.median((seen.rows / divisor).max(1)))
    if depth >= usual / 2 or seen.rows_seen < _FEWEST_ROWS_FOR_A_RANGE:
        return _Encoding(divisor, Scale(np.float32(1 / 127), np.uint8(128)), TINY)
    zero = math.ceil(255 * depth / (depth + usual))
    least_peak = max(np.float32(depth * (255 - zero) / max(zero, 1)), TINY)
    scale = Scale(np.float32(1 / (255 - zero)), np.uint8(zero))
    return _Encoding(divisor, scale, least_peak, is_one_sided=True)


def _choose_encoding(seen: Observed, matrix: Floats) -> _Encoding:
    estimate = scales.NoiseEstimate(seen, matrix)

    def noise(encoding: _Encoding) -> float:
        return estimate(encoding.divisor, encoding.steps(seen.rows))

    def smoothed(encode: partial[_Encoding]) -> _Encoding:
        tried = scales.divisors(seen.peaks, estimate.norms, _QUIET_CHANNELS)
        return encode(scales.best_divisor(tried, lambda d: noise(encode(d)), _LEAST_SMOOTHING_GAIN))

    fixed, per_row = (smoothed(partial(form, seen)) for form in (_fixed, _per_row))
    is_range_known = seen.rows_seen >= _FEWEST_ROWS_FOR_A_RANGE
    is_fixed_enough = is_range_known and noise(fixed) <= noise(per_row) * _LEAST_PER_ROW_GAIN
    return fixed if is_fixed_enough else per_row


class Products:
    def __init__(
        self, editor: Editor, products: Sequence[Product], seen: Mapping[Activation, Observed]
    ) -> None:
        self._editor, self._products, self._seen = editor, products, seen
        self._encoding = cache(self._choose)
        self._weights: dict[str, tuple[str, str, str]] = {}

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

    def _choose(self, activation: Activation) -> _Encoding:
        """Products that read one activation, as query, key and value do, share its encoding."""
        matrices = [each.matrix() for each in self._products if each.input == activation]
        return _choose_encoding(self._seen[activation], np.concatenate(matrices, axis=1))

    def _write_input(self, activation: Activation) -> tuple[str, str | None]:
        """Returns the uint8 value, and the peak of each row if it was divided by that."""
        editor, encoding = self._editor, self._encoding(activation)
        value, peak = activation.value, None
        named, weight = partial(editor.name, value), partial(editor.weight, value)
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
            divisor = self._encoding(product.input).divisor
            rounded = scales.round_columns(product.matrix() * divisor[:, None])
            mean = self._seen[product.input].rows.mean(0) / divisor
            # Not `@`, whose BLAS threads would go on spinning into the timings.
            bias = product.bias() + np.einsum("k,kn->n", mean, rounded.error)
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
