"""Operators that stand for a whole layer or a whole model."""

from __future__ import annotations

from ortkit.shapes.formula import Dim, UndecidedError, product
from ortkit.shapes.rules.call import Call, Dims


def attention(call: Call) -> list[Dims]:
    """Where a dim is symbolic, onnx's own rule computes as if it were 0."""
    batch, heads, length, _ = _by_head(call, 0, "q_num_heads")
    _, shared, seen, key_width = _by_head(call, 1, "kv_num_heads")
    width = _by_head(call, 2, "kv_num_heads")[3]
    total = seen + (call.shape(4)[2] if call.has(4) else 0)
    is_flat = len(call.shape()) == 3
    return [
        [batch, length, heads * width] if is_flat else [batch, heads, length, width],
        [batch, shared, total, key_width],
        [batch, shared, total, width],
        [batch, heads, length, total],
    ]


def _by_head(call: Call, index: int, attribute: str) -> list[Dim]:
    if len(shape := call.shape(index)) == 4:
        return shape
    (batch, length, width), heads = shape, call.attributes[attribute]
    return [batch, heads, length, width // heads]


def _rows(call: Call) -> Dim:
    if len(shape := call.shape()) not in (1, 2):
        raise UndecidedError("its input is neither a row nor a table")
    return product(shape[:-1])


def regression(call: Call) -> list[Dims]:
    return [[_rows(call), call.get("n_targets") or call.get("targets", 1)]]


def tree_classifier(call: Call) -> list[Dims]:
    labels = call.get("classlabels_int64s") or call.attributes["classlabels_strings"]
    return [[_rows(call)], [_rows(call), len(labels)]]


def features(call: Call) -> list[Dims]:
    return [[*(call.shape()[:-1] or [1]), product(call.shape(1))]]


def svm_classifier(call: Call) -> list[Dims]:
    return [[_rows(call)], [_rows(call), None]]
