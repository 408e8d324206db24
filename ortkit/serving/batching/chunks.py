"""Running a request of many rows a few rows at a time, and joining the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ortkit.accuracy.tolerance import Tolerance, difference
from ortkit.serving.batching.batch import shape_of, take_rows
from ortkit.serving.batching.verifier import tolerance_on
from ortkit.serving.request import Answer, Outputs, Request, run_for
from ortkit.session import Session
from ortkit.session.feeds import Feeds


class _JoinError(Exception):
    """The chunks' outputs do not make up the request's. The message says why."""


class Chunks:
    """The progress of one request. Between runs, the request itself stands for its next chunk.

    Args:
        request: It must have a key.
        axes: The feeds to cut, each with its batch axis.
        size: The rows in a chunk.
        on_fault: Told why the outputs cannot be joined. If it returns an error, the request ends
            with that. Otherwise it runs whole.
        fills: Whether every run must have `size` rows. The last is filled with copies of its own.
    """

    def __init__(
        self,
        request: Request,
        axes: Mapping[str, int],
        size: int,
        on_fault: Callable[[str], Exception | None],
        *,
        fills: bool = False,
    ) -> None:
        assert request.key is not None
        self._feeds, self._key = request.feeds, request.key
        self._axes, self._size, self._fills = axes, size, fills
        self._tolerance: Tolerance | None = None
        self._on_fault = on_fault
        self._done = 0
        self._is_whole = False
        self._check: tuple[int, Outputs] | None = None
        self._joined: Outputs = {}
        self._row_axes: dict[str, int] = {}

    def start(self, request: Request, session: Session) -> None:
        """Make `request` its first chunk.

        A run of the first row in other company shows whether that row's answer depends on the
        others and, without a proof, where the outputs have their rows. If it fails, the request
        runs whole.
        """
        self._tolerance = tolerance_on(session)
        check_rows = [0] if self._size > 1 else [0, 1]
        if self._fills:
            check_rows = [0] * self._size if self._tolerance and self._size > 1 else []
        if check_rows:
            feeds = take_rows(self._feeds, self._axes, np.array(check_rows))
            outputs = run_for((request,), session, feeds, request.outputs, once=True)
            if isinstance(outputs, dict):
                self._check = len(check_rows), outputs
            elif not self._fills:
                return
        request.add_chunk = self._add
        self._advance(request)

    def _add(self, request: Request, outputs: Outputs) -> Answer | None:
        """Take a chunk's outputs. Returns the request's answer, or None if it must run again."""
        if self._is_whole:
            return outputs
        rows = self._next_rows
        try:
            for name, result in outputs.items():
                if not self._done:
                    self._begin(name, result)
                self._store(name, result, rows)
        except _JoinError as fault:
            self._is_whole, self._joined = True, {}
            request.feeds, request.key = self._feeds, self._key
            return self._on_fault(str(fault))
        if self._check and self._tolerance:
            request.meter.count_verified(1)
        self._done, self._check = self._done + rows, None
        if self._done == self._key.rows:
            return self._joined
        self._advance(request)
        return None

    def next_feeds(self) -> Feeds:
        rows = self._next_rows
        indices = self._done + np.arange(self._size if self._fills else rows) % rows
        return take_rows(self._feeds, self._axes, indices)

    @property
    def _next_rows(self) -> int:
        return min(self._size, self._key.rows - self._done)

    def _advance(self, request: Request) -> None:
        request.feeds, request.key = self.next_feeds(), replace(self._key, rows=self._next_rows)

    def _begin(self, name: str, result: Any) -> None:
        """Check the first row of an output in the first chunk, and make room for all its rows."""
        count, other = (self._check[0], self._check[1][name]) if self._check else (0, result)
        axis = self._row_axis(name, result, other)
        if not (
            _has_shape(result, result, axis, self._size)
            and _has_shape(other, result, axis, count or self._size)
        ):
            raise _JoinError(f"output {name!r} does not have a row for each row of the feeds")
        first_rows = _rows(other, axis, 1), _rows(result, axis, 1)
        if count and self._tolerance and (change := difference(*first_rows, self._tolerance)):
            raise _JoinError(f"a row of output {name!r} {change} with the other rows of its run")
        shape = list(shape_of(result))
        shape[axis] = self._key.rows
        self._row_axes[name] = axis
        self._joined[name] = [] if isinstance(result, list) else np.empty(shape, result.dtype)

    def _row_axis(self, name: str, result: Any, other: Any) -> int:
        if not (plan := self._key.plan):  # the batch is fixed
            return 0
        if plan.axes:
            return next(axis for axis, dim in plan.axes[name].items() if dim is None)
        sizes = zip(shape_of(other), shape_of(result), strict=False)
        return next((axis for axis, (a, b) in enumerate(sizes) if a != b), 0)

    def _store(self, name: str, result: Any, rows: int) -> None:
        axis, joined = self._row_axes[name], self._joined[name]
        if not _has_shape(result, joined, axis, self._size if self._fills else rows):
            raise _JoinError(f"output {name!r} has another shape in each chunk")
        if isinstance(joined, list):
            joined += result[:rows]
        else:
            place = slice(self._done, self._done + rows)
            joined[(*[slice(None)] * axis, place)] = _rows(result, axis, rows)


def _has_shape(result: Any, like: Any, axis: int, rows: int) -> bool:
    """Whether `result` has `rows` along `axis`, and is otherwise shaped as `like`."""
    shape = shape_of(like)
    return shape_of(result) == (*shape[:axis], rows, *shape[axis + 1 :])


def _rows(result: Any, axis: int, count: int) -> Any:
    return result[(*[slice(None)] * axis, slice(count))] if axis else result[:count]
