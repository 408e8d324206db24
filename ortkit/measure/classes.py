"""The evidence that an output is class scores, and along which axis."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ortkit import ops
from ortkit.memory.dtypes import Array
from ortkit.model.flow import operator_name
from ortkit.model.graph import Graph, attribute
from ortkit.ops import Trait

_SCORES = re.compile(r"logit|prob|score|softmax|class|label", re.IGNORECASE)
_NOT_SCORES = re.compile(r"emb|hidden|pool|feat|vector|state|present|attention|box", re.IGNORECASE)
# Embeddings are nearly always a multiple of this wide, and sets of classes seldom are.
_EMBEDDING_STEP = 32
_WIDEST_LOGITS = 60  # from a row's lowest to its highest
_MOST_SHARED = 2  # how far a row of logits moves as a whole, over how much its values differ
_MOST_GRADES = 100  # a rounded number with a wider range is a quantity, and not a label
_SUM_TOLERANCE = 5e-3
_PRODUCTS = ops.names(Trait.PRODUCT | Trait.PACKED_PRODUCT)
_CONVOLUTIONS = ops.names(Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION)
_KEEP_THE_AXES = ops.names(Trait.ELEMENTWISE | Trait.CONVERTS | Trait.CHANNEL_NORM)
_KEEP_THE_AXES |= {"Concat", "Resize", "Upsample", "Slice"}
_KEEP_THE_VALUES = ops.names(Trait.PERMUTES) | {"Cast"}


@dataclass(frozen=True)
class Origin:
    """What the graph and the model's config say of an output."""

    axis: int | None = None
    """The axis of the last layer's channels. It may count from the end."""
    is_dense: bool = False
    """Whether that layer is a matrix product."""
    is_ranked: bool = False
    """Whether the graph itself takes the top class of the output."""
    is_not_classes: bool = False
    """Whether it is known to be numbers, or labels that do not exclude each other."""
    class_counts: frozenset[int] = frozenset()
    """The numbers of labels and of tokens in the config."""
    is_labels: bool = False
    """Whether it is the top class of some scores, in whatever dtype."""


class Scores(NamedTuple):
    axis: int
    are_probabilities: bool
    """Otherwise they are logits."""
    is_a_guess: bool = False
    """Whether only its shape and the way that it varies suggest classes."""


def find_origin(graph: Graph | None, name: str, config: Mapping[str, Any]) -> Origin:
    labels = config.get("id2label")
    counts = {len(labels) if isinstance(labels, dict) else None, config.get("vocab_size", 0)}
    known = frozenset(count for count in counts if isinstance(count, int) and count > 1)
    is_not_classes = config.get("problem_type") in ("regression", "multi_label_classification")
    if graph is None:
        return Origin(is_not_classes=is_not_classes, class_counts=known)
    for node, _ in graph.readers(name):
        if node.op_type == "ArgMax":
            return Origin(attribute(node, "axis", 0), is_ranked=True)
    source = name
    while step := graph.producer(source, *_KEEP_THE_VALUES):
        source = step.input[0]
    if graph.producer(source, "ArgMax", "ArgMin"):
        return Origin(is_labels=True)
    axis, passed = _last_layer(graph, name)
    is_dense = not _PRODUCTS.isdisjoint(passed)
    return Origin(axis, is_dense, False, is_not_classes or "Sigmoid" in passed, known)


def _last_layer(graph: Graph, value: str) -> tuple[int | None, list[str]]:
    """The axis of `value` that the last layer's channels run along, and the operators between."""
    passed: list[str] = []
    orders: list[Sequence[int]] = []
    axis = None
    while axis is None and (node := graph.producer(value)) and node.input:
        passed.append(operator := operator_name(node))
        computed = [each for each in node.input if graph.constant_shape(each) is None]
        if operator in _PRODUCTS | _CONVOLUTIONS:
            axis = -1 if operator in _PRODUCTS else 1
        elif node.op_type in ("Softmax", "LogSoftmax"):
            axis = attribute(node, "axis", -1)
        elif node.op_type == "Transpose" and attribute(node, "perm"):
            orders.append(attribute(node, "perm"))
        elif operator not in _KEEP_THE_AXES or not computed:
            return None, passed
        elif node.op_type == "Add" and not graph.producer(computed[0]):
            axis = _axis_of_bias(graph, node.input)
        value = computed[0] if computed else ""
    for order in reversed(orders) if axis is not None else ():
        axis = list(order).index(range(len(order))[axis or 0])
    return axis, passed


