"""Embedding tables in int8, with a scale for each row. They save space, and not time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate

import numpy as np
from onnx import NodeProto, TensorProto

from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.int8.calibration import Floats
from ortkit.rewrite.int8.matrices import Product, digest_of
from ortkit.rewrite.int8.products import StoredMatrix
from ortkit.rewrite.int8.scales import TINY
from ortkit.rewrite.precision import Form, layer_name
from ortkit.rewrite.working import WorkingModel

_NARROWEST = 16  # in a narrower table, the scales take much of what is saved
_LARGEST_ITEM = np.finfo(np.float32).max / 2  # a larger one may be rounded up to infinity
# The smallest tables are not worth the extra nodes. Up to this share of all weights stays float32.
_SHARE_LEFT = 0.02


class Tables:
    """Each lookup is a layer. A table that a product uses too, transposed, is stored once."""

    def __init__(self, editor: Editor, products: Sequence[Product]) -> None:
        self._editor, model = editor, editor.model
        self._lookups: dict[str, list[NodeProto]] = {}
        for node in model.nodes:
            if _is_lookup(model, node):
                name = node.input[0]
                while alias := model.graph.producer(name, "Identity"):
                    name = alias.input[0]
                self._lookups.setdefault(name, []).append(node)
        sizes = {name: math.prod(model.weight_shape(name) or ()) for name in self._lookups}
        self._layer_with = {each.digest: each.layer for each in products}
        spare = _SHARE_LEFT * (sum(sizes.values()) + sum(math.prod(p.shape) for p in products))
        by_size = sorted(sizes, key=sizes.__getitem__)
        self.tied: dict[str, bytes] = {}
        """For each table that is a product's matrix too, the digest of that."""
        for name, total in zip(by_size, accumulate(map(sizes.__getitem__, by_size)), strict=True):
            table = model.weight(name)
            is_alike = any(each.shape == table.T.shape for each in products)
            if is_alike and (digest := digest_of(table.T)) in self._layer_with:
                self.tied[name] = digest
            elif total < spare or not (_is_private(model, name) and _survives_rounding(table)):
                del self._lookups[name]
        self._table_of = {layer_name(n): t for t, nodes in self._lookups.items() for n in nodes}
        self.layers = {layer: float(sizes[table]) for layer, table in self._table_of.items()}
        self._own, self._noise = cache(self._store), cache(self._measure)

    def join(self, blocks: Iterable[Sequence[str]]) -> list[list[str]]:
        """Adds the lookups of a tied table to its product's block, and the rest as new blocks."""
        joined = [list(block) for block in blocks]
        for table, nodes in self._lookups.items():
            if table not in self.tied:
                joined.append(block := [])
            else:
                block = next(each for each in joined if self._layer_with[self.tied[table]] in each)
            block += map(layer_name, nodes)
        return joined

    def forms(self, layer: str) -> list[Form]:
        return [Form("by row", self._noise(self._table_of[layer]))]

    def write(self, layers: Collection[str], matrices: Mapping[bytes, StoredMatrix]) -> None:
        """`matrices` are those of the products that are in int8 in this version."""
        for table, nodes in self._lookups.items():
            shared = matrices.get(self.tied[table]) if table in self.tied else None
            for node in nodes:
                if layer_name(node) in layers:
                    self._write_lookup(node, shared or self._own(table))

    def _write_lookup(self, node: NodeProto, stored: StoredMatrix) -> None:
        editor, output, ids = self._editor, node.output[0], node.input[1]
        add, named = editor.add, partial(editor.name, output)
        weight = partial(editor.weight, stored.weights)
        whole = add("Gather", [stored.weights, ids], named("bytes"))
        rows = add("Cast", [whole], named("floats"), to=TensorProto.FLOAT)
        if (stored.divisor != 1).any():
            factor = weight("unsmoothing", 1 / stored.divisor)
            rows = add("Mul", [rows, factor], named("unsmoothed"))
        steps = add("Gather", [weight("steps", stored.steps[:, None]), ids], named("steps"))
        add("Mul", [rows, steps], output)

    def _store(self, name: str) -> StoredMatrix:
        table = self._editor.model.weight(name)
        steps = _steps(table)
        whole = np.rint(table / steps[:, None]).astype(np.int8)
        stored = self._editor.weight(name, "table", whole)
        return StoredMatrix(stored, steps, np.ones(table.shape[1], np.float32))

    def _measure(self, name: str) -> float:
        table = self._editor.model.weight(name)
        power = np.einsum("nk,nk->", table, table, dtype=float) / table.size
        return float(np.square(_steps(table), dtype=float).mean() / 12 / (power or 1))


def _is_private(model: WorkingModel, table: str) -> bool:
    """Whether only lookups read it. Any other reader would keep the float32 table in the file."""
    return table not in model.graph.outputs and all(
        _is_private(model, node.output[0])
        if node.op_type == "Identity"
        else _is_lookup(model, node)
        for node, _ in model.graph.readers(table)
    )


def _is_lookup(model: WorkingModel, node: NodeProto) -> bool:
    if flow.operator_name(node) != "Gather" or attribute(node, "axis", 0) not in (0, -2):
        return False
    shape = model.weight_shape(node.input[0]) or ()
    is_constant = model.graph.constant_shape(node.input[1]) is not None  # the runtime folds it
    return len(shape) == 2 and shape[0] > 0 and shape[1] >= _NARROWEST and not is_constant


def _survives_rounding(table: Floats) -> bool:
    """False if an item is not finite or nearly so, or if one wild item would wipe out its row.

    The samples use few of the rows, so judging the model would not show either.
    """
    sizes = np.abs(table)
    if not sizes.max() <= _LARGEST_ITEM:
        return False
    least = _steps(table)[:, None] / 2
    are_mostly_lost = ((sizes > 0) & (sizes < least)).mean(1) > 1 / 2
    return not (least[are_mostly_lost] > np.median(sizes.mean(1, dtype=float))).any()


def _steps(table: Floats) -> Floats:
    return np.asarray(np.maximum(np.maximum(table.max(1), -table.min(1)) / 127, TINY), np.float32)
