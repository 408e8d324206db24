"""Writing products by a constant matrix in int8, each in any of its forms."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from ortkit.model.graph import attribute, operand
from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor
from ortkit.rewrite.int8 import encodings, folding, scales
from ortkit.rewrite.int8.calibration import Activation, Floats, Observed
from ortkit.rewrite.int8.encodings import Candidate, Input
from ortkit.rewrite.int8.matrices import Product
from ortkit.rewrite.int8.rows import Rows, RowWriter
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.precision import Form

# For each form, the share of int8's saving that it will give up to halve the noise.
_PRICES = (0.012, 0.06, 0.5)
_LEAST_GAIN = 1.2  # a slower form is offered only if it cuts the noise by this factor
_ATTENTION_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value", "unidirectional")
_MASK, _ATTENTION_BIAS = 3, 5
_ONE = np.ones(1, np.float32)

_Block = tuple[Product, ...]


class StoredMatrix(NamedTuple):
    """A matrix is about `weights * steps / divisor`, with a step for each column."""

    weights: str
    steps: Floats
    divisor: Floats


class _Stored(NamedTuple):
    """The matrix of one product, and its rows of constants."""

    matrix: StoredMatrix
    bias: Floats
    centre: Floats
    """The centre's product with the matrix."""
    sums: Floats
    """The sum of each column."""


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
        self._blocks, self._sources = _blocks(products), {each.output: each for each in products}
        self._place = {p.layer: (block, p.input) for block in self._blocks for p in block}
        self.blocks = [[each.layer for each in block] for block in self._blocks]
        self._forms, self._stored = cache(self._choose_forms), cache(self._store)

    def forms(self, layer: str) -> list[Form]:
        block, activation = self._place[layer]
        chosen = [form[activation] for form in self._forms(block)]
        least = chosen[0].cost
        return [
            Form("by row" if encoding.peak else "fixed", noise, max(cost - least, 0))
            for encoding, noise, cost in chosen
        ]

    def write(self, layers: Mapping[str, int]) -> dict[bytes, StoredMatrix]:
        """Returns the matrices that this version has, by their digests."""
        sources = {p.output: p for p in self._sources.values() if p.layer in layers}
        todo: list[tuple[Product, Rows, _Stored]] = []
        folded: dict[Product, tuple[str, Floats]] = {}
        for block in self._blocks:
            chosen = [each for each in block if each.layer in layers]
            form = max((layers[each.layer] for each in chosen), default=0)
            for activation, readers in _by_input(chosen).items():
                encoding, smoothed = self._forms(block)[form][activation].encoding, None
                base = self._editor.name(activation.value, str(form))
                fold = folding.find(readers, sources)
                if fold and encoding.can_fold(can_centre=fold.can_centre):
                    names = fold.write(self._editor, encoding.centre, encoding.divisor, base)
                    smoothed = names[activation.value]
                    if fold.source:
                        folded[fold.source] = names[fold.source.output], encoding.divisor
                rows = self._rows.write(readers, encoding, base, smoothed)
                todo += [(each, rows, self._stored(block, form)[each]) for each in readers]
        for product, rows, stored in todo:
            self._write_layer(product, rows, stored, *folded.get(product, (product.output, _ONE)))
        return {product.digest: stored.matrix for product, _, stored in todo}

    def _choose_forms(self, block: _Block) -> list[dict[Activation, Candidate]]:
        distinct = {each.digest: each for each in block}
        is_tied = any(digest in self._tied for digest in distinct)
        weights = scales.Weights((each.matrix() for each in distinct.values()), is_tied=is_tied)
        inputs = {
            each: self._rows.describe(each, folding.find(readers, self._sources))
            for each, readers in _by_input(block).items()
        }
        for_all = encodings.candidates(_merged(list(inputs.values())), weights)
        forms: list[dict[Activation, Candidate]] = []
        for price in _PRICES:
            form = dict.fromkeys(inputs, lead := encodings.best(for_all, price))
            if len(inputs) > 1:  # they share the smoothing, and each has its own scales
                for each, given in inputs.items():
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
            sums = rounded.weights.sum(0).astype(np.float32) * rounded.steps
            for each in (each for each in block if each.digest == digest):
                encoding = chosen[each.input].encoding
                bias, centre = each.bias() + np.zeros_like(sums), np.zeros_like(sums)
                if encoding.centre is not None:
                    centre = _times(encoding.centre, matrix)
                if not encoding.is_proportional:  # otherwise this constant could swamp a quiet row
                    mean = encoding.smoothed(self._seen[each.input].rows).mean(0)
                    bias += centre + _times(mean, rounded.error)
                stored[each] = _Stored(shared, bias, centre, sums)
        return stored

    def _write_layer(
        self, product: Product, rows: Rows, stored: _Stored, output: str, divisor: Floats
    ) -> None:
        """Writes the product's result, over `divisor`, to `output`."""
        editor, matrix = self._editor, stored.matrix.weights
        add, named = editor.add, partial(editor.name, product.output)

        def columns(part: str, row: Floats) -> str:
            return editor.weight_by_contents(product.output, part, row / divisor)

        if product.digest in self._tied:  # the runtime does this once, when it loads the model
            matrix = add("Transpose", [matrix], named("matrix"))
        if product.node.op_type == "Attention":
            self._write_attention(product.node, output := named("projections"))
        steps = columns("steps", stored.matrix.steps)
        operands = [rows.stored, matrix, rows.step, steps, rows.zero]
        multiply = partial(add, "MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
        if rows.peaks is None:
            multiply([*operands, "", columns("bias", stored.bias)], output)
            return
        # These terms undo each row's offset, peak and centring, in that order.
        terms = []
        if rows.offsets:
            moved = add("Mul", [rows.offsets, columns("sums", stored.sums)], named("offsets"))
            terms.append(("Add", moved))
        terms.append(("Mul", rows.peaks))
        if rows.shares:
            centres = add("Mul", [rows.shares, columns("centre", stored.centre)], named("centres"))
            terms.append(("Add", centres))
        if stored.bias.any():
            # With a bias of one axis, the runtime would make a BiasGelu, which is slower.
            has_rows = editor.model.analysis.rank(product.input.value) > 1
            terms.append(("Add", columns("bias", stored.bias[None] if has_rows else stored.bias)))
        names = [*(named(f"term/{index}") for index in range(len(terms))), output]
        multiply(operands, names[0])
        for (op_type, term), (before, after) in zip(terms, pairwise(names), strict=True):
            add(op_type, [before, term], after)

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
    """Groups the products that are linked, however indirectly, by an input or a matrix."""
    block_of: dict[object, list[Product]] = {}
    for product in products:
        keys = product.input, product.digest
        joined = [*dict.fromkeys(each for key in keys for each in block_of.get(key, ())), product]
        block_of |= {key: joined for each in joined for key in (each.input, each.digest)}
    return list(dict.fromkeys(map(tuple, block_of.values())))


def _by_input(products: Sequence[Product]) -> dict[Activation, list[Product]]:
    return {p.input: [each for each in products if each.input == p.input] for p in products}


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
