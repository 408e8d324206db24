"""The axes of each output for a pool that skips the proof, as solo runs show them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ortkit.analysis.coupling import OutputAxes
from ortkit.serving.batching.batch import Batch, shape_of
from ortkit.serving.request import Outputs

_MOST_SHAPES_KEPT = 4096


class ObservedAxes:
    """Remembers what `observe_axes` found, for later batches of the same kind."""

    def __init__(self) -> None:
        self._axes: dict[Hashable, OutputAxes] = {}
        self._shapes: set[Hashable] = set()

    def recall(self, batch: Batch, merged: Outputs) -> Mapping[str, OutputAxes] | None:
        """None if the batch is of a new kind, or if an axis that is not cut has a new size."""
        kind, found = _kind(batch), {}
        for name, result in merged.items():
            axes = self._axes.get((name, kind))
            if axes is None or (name, kind, _uncut_shape(result, axes)) not in self._shapes:
                return None
            found[name] = axes
        return found

    def remember(self, batch: Batch, merged: Outputs, found: Mapping[str, OutputAxes]) -> None:
        if len(self._shapes) >= _MOST_SHAPES_KEPT:
            self._shapes.clear()
        kind = _kind(batch)
        for name, axes in found.items():
            self._axes[name, kind] = axes
            self._shapes.add((name, kind, _uncut_shape(merged[name], axes)))


def observe_axes(
    batch: Batch, merged: Outputs, solos: Sequence[Outputs]
) -> Mapping[str, OutputAxes] | None:
    """The axes whose sizes change as the rows or a padded dim do. None if those two look alike."""
    if 0 in _kind(batch)[1:]:
        return None
    dims, changes = (None, *batch.layout.dims), _changes(batch)
    found: dict[str, dict[int, str | None]] = {name: {} for name in merged}
    for name, result in merged.items():
        shapes = [shape_of(result), *(shape_of(solo[name]) for solo in solos)]
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1 and sizes in changes:
                found[name][axis] = dims[changes.index(sizes)]
    return found


def _changes(batch: Batch) -> list[tuple[int, ...]]:
    """For the rows and then each padded dim: its size in the batch, and in each request."""
    own = ((key.rows, *key.sizes) for key in batch.keys)
    return list(zip((batch.rows, *batch.sizes), *own, strict=True))


def _kind(batch: Batch) -> tuple[int | None, ...]:
    """For each of those, the first that has the same sizes, or None if merging did not change it.

    One batch cannot tell such dims apart, so what it shows is true only of its own kind.
    """
    changes = _changes(batch)
    return tuple(changes.index(sizes) if len(set(sizes)) > 1 else None for sizes in changes)


def _uncut_shape(result: Any, axes: OutputAxes) -> Hashable:
    return tuple(None if axis in axes else size for axis, size in enumerate(shape_of(result)))
