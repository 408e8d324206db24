"""A session loaded as the Engine loads any other, but with the runtime's profiler on."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any, TypeVar

import numpy as np

from ortkit.engine import Engine
from ortkit.model.graph import Graph, read_graph
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession, RunControl
from ortkit.runtime.profile_file import Event, NodeCall
from ortkit.runtime.profiler import Clock, ProfiledSession
from ortkit.session import Session, loading
from ortkit.session.kernels.kernel import Kernel
from ortkit.session.kernels.staged import KERNEL_PLACEMENT, StagedSession
from ortkit.tools.profile.timeline import Run, Span, Track, whole_runs

CPU = "cpu"

_Native = TypeVar("_Native", bound=NativeSession)


class Recording:
    def __init__(self, engine: Engine, model: ModelSource, options: Options, folder: Path) -> None:
        self.session = open_with(partial(ProfiledSession, folder), engine, model, options)
        self._pieces = pieces_of(self.session, ProfiledSession)
        self.clock: Clock = self._pieces[0].clock if self._pieces else perf_counter_ns
        kernels = _kernels_of(self.session)
        graph = read_graph(model) if kernels else None
        self._kernel_events = [_time_kernel(kernel, graph, self.clock) for kernel in kernels]

    def end(self, spans: Sequence[Span]) -> list[Run]:
        """Stop the profiler, and give those of the runs in `spans` that it recorded whole."""
        is_cut = bool(self._kernel_events)
        tracks = [
            Track(piece.end_profiling(), f"piece {number}" if is_cut else None)
            for number, piece in enumerate(self._pieces, 1)
        ]
        tracks += map(Track, self._kernel_events)
        runtime_name = self.session.device._provider.info.runtime_name
        return whole_runs(
            spans, tracks, {CPU_RUNTIME_NAME: CPU, runtime_name: self.session.provider}
        )


def open_with(
    opener: Callable[..., NativeSession], engine: Engine, model: ModelSource, options: Options
) -> Session:
    token = loading.OPENER.set(opener)
    try:
        return engine.session(model, options)
    finally:
        loading.OPENER.reset(token)


def pieces_of(session: Session, kind: type[_Native]) -> list[_Native]:
    """The runtime's sessions behind this one, in the order in which they run."""
    native = session._model.native
    pieces = native.program().pieces if isinstance(native, StagedSession) else [native]
    return [piece for piece in pieces if isinstance(piece, kind)]


def _kernels_of(session: Session) -> list[Kernel]:
    native = session._model.native
    steps = native.program().steps if isinstance(native, StagedSession) else ()
    return [step for step in steps if isinstance(step, Kernel)]


def _time_kernel(kernel: Kernel, graph: Graph | None, clock: Clock) -> list[Event]:
    """The runtime never sees a Python kernel. Each call from now on adds to the list returned."""
    node = graph.producer(kernel.outputs[0]) if graph else None
    name = (node and node.name) or kernel.outputs[0]
    run, op_type, events = kernel.run, kernel._node.operator.op_type, []

    def timed(values: Mapping[str, Any], control: RunControl) -> dict[str, Any]:
        start = clock()
        results = run(values, control)
        end, thread = clock(), threading.get_native_id()
        shapes = tuple(np.shape(values[each]) for each in kernel.inputs)
        size = sum(result.nbytes for result in results.values())
        call = NodeCall(name, 0, op_type, KERNEL_PLACEMENT, shapes, size)
        events.extend([Event(start, end, thread, call), Event(start, end, thread, None)])
        return results

    kernel.run = timed  # type: ignore[method-assign]
    return events
