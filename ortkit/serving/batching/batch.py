"""A batch: requests stacked into one set of feeds, and where each one's outputs lie."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from ortkit.analysis.coupling import OutputAxes
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import Shape
from ortkit.serving.batching.keys import contents
from ortkit.serving.batching.layout import Layout
from ortkit.serving.request import Outputs, Request

Cuts: TypeAlias = dict[str, list[tuple[slice, ...]]]
"""For each output, where each request's part lies."""


class Batch:
    def __init__(
        self, requests: Sequence[Request], layout: Layout, sizes: tuple[int, ...], rows: int = 0
    ) -> None:
        """The requests' keys must all have the same `group`."""
        self.requests = requests
        self.layout = layout
        self.keys = keys = [request.key for request in requests if request.key]
        assert keys[0].plan is not None
        self.plan = keys[0].plan
        ends = list(accumulate([key.rows for key in keys], initial=0))
        self.places = [slice(start, end) for start, end in pairwise(ends)]
        """Where each request's rows lie."""
        self.own_rows = ends[-1]
        self.rows = max(rows, self.own_rows)
        """With the copies of those rows that fill a bucket."""
        self.sizes = sizes
        """What the padded dims are padded to."""
        self.cells = self.rows * math.prod(self.sizes)
        self.padded = [index for index, key in enumerate(keys) if key.sizes != self.sizes]
        """The requests that were padded, by index."""
        self.feeds: dict[str, Array] = {
            name: self._stack(name) if name in layout.axes else value
            for name, value in requests[0].feeds.items()
        }
        if self.rows > self.own_rows:
            self.feeds = take_rows(self.feeds, layout.axes, np.arange(self.rows) % self.own_rows)

    @property
    def padding(self) -> int:
        """The cells that hold no request's data."""
        return self.cells - sum([key.rows * key.width for key in self.keys])

    def wanted(self) -> list[str]:
        """The outputs that any request asks for."""
        return list(dict.fromkeys(name for key in self.keys for name in key.outputs))

    def cuts(self, result: Any, axes: OutputAxes) -> list[tuple[slice, ...]] | None:
        """Where each request's part of an output lies. None if it does not have these axes."""
        if len(self.keys) > 1 and None not in axes.values():
            return None
        shape = shape_of(result)
        slices = [[slice(None)] * len(self.keys)] * len(shape)
        for axis, dim in axes.items():
            size, parts = self.rows, self.places
            if dim is not None:
                index = self.layout.dims.index(dim)
                size, parts = self.sizes[index], [slice(key.sizes[index]) for key in self.keys]
            if shape[axis : axis + 1] != (size,):
                return None
            slices[axis] = parts
        return list(zip(*slices, strict=True)) or None

    def row_contents(self, index: int) -> tuple[Hashable, ...]:
        """For each row of a request, a value that only rows with the same data share."""
        feeds, key = self.requests[index].feeds, self.keys[index]
        axes = self.layout.axes.items()
        parts = [feeds[name].swapaxes(0, axis) for name, axis in axes if name in feeds]
        return tuple(
            (key.sizes, *(contents(part[row : row + 1]) for part in parts))
            for row in range(key.rows)
        )

    def _stack(self, name: str) -> Array:
        arrays: list[Array] = [request.feeds[name] for request in self.requests]
        batch_axis, padding = self.layout.axes[name], self.layout.padding[name]
        if not (self.padded and padding):
            return np.concatenate(arrays, batch_axis)
        shape = self.layout.resized(name, arrays[0].shape, self.sizes)
        shape[batch_axis] = self.own_rows
        merged = np.empty(shape, arrays[0].dtype)
        for array, place in zip(arrays, self.places, strict=True):
            where = [slice(size) for size in array.shape]
            where[batch_axis] = place
            merged[tuple(where)] = array
            for axis, (_, fill) in padding.items():
                where[axis] = slice(array.shape[axis], None)
                merged[tuple(where)] = fill
                where[axis] = slice(None)  # the next axis's padding takes in the corner
        return merged


def part(merged: Outputs, cuts: Cuts, index: int, names: Sequence[str]) -> Outputs:
    """One request's outputs, copied: a view would expose, and keep alive, the others'."""
    own = {}
    for name in names:
        result, where = merged[name], cuts[name][index]
        own[name] = result[where[0]] if type(result) is list else result[where].copy()
    return own


def shape_of(result: Any) -> Shape:
    return (len(result),) if isinstance(result, list) else np.shape(result)


def take_rows(feeds: Mapping[str, Any], axes: Mapping[str, int], rows: Array) -> dict[str, Any]:
    """Copies of these rows of the feeds in `axes`, with the other feeds as they are."""
    # Not `take`, which first copies the whole of an array that is not contiguous.
    return {
        name: value[(*[slice(None)] * axes[name], rows)] if name in axes else value
        for name, value in feeds.items()
    }
