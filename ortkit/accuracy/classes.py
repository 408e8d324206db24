"""The classes that an output stands for: its labels, or the top class of its scores."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortkit.accuracy import metrics
from ortkit.memory.dtypes import Array

_SCORES = re.compile(r"logit|prob|score|softmax|class|label", re.IGNORECASE)
_NOT_SCORES = re.compile(r"emb|hidden|pool|feat|vector|state|present|attention|box", re.IGNORECASE)
# Embeddings are nearly always a multiple of this wide, and sets of classes seldom are.
_EMBEDDING_STEP = 32


def as_array(value: Any) -> Array | None:
    """A tensor, or the rows of a ZipMap's sequence of maps. None for anything else."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        rows = [[row[key] for key in sorted(row)] for row in value]
        return np.array(rows) if len(set(map(len, rows))) == 1 else None
    return None


def is_labels(array: Array) -> bool:
    """Text, booleans and wide integers. Narrow integers are quantities, such as pixels."""
    return array.dtype.kind in "OUSb" or (array.dtype.kind in "iu" and array.dtype.itemsize >= 4)


def looks_like_scores(name: str, array: Array) -> bool:
    """Judged by whether it sums to 1, then by its name, then by its shape."""
    if is_labels(array) or not array.ndim or array.shape[axis := _class_axis(array)] < 2:
        return False
    values = array.astype(np.float64)
    with np.errstate(all="ignore"):
        for shares in (values, np.exp(values)):
            if (shares >= 0).all() and np.allclose(shares.sum(axis), 1, atol=1e-2):
                return True
        is_unit_vector = np.allclose((values * values).sum(axis), 1, atol=1e-3)
    if _NOT_SCORES.search(name) or is_unit_vector:
        return False
    is_vector = array.ndim > 1 and array.size == len(array) * array.shape[axis]
    return bool(_SCORES.search(name)) or (is_vector and array.shape[axis] % _EMBEDDING_STEP > 0)


def unchanged(name: str, a: Array, b: Array, real: Array | None = None) -> Array | None:
    """For each top class or label, whether A and B agree. None if the output has no classes.

    `real` has the output's shape, and is false where the output is only padding.
    """
    real = np.ones(a.shape, bool) if real is None else real
    if is_labels(a):
        return np.asarray(a == b)[real]
    if not a.size or metrics.is_text(b):
        return None
    a, b = a.astype(np.float64), b.astype(np.float64)
    if a.ndim and a.shape[axis := _class_axis(a)] > 1:
        first, second = (np.where(real, each, -np.inf).argmax(axis) for each in (a, b))
        return np.asarray(first == second)[real.any(axis)]
    # One score decides between two classes, and only its name tells where the line is.
    for word, line in (("logit", 0), ("prob", 0.5), ("sigmoid", 0.5)):
        if word in name.lower():
            return np.asarray((a > line) == (b > line))[real]
    return None


def _class_axis(array: Array) -> int:
    """The last, except in the layout of convolutions: [batch, classes, height, width]."""
    if array.ndim == 4 and array.shape[1] > 1 and array.shape[2] == array.shape[3]:
        return 1
    return 1 if array.ndim == 3 and array.shape[2] == 1 else array.ndim - 1
