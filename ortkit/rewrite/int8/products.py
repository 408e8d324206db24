"""Writing products by a constant matrix in int8, each in any of its forms."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ortkit.model.graph import attribute, operand
from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor
from ortkit.rewrite.int8 import encodings, scales
from ortkit.rewrite.int8.calibration import Activation, Floats, Observed
from ortkit.rewrite.int8.encodings import Candidate, Encoding, Input
from ortkit.rewrite.int8.matrices import Product
from ortkit.rewrite.int8.rows import Rows, RowWriter
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.precision import Form

# For each form, the share of int8's saving that it will give up to halve the noise.
_PRICES = (0.06, 0.5)
_LEAST_GAIN = 1.2  # of a form's noise over that of the one before
_ATTENTION_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value", "unidirectional")
_MASK, _ATTENTION_BIAS = 3, 5

_Block = tuple[Product, ...]


class StoredMatrix(NamedTuple):
    """A matrix is about `weights * steps / divisor`, with a step for each column."""

    weights: str
    steps: Floats
    divisor: Floats


class _Stored(NamedTuple):
    """The weights of one product. Those that its encoding does not need are ""."""

    matrix: StoredMatrix
    steps: str
    bias: str
    centre: str
    """The centre's product with the matrix, if each row has its own share of it."""
    sums: str
    """The sum of each column, if each row is moved by its own offset."""


