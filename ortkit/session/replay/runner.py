"""Runs under `capture_graph="all"`: each input shape that recurs is captured and replayed."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ortkit import runtime
from ortkit._util.text import format_shape, warn_caller
from ortkit.accuracy.tolerance import differing
from ortkit.errors import ClosedError
from ortkit.runtime import RunControl
from ortkit.session.feeds import Feeds
from ortkit.session.loaded import LoadedModel
from ortkit.session.replay.captured import Arrays, CapturedGraph
from ortkit.session.replay.thread import OwnThread
from ortkit.session.runner import Runner

# The runtime cannot free a graph, so one that is dropped still counts.
MOST_GRAPHS = 64
MOST_BUFFER_BYTES = 2**30
_MOST_SHAPES_COUNTED = 4096


class _MismatchError(Exception):
    pass


class ReplayRunner:
    """Replays runs of host arrays. Everything else, and every failure, is left to `plain`.

    A replay is compared with a plain run when an input first differs from its captured values, and
    after other shapes have run, since those can overwrite memory that the graph still reads.
    """

    def __init__(self, model: LoadedModel, plain: Runner) -> None:
        self.replayed = 0
        """How many runs were answered by a replay alone."""
        self._model, self._plain = model, plain
        self._thread = OwnThread()
        self._graphs: dict[Hashable, CapturedGraph | None] = {}
        self._buffer_bytes = 0
        self._plain_runs: Counter[Hashable] = Counter()
        self._epoch = 0
        """Changes when every graph is due for another check."""
        self._warnings: list[str] = []

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        signature = self._model.signature
        names = signature.select(outputs)
        if sys.is_finalizing() or not signature.is_plain(feeds):
            self._count_plain_run(None)
            return self._plain.run(feeds, names, control)
        self._model.native.check_usable()  # in a forked child, the thread is gone
        try:
            results = self._thread.call(lambda: self._run(feeds, names, control))
        except SystemExit:  # at exit, only the exiting thread may enter the runtime
            return self._plain.run(feeds, names, control)
        while self._warnings:
            warn_caller(self._warnings.pop())
        return results

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        self._count_plain_run(None)
        return self._plain.run_tensors(feeds, outputs)

    def _run(self, feeds: Arrays, names: Sequence[str], control: RunControl) -> dict[str, Any]:
        key = (tuple(names), *[feeds[name].shape for name in self._model.signature.inputs])
        if graph := self._graphs.get(key):
            self._model.guard.check(feeds)
            replayed = self._attempt(key, feeds, graph)
            if replayed and graph.checked_at == self._epoch and not graph.changed_inputs(feeds):
                self.replayed += 1
                return replayed
            expected = self._plain.run(feeds, names, control)
            if replayed:
                self._check(key, feeds, expected, graph, replayed)
            return expected
        expected = self._plain.run(feeds, names, control)
        if self._count_plain_run(key) > 1 and self._reserve(key, feeds, expected):
            self._capture(key, feeds, expected)
        return expected

    def _count_plain_run(self, key: Hashable) -> int:
        if len(self._plain_runs) >= _MOST_SHAPES_COUNTED:
            self._plain_runs.clear()
        self._plain_runs[key] += 1
        count = self._plain_runs[key]
        # Checking after every plain run would make mixed traffic slower than no replay at all.
        self._epoch += count.bit_count() == 1
        return count

    def _reserve(self, key: Hashable, feeds: Arrays, outputs: Arrays) -> bool:
        sizes = [array.nbytes for array in (*feeds.values(), *outputs.values())]
        if key in self._graphs or len(self._graphs) >= MOST_GRAPHS:
            return False
        if self._buffer_bytes + sum(sizes) > MOST_BUFFER_BYTES:
            return False
        self._graphs[key] = None
        self._buffer_bytes += sum(sizes)
        return True

    def _capture(self, key: Hashable, feeds: Arrays, expected: Arrays) -> None:
        try:
            graph = self._graphs[key] = CapturedGraph(self._model, feeds, expected)
        except Exception as error:
            self._drop(key, feeds, error)
        else:
            self._check(key, feeds, expected, graph)

    def _attempt(self, key: Hashable, feeds: Arrays, graph: CapturedGraph) -> dict[str, Any] | None:
        try:
            return graph.replay(feeds)
        except Exception as error:
            self._drop(key, feeds, error)
            return None

    def _check(
        self, key: Hashable, feeds: Arrays, expected: Arrays, graph: CapturedGraph, *before: Arrays
    ) -> None:
        """The plain run can itself spoil the graph or mend it, so replays on both sides count."""
        if (after := self._attempt(key, feeds, graph)) is None:
            return
        if names := [name for each in (*before, after) for name in differing(expected, each)]:
            self._drop(key, feeds, _MismatchError(f"{names[0]!r} differed from a plain run's"))
        else:
            graph.mark_checked(feeds, self._epoch)

    def _drop(self, key: Hashable, feeds: Arrays, error: Exception) -> None:
        if isinstance(error, ClosedError):
            raise error
        self._graphs[key] = None
        shapes = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in feeds.items())
        self._warnings.append(f"Runs of {shapes} are not replayed: {runtime.explain(error)}.")
