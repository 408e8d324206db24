"""Runs under `capture_graph`. With "all", each shape that recurs is captured and replayed."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ortkit import runtime
from ortkit._util.text import format_shape, warn_caller
from ortkit.errors import ClosedError
from ortkit.runtime import RunControl
from ortkit.session.feeds import Feeds
from ortkit.session.loaded import LoadedModel, Runner
from ortkit.session.replay.captured import CapturedGraph, Resident
from ortkit.session.replay.checks import Arrays, mismatch

# The runtime cannot free a graph, so one that is dropped still counts.
MOST_GRAPHS = 64
MOST_BUFFER_BYTES = 2**30

_Result = TypeVar("_Result")
_Reply: TypeAlias = tuple[Any, BaseException | None]
_Jobs: TypeAlias = SimpleQueue[tuple[Callable[[], Any], SimpleQueue[_Reply]] | None]


class _Call(NamedTuple):
    key: Hashable
    feeds: Arrays
    resident: Resident
    run_plainly: Callable[[], dict[str, Any]]


class ReplayRunner:
    """Replays runs of host arrays. Everything else, and every failure, is left to `plain`."""

    def __init__(self, model: LoadedModel, plain: Runner) -> None:
        self.replayed = 0
        """How many runs were answered by a replay alone."""
        self._model, self._plain = model, plain
        self._thread = OwnThread()
        self._nothing_resident = Resident({}, {})
        self._captures = 0
        self._buffer_bytes = 0
        self._warnings: list[str] = []

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        signature = self._model.signature
        names = signature.select(outputs)
        if self._model.options.capture_graph != "all" or not signature.is_plain(feeds):
            return self.run_once(feeds, names, control)
        return self.run_on(
            self._nothing_resident, feeds, names, lambda: self._plain.run(feeds, names, control)
        )

    def run_once(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        """As `run`, for a shape that is not worth one of the session's graphs."""
        is_plain = self._model.signature.is_plain(feeds)
        self.count_plain_run(_shapes(feeds) if is_plain else None)
        return self._plain.run(feeds, outputs, control)

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        self.count_plain_run()
        return self._plain.run_tensors(feeds, outputs)

    def run_on(
        self,
        resident: Resident,
        feeds: Arrays,
        names: Sequence[str],
        run_plainly: Callable[[], dict[str, Any]],
    ) -> dict[str, Any]:
        """Captures and checks execute the run several times, so repeating it must be harmless."""
        if sys.is_finalizing():
            return run_plainly()
        self._model.native.check_usable()  # in a forked child, the thread is gone
        call = _Call((resident.token, tuple(names), _shapes(feeds)), feeds, resident, run_plainly)
        try:
            results = self._thread.call(lambda: self._run(call))
        except SystemExit:  # at exit, only the exiting thread may enter the runtime
            return run_plainly()
        while self._warnings:
            warn_caller(self._warnings.pop())
        return results

    def _run(self, call: _Call) -> dict[str, Any]:
        key, feeds, resident, run_plainly = call
        if graph := resident.graphs.get(key):
            if not resident.inputs:  # otherwise the caller has checked them all together
                self._model.guard.check(feeds)
            replayed = self._attempt(call, graph)
            if replayed is not None and not graph.checks.are_due(feeds):
                self.replayed += 1
                return replayed
            expected = run_plainly()
            if replayed is None:
                return expected
            self._check(call, expected, graph, replayed)
        else:
            expected = run_plainly()
            if not (self.count_plain_run(key) > 1 and self._reserve(call, expected)):
                return expected
            self._capture(call, expected)
        # A graph that was dropped has written the resident outputs last.
        return run_plainly() if resident.outputs and not resident.graphs[key] else expected

    def count_plain_run(self, key: Hashable = None) -> int:
        return self._model.plain_runs.count(key)

    def _reserve(self, call: _Call, outputs: Arrays) -> bool:
        sizes = [array.nbytes for array in (*call.feeds.values(), *outputs.values())]
        if call.key in call.resident.graphs or self._captures >= MOST_GRAPHS:
            return False
        if self._buffer_bytes + sum(sizes) > MOST_BUFFER_BYTES:
            return False
        call.resident.graphs[call.key] = None
        self._captures += 1
        self._buffer_bytes += sum(sizes)
        return True

    def _capture(self, call: _Call, expected: Arrays) -> None:
        try:
            graph = CapturedGraph(self._model, call.feeds, expected, call.resident)
        except Exception as error:
            self._drop(call, error)
        else:
            call.resident.graphs[call.key] = graph
            self._check(call, expected, graph)
            if call.resident.inputs:  # their values are not watched, and will differ next time
                graph.checks.expire()

    def _attempt(self, call: _Call, graph: CapturedGraph) -> dict[str, Any] | None:
        try:
            return graph.replay(call.feeds)
        except Exception as error:
            self._drop(call, error)
            return None

    def _check(self, call: _Call, expected: Arrays, graph: CapturedGraph, *before: Arrays) -> None:
        """The plain run can itself spoil the graph or mend it, so replays on both sides count."""
        if (after := self._attempt(call, graph)) is None:
            return
        if error := mismatch(expected, *before, after):
            self._drop(call, error)
        else:
            graph.checks.passed(call.feeds)

    def _drop(self, call: _Call, error: Exception) -> None:
        if isinstance(error, ClosedError):
            raise error
        call.resident.graphs[call.key] = None
        shapes = ", ".join(f"{name} {format_shape(a.shape)}" for name, a in call.feeds.items())
        self._warnings.append(f"Runs of {shapes} are not replayed: {runtime.explain(error)}.")


def _shapes(feeds: Arrays) -> Hashable:
    return frozenset([(name, array.shape) for name, array in feeds.items()])


class OwnThread:
    """A thread that outlives its callers, as a CUDA graph belongs to the thread that captured it.

    It ends when this object does. An executor would not do, as Ctrl-C can leave its locks held.
    """

    def __init__(self) -> None:
        self._jobs: _Jobs = SimpleQueue()
        threading.Thread(target=_work, args=[self._jobs], name="ortkit-replay", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def call(self, function: Callable[[], _Result]) -> _Result:
        replies: SimpleQueue[_Reply] = SimpleQueue()
        self._jobs.put((function, replies))
        result, error = replies.get()
        if error is None:
            return result  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error  # or it and this frame would hold each other, and the session


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        function, replies = job
        try:
            reply: list[_Reply] = [(function(), None)]
        except BaseException as error:
            reply = [(None, error)]
        del job, function  # before the caller wakes, so that it can free the session
        replies.put(reply.pop())
