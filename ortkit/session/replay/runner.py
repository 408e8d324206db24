"""Runs under `capture_graph`. With "all", each shape that recurs is captured and replayed."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ortkit import runtime
from ortkit._util.text import format_shape, warn_caller
from ortkit.errors import ClosedError
from ortkit.runtime import RunControl
from ortkit.session.feeds import Buffers, Feeds
from ortkit.session.loaded import LoadedModel, Runner
from ortkit.session.replay.captured import CapturedGraph
from ortkit.session.replay.checks import Arrays, mismatch

# The runtime cannot free a graph, so one that is dropped still counts.
MOST_GRAPHS = 64
MOST_BUFFER_BYTES = 2**30

_Result = TypeVar("_Result")
_Reply: TypeAlias = tuple[Any, BaseException | None]
_Jobs: TypeAlias = SimpleQueue[tuple[Callable[[], Any], SimpleQueue[_Reply]] | None]


Graphs: TypeAlias = dict[Hashable, CapturedGraph | None]
"""The graphs of a session's runs, or of a state's steps. None stands for one that was dropped."""


class _Call(NamedTuple):
    graphs: Graphs
    feeds: Arrays
    names: Sequence[str]
    run_plainly: Callable[[], dict[str, Any]]
    state: Buffers
    targets: Buffers


class ReplayRunner:
    """Replays runs of host arrays. Everything else, and every failure, is left to `plain`."""

    def __init__(self, model: LoadedModel, plain: Runner) -> None:
        self.replayed = 0
        """How many runs were answered by a replay alone."""
        self._model, self._plain = model, plain
        self._thread = OwnThread()
        self._graphs: Graphs = {}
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
        run_plainly = partial(self._plain.run, feeds, names, control)
        return self._submit(_Call(self._graphs, feeds, names, run_plainly, {}, {}))

    def run_once(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        """As `run`, for a shape that is not worth one of the session's graphs."""
        is_plain = self._model.signature.is_plain(feeds)
        self._model.plain_runs.count(_shapes(feeds) if is_plain else None)
        return self._plain.run(feeds, outputs, control)

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        self._model.plain_runs.count()
        return self._plain.run_tensors(feeds, outputs)

    def run_step(
        self,
        graphs: Graphs,
        feeds: Buffers,
        state: Buffers,
        targets: Buffers,
        names: Sequence[str],
        run_plainly: Callable[[], dict[str, Any]],
    ) -> dict[str, Any]:
        """A run whose `state` and `targets` stay where they are. Repeating it must be harmless."""
        arrays = {
            name: buffer.storage
            for name, buffer in feeds.items()
            if buffer.storage is not None and buffer.element.in_numpy
        }
        state = {name: buffer for name, buffer in {**feeds, **state}.items() if name not in arrays}
        return self._submit(_Call(graphs, arrays, names, run_plainly, state, targets))

    def _submit(self, call: _Call) -> dict[str, Any]:
        if sys.is_finalizing():
            return call.run_plainly()
        self._model.native.check_usable()  # in a forked child, the thread is gone
        try:
            results = self._thread.call(lambda: self._run(call))
        except SystemExit:  # at exit, only the exiting thread may enter the runtime
            return call.run_plainly()
        while self._warnings:
            warn_caller(self._warnings.pop())
        return results

    def _run(self, call: _Call) -> dict[str, Any]:
        graphs, feeds, names, run_plainly, state, targets = call
        # Runs are counted by their keys, which therefore must not keep the buffers alive.
        places = map(weakref.ref, (*state.values(), *targets.values()))
        key = (tuple(names), _shapes(feeds), *places)
        replays = []
        if graph := graphs.get(key):
            if not state:  # otherwise the caller has checked them all together
                self._model.limits.check(feeds)
            with self._dropping(call, key):
                replays.append(graph.replay(feeds))
            if replays and not graph.checks.are_due(feeds):
                self.replayed += 1
                return replays[0]
        expected = run_plainly()
        if not (replays if graph else self._reserve(call, key, expected)):
            return expected
        with self._dropping(call, key):
            if graph is None:
                graphs[key] = graph = CapturedGraph(self._model, feeds, expected, state, targets)
            # The plain run can itself spoil the graph or mend it, so replays on both sides count.
            if error := mismatch(expected, *replays, graph.replay(feeds)):
                raise error
            if replays or not state:  # a state's values are not watched, and differ next time
                graph.checks.passed(feeds)
        # A graph that was dropped has written the targets last.
        return run_plainly() if targets and not graphs[key] else expected

    def _reserve(self, call: _Call, key: Hashable, outputs: Arrays) -> bool:
        """Counts a plain run. Returns whether it has recurred, and there is room to capture it."""
        size = sum(array.nbytes for array in (*call.feeds.values(), *outputs.values()))
        if self._model.plain_runs.count(key) < 2 or key in call.graphs:
            return False
        if self._captures >= MOST_GRAPHS or self._buffer_bytes + size > MOST_BUFFER_BYTES:
            return False
        self._captures += 1
        self._buffer_bytes += size
        return True

    @contextmanager
    def _dropping(self, call: _Call, key: Hashable) -> Iterator[None]:
        """If the block fails, the call's graph is dropped with a warning."""
        try:
            yield
        except ClosedError:
            raise
        except Exception as error:
            call.graphs[key] = None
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