class Products:
    """Products that share an input or a matrix are a block, which has one smoothing and one form.

    Args:
        tied: The digests of the matrices whose columns a table reads as its rows.
    """

    def __init__(
        self,
        editor: Editor,
        products: Sequence[Product],
        seen: Mapping[Activation, Observed],
        signals: Signals,
        tied: Collection[bytes],
    ) -> None:
        self._editor, self._seen, self._tied = editor, seen, tied
        self._rows = RowWriter(editor, seen, signals)
        self._blocks = _blocks(products)
        self._block_of = {each.layer: block for block in self._blocks for each in block}
        self._forms, self._stored = cache(self._choose_forms), cache(self._store)

    @property
    def blocks(self) -> list[list[str]]:
        return [[each.layer for each in block] for block in self._blocks]

    def forms(self, layer: str) -> list[Form]:
        block = self._block_of[layer]
        activation = next(each.input for each in block if each.layer == layer)
        chosen = [form[activation] for form in self._forms(block)]
        return [
            Form("by row" if each.encoding.peak else "fixed", each.noise, extra)
            for each in chosen
            for extra in [max(each.cost - chosen[0].cost, 0)]
        ]

    def write(self, layers: Mapping[str, int]) -> dict[bytes, StoredMatrix]:
        """Returns the matrices that this version has, by their digests."""
        matrices = {}
        for block in self._blocks:
            if not (chosen := [each for each in block if each.layer in layers]):
                continue
            form = max(layers[each.layer] for each in chosen)
            stored = self._stored(block, form)
            for activation, candidate in self._forms(block)[form].items():
                if readers := [each for each in chosen if each.input == activation]:
                    rows = self._rows.write(activation, candidate.encoding, readers, str(form))
                    for product in readers:
                        self._write_layer(product, rows, stored[product])
                        matrices[product.digest] = stored[product].matrix
        return matrices

    def _choose_forms(self, block: _Block) -> list[dict[Activation, Candidate]]:
        weights = scales.Weights(each.matrix() for each in {p.digest: p for p in block}.values())
        inputs = {
            each: self._rows.describe(each, [p for p in block if p.input == each])
            for each in dict.fromkeys(p.input for p in block)
        }
        for_all = encodings.candidates(_merged(list(inputs.values())), weights)
        forms: list[dict[Activation, Candidate]] = []
        for price in _PRICES:
            form = dict.fromkeys(inputs, lead := encodings.best(for_all, price))
            for each, given in inputs.items() if len(inputs) > 1 else ():
                alike = encodings.candidates(given, weights, lead.encoding.divisor)
                form[each] = encodings.best(alike, price)
            if not forms or _noise(form) * _LEAST_GAIN < _noise(forms[-1]):
                forms.append(form)
        return forms

    def _store(self, block: _Block, form: int) -> dict[Product, _Stored]:
        chosen, stored = self._forms(block)[form], {}
        for digest, first in {each.digest: each for each in block}.items():
            matrix, divisor = first.matrix(), chosen[first.input].encoding.divisor
            rounded = scales.round_columns(matrix * divisor[:, None])
            weights = rounded.weights.T if digest in self._tied else rounded.weights
            name = self._editor.weight(first.output, f"{form}/weights", weights)
            shared = StoredMatrix(name, rounded.steps, divisor)
            steps = self._editor.weight(first.output, f"{form}/steps", rounded.steps)
            for each in (each for each in block if each.digest == digest):
                terms = self._terms(each, chosen[each.input].encoding, matrix, rounded)
                names = (
                    "" if term is None else self._editor.weight(each.output, f"{form}/{part}", term)
                    for part, term in zip(_Stored._fields[2:], terms, strict=True)
                )
                stored[each] = _Stored(shared, steps, *names)
        return stored

    def _terms(
        self, product: Product, encoding: Encoding, matrix: Floats, rounded: scales.Rounded
    ) -> tuple[Floats | None, ...]:
        """The bias, centre and sums of `_Stored`."""
        rows = encoding.smoothed(self._seen[product.input].rows)
        bias = product.bias() + np.zeros_like(rounded.steps)
        centre = sums = None
        if not encoding.is_proportional:  # where this correction would swamp a quiet row's answer
            bias += _times(rows.mean(0), rounded.error)
        if encoding.centre is not None and encoding.projection is not None:
            centre = _times(encoding.centre, matrix)
        elif encoding.centre is not None:
            bias += _times(encoding.centre, matrix)
        if encoding.peak == "span":
            sums = rounded.weights.sum(0).astype(np.float32) * rounded.steps
        return bias, centre, sums

    def _write_layer(self, product: Product, rows: Rows, stored: _Stored) -> None:
        editor, matrix = self._editor, stored.matrix.weights
        if product.digest in self._tied:  # the runtime does this once, when it loads the model
            matrix = editor.add("Transpose", [matrix], editor.name(product.output, "matrix"))
        if product.node.op_type == "Attention":
            packed = editor.name(product.output, "projections")
            self._write_product(rows, matrix, stored, packed)
            self._write_attention(product.node, packed)
        else:
            self._write_product(rows, matrix, stored, product.output)

    def _write_product(self, rows: Rows, matrix: str, stored: _Stored, output: str) -> None:
        add, named = self._editor.add, partial(self._editor.name, output)
        operands = [rows.stored, matrix, rows.step, stored.steps, rows.zero]
        multiply = partial(add, "MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
        if rows.peaks is None:
            multiply([*operands, "", stored.bias], output)
            return
        whole = multiply(operands, named("product"))
        if rows.offsets:
            offsets = add("Mul", [rows.offsets, stored.sums], named("offsets"))
            whole = add("Add", [whole, offsets], named("moved back"))
        whole = add("Mul", [whole, rows.peaks], named("unscaled"))
        if rows.shares:
            centres = add("Mul", [rows.shares, stored.centre], named("restored"))
            whole = add("Add", [whole, centres], named("uncentred"))
        add("Add", [whole, stored.bias], output)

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


def _blocks(products: Sequence[Product]) -> list[_Block]:
    block_of: dict[object, list[Product]] = {}
    for product in products:
        keys = product.input, product.digest
        joined = [*dict.fromkeys(each for key in keys for each in block_of.get(key, ())), product]
        block_of |= {key: joined for each in joined for key in (each.input, each.digest)}
    return list(dict.fromkeys(map(tuple, block_of.values())))


def _merged(inputs: Sequence[Input]) -> Input:
    """The inputs of a block, as if they were one."""
    each_seen, is_unbounded, *others = zip(*inputs, strict=True)
    seen = copy(each_seen[0])
    seen.low = np.min([each.low for each in each_seen], axis=0)
    seen.high = np.max([each.high for each in each_seen], axis=0)
    seen.rows = np.concatenate([each.rows[:: len(inputs)] for each in each_seen])
    seen.rows_seen = sum(each.rows_seen for each in each_seen)
    return Input(seen, any(is_unbounded), *map(all, others))


def _noise(form: Mapping[Activation, Candidate]) -> float:
    return sum(each.noise for each in form.values())


def _times(row: Floats, matrix: Floats) -> Floats:
    # Not `@`, whose BLAS threads would go on spinning into the timings.
    return np.asarray(np.einsum("k,kn->n", row, matrix), np.float32)