def _axis_of_bias(graph: Graph, operands: Sequence[str]) -> int | None:
    shape = next(filter(None, map(graph.constant_shape, operands)), ())
    axes = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
    return axes[0] if len(axes) == 1 else None


def channel_axis(origin: Origin, shape: Sequence[int], candidates: Sequence[int]) -> int | None:
    """Which of the axes `candidates` holds the channels."""
    counted = [axis for axis in candidates if shape[axis] in origin.class_counts]
    if origin.axis is not None and shape and origin.axis % len(shape) in candidates:
        return origin.axis % len(shape)
    if len(counted) == 1:
        return counted[0]
    if len(shape) >= 4:  # an image, which has fewer channels than pixels on a side
        return min(candidates, key=shape.__getitem__, default=None)
    return max(candidates, default=None)


def find_scores(
    name: str, answers: Sequence[Array], origin: Origin, axis: int | None
) -> Scores | None:
    """From some answers of one rank. `axis` is that of their channels."""
    values = [each.astype(np.float64) for each in answers]
    shape = values[0].shape
    if axis is None and len(shape) > 1 and shape[-1] > 1:  # scores of positions, as for an answer
        axis = len(shape) - 1
    with np.errstate(all="ignore"):
        for each in () if axis is None else (axis, *reversed(range(len(shape)))):
            if shape[each] > 1 and all((v >= 0).all() and _sums_to_one(v, each) for v in values):
                return Scores(each, are_probabilities=True)
            if shape[each] > 1 and all(_sums_to_one(np.exp(v), each) for v in values):
                return Scores(each, are_probabilities=False)
        if axis is None or not (origin.is_ranked or _may_be_logits(name, values, origin, axis)):
            return None
    is_known = origin.is_ranked or _SCORES.search(name) or shape[axis] in origin.class_counts
    return Scores(axis, are_probabilities=False, is_a_guess=not is_known)


def _may_be_logits(name: str, values: Sequence[Array], origin: Origin, axis: int) -> bool:
    width = values[0].shape[axis]
    if origin.is_not_classes or _NOT_SCORES.search(name):
        return False
    if all(_sums_to_one(np.square(each), axis) for each in values):  # unit vectors
        return False
    if all(((each >= 0) & (each <= 1)).all() for each in values):  # a probability for each label
        return False
    if _SCORES.search(name) or width in origin.class_counts:
        return True
    is_vector = values[0].ndim > 1 and values[0].size == len(values[0]) * width
    is_head = (origin.is_dense or is_vector) and width % _EMBEDDING_STEP > 0
    return is_head and _vary_as_logits(values, axis)


def _vary_as_logits(values: Sequence[Array], axis: int) -> bool:
    """Logits stay near 0 and compete. The numbers of a forecast rise and fall together."""
    levels, variances, ranges = (
        np.concatenate([measure(each, axis).ravel() for each in values])
        for measure in (np.mean, np.var, np.ptp)
    )
    is_small = max(np.median(ranges), np.median(np.abs(levels))) < _WIDEST_LOGITS
    width = values[0].shape[axis]
    within = variances.mean() * width / (width - 1)
    return bool(is_small and levels.var() <= _MOST_SHARED**2 * within)


def _sums_to_one(values: Array, axis: int) -> bool:
    return bool(np.allclose(values.sum(axis), 1, atol=_SUM_TOLERANCE))


def as_array(value: Any) -> Array | None:
    """A tensor, or the rows of a ZipMap's sequence of maps. None for anything else."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        rows = [[row[key] for key in sorted(row)] for row in value]
        return np.array(rows) if len(set(map(len, rows))) == 1 else None
    return None


def are_labels(answers: Sequence[Array], origin: Origin) -> bool:
    """Integers that were rounded from a layer's numbers, such as boxes in pixels, are not."""
    if origin.axis is not None and not origin.is_ranked and answers[0].dtype.kind in "iu":
        span = max(int(e.max()) for e in answers) - min(int(e.min()) for e in answers)
        if span > _MOST_GRADES:
            return False
    return origin.is_labels or is_labels(answers[0])


def is_labels(array: Array) -> bool:
    """Text, booleans and wide integers. Narrow integers are quantities, such as pixels."""
    return array.dtype.kind in "OUSb" or (array.dtype.kind in "iu" and array.dtype.itemsize >= 4)
