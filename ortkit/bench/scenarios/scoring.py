"""Turning any model into a ranking stage: feeds in, one score per row out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit.bench.target import BenchTarget, Feeds
from ortkit.samples import NotApplicable


class Scorer:
    """A row's score is its output if that is one number, else its cosine, pooled, to the query's.

    `query` is a single row. The output is the model's first one that holds numbers.
    """

    def __init__(self, target: BenchTarget, query: Feeds, batch_axes: Mapping[str, int]) -> None:
        self._run = target.run
        self._counted_input = next(iter(batch_axes.items()))
        self._output = _first_numeric_output(target)
        self._declared = target.session.outputs[self._output].shape or ()
        self._query = np.asarray(self._run(query)[self._output], np.float32)
        if not self._query.size:
            raise NotApplicable(f"the output {self._output!r} is empty, so it gives no score")

    def __call__(self, feeds: Feeds) -> NDArray[np.float32]:
        name, input_axis = self._counted_input
        output = np.asarray(self._run(feeds)[self._output], np.float32)
        axis = self._batch_axis(output, feeds[name].shape[input_axis])
        if output.size == output.shape[axis]:
            return np.nan_to_num(output.reshape(-1))
        with np.errstate(all="ignore"):
            return _cosines(self._pooled(output, axis), self._pooled(self._query, axis)[0])

    def _batch_axis(self, output: NDArray[Any], rows: int) -> int:
        if output.ndim == self._query.ndim and output.size:
            for axis, sizes in enumerate(zip(self._query.shape, output.shape, strict=True)):
                if sizes == (1, rows):
                    return axis
        raise NotApplicable(f"the output {self._output!r} has no row for each item to score")

    def _pooled(self, output: NDArray[np.float32], batch_axis: int) -> NDArray[np.float32]:
        """[rows, features]: the mean over every other axis."""
        others = [axis for axis in range(output.ndim) if axis != batch_axis]
        # Free dims are places, such as tokens or pixels. The last fixed one holds the features.
        fixed = [axis for axis in others if self._is_fixed(axis) and output.shape[axis] > 1]
        features = (fixed or others)[-1]
        pooled = output.mean(tuple(axis for axis in others if axis != features), np.float32)
        return np.asarray(pooled if batch_axis < features else pooled.T)

    def _is_fixed(self, axis: int) -> bool:
        return axis < len(self._declared) and isinstance(self._declared[axis], int)


def _cosines(rows: NDArray[np.float32], query: NDArray[np.float32]) -> NDArray[np.float32]:
    width = min(rows.shape[1], len(query))  # outputs such as audio vary in length
    rows, query = rows[:, :width], query[:width]
    # Not a matrix product: BLAS would start threads that compete with the runtime's.
    dots = (rows * query).sum(axis=1)
    norms = np.sqrt(np.square(rows).sum(axis=1) * np.square(query).sum())
    return np.asarray(np.nan_to_num(dots / norms), np.float32)


def _first_numeric_output(target: BenchTarget) -> str:
    for name, spec in target.session.outputs.items():
        if spec.kind == "tensor" and spec.dtype != np.dtype(object):
            return name
    raise NotApplicable("no output is a tensor of numbers, so there is no score to rank by")
