"""Comparing a merged run with solo runs, before any of its results is given out."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ortkit._util.text import format_shape
from ortkit.accuracy.tolerance import Tolerance, difference, scale_of
from ortkit.analysis.coupling import OutputAxes
from ortkit.serving.batching.batch import Batch, Cuts, part, shape_of
from ortkit.serving.batching.spot_checks import Check, SpotChecks
from ortkit.serving.request import Outputs, run_for
from ortkit.session import Session, analysis_of, model_of

_MOST_SHAPES_KEPT = 4096


class MismatchError(Exception):
    """Merging changed an answer. The message says how."""

    def __init__(self, fault: str, batch: Batch, index: int) -> None:
        """`index` is that of the request which showed it."""
        sizes = zip(batch.layout.dims, batch.keys[index].sizes, batch.sizes, strict=True)
        dims = " and ".join(repr(dim) for dim, own, padded in sizes if own != padded)
        super().__init__(f"{fault}, with padding along {dims}" if dims else fault)
        self.is_of_padding = bool(dims)


class Verifier:
    def __init__(self, *, compares: bool) -> None:
        self.spot_checks = SpotChecks()
        self._compares = compares
        self._observed = ObservedAxes()
        self._scales: dict[str, float] = {}

    def plan(self, batch: Batch, session: Session) -> Check:
        if self._compares:
            return self.spot_checks.choose(batch, session.device.name)
        return Check(range(len(batch.requests) if self.spot_checks.distrusts(batch) else 0))

    def approve(self, batch: Batch, merged: Outputs, check: Check, session: Session) -> Cuts | None:
        """How to split `merged`, or None if that is in doubt. Raises MismatchError."""
        axes = known = batch.plan.axes or self._observed.recall(batch, merged)
        indices = check.indices if known else range(len(batch.requests))
        # The unpadded go first, so that padding is blamed only if they agree.
        rows = {i: batch.row_contents(i) for i in sorted(indices, key=batch.padded.__contains__)}
        solos = self._run_alone(batch, rows, list(merged), session)
        if not axes and len(solos) == len(rows):
            axes = observe_axes(batch, merged, [solos[index] for index in indices])
        if not axes:
            return None
        cuts = {name: _cuts(batch, name, result, axes[name]) for name, result in merged.items()}
        if solos and self._compares:
            batch.requests[0].meter.count_verified(len(solos))
        for index, solo in solos.items():
            if fault := self._difference(part(merged, cuts, index, list(solo)), solo, session):
                raise MismatchError(fault, batch, index)
        if not known:
            self._observed.remember(batch, merged, axes)
        if solos and len(solos) == len(rows):
            self.spot_checks.passed(batch, check, rows)
        # Another worker may have found a mismatch during this run.
        is_checked = len(rows) == len(batch.requests)
        return cuts if is_checked or not self.spot_checks.distrusts(batch) else None

    def _difference(self, merged: Outputs, solo: Outputs, session: Session) -> str | None:
        """How the first output that has another shape, or is out of tolerance, differs."""
        tolerance = tolerance_on(session)
        for name, alone in solo.items():
            if (shape := shape_of(merged[name])) != shape_of(alone):
                return (
                    f"output {name!r} cannot be split: a request's part is {format_shape(shape)}, "
                    f"and {format_shape(shape_of(alone))} alone"
                )
            if tolerance:
                self._scales[name] = scale = max(self._scales.get(name, 0), scale_of(alone))
                if change := difference(alone, merged[name], tolerance, scale):
                    return f"output {name!r} {change} when its request is merged with others"
        return None

    def _run_alone(
        self,
        batch: Batch,
        rows: dict[int, tuple[Hashable, ...]],
        names: Sequence[str],
        session: Session,
    ) -> dict[int, Outputs]:
        """The solo results of those requests whose callers still wait. Equal ones share a run."""
        solos: dict[int, Outputs] = {}
        by_contents: dict[Hashable, Outputs] = {}
        for index, held in rows.items():
            request = batch.requests[index]
            solo = by_contents.get(held) or run_for(
                (request,), session, request.feeds, names, once=True
            )
            # A caller that has given up may have reused its arrays by now.
            if solo is None or request.done or session.closed:
                continue
            if isinstance(solo, BaseException):
                fault = "a request that fails alone succeeds when merged with others"
                raise MismatchError(fault, batch, index)
            solos[index] = by_contents[held] = solo
        return solos


def tolerance_on(session: Session) -> Tolerance | None:
    """How far a merged or split run may be from a solo run. None if they are not compared."""
    if not (batching := session.options.batching) or not batching.verify:
        return None
    precisions = analysis_of(session).precision, model_of(session).config.precision
    return Tolerance(batching.tolerance).at(*precisions)


def _cuts(batch: Batch, name: str, result: object, axes: OutputAxes) -> list[tuple[slice, ...]]:
    if cuts := batch.cuts(result, axes):
        return cuts
    shape = format_shape(shape_of(result))
    fault = f"output {name!r} cannot be split: it is {shape} for {batch.rows} merged rows"
    raise MismatchError(fault, batch, batch.padded[0] if batch.padded else 0)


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
