"""A session loaded as the Engine loads any other, but with the runtime's profiler on."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any, cast

import numpy as np

from ortkit.device import provider_of
from ortkit.engine import Engine, open_session
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.runtime import CPU_RUNTIME_NAME, RunControl
from ortkit.runtime.profile_file import Event, NodeCall
from ortkit.runtime.profiler import Clock, ProfiledSession
from ortkit.session import model_of
from ortkit.session.kernels.kernel import Kernel
from ortkit.session.kernels.staged import KERNEL_PLACEMENT
from ortkit.session.plan import Instruments
from ortkit.tools.profile.timeline import Interval, PieceEvents, Run, whole_runs

CPU = "cpu"


class Recording(Instruments):
    def __init__(self, engine: Engine, model: ModelSource, options: Options, folder: Path) -> None:
        self.open_native = partial(ProfiledSession, folder)
        self._kernel_events: dict[Kernel, list[Event]] = defaultdict(list)
        self.session = open_session(engine, model, options, self)
        self._pieces = cast("list[ProfiledSession]", model_of(self.session).pieces)
        self.clock: Clock = self._pieces[0].clock if self._pieces else perf_counter_ns
        has_kernels = KERNEL_PLACEMENT in self.session.placement()
        self._graph = model_of(self.session).original.graph if has_kernels else None

    def run_kernel(
        self, kernel: Kernel, values: Mapping[str, Any], control: RunControl
    ) -> Mapping[str, Any]:
        """The runtime never sees a Python kernel, so it is timed here."""
        start = self.clock()
        results = kernel.run(values, control)
        end, thread = self.clock(), threading.get_native_id()
        node = self._graph.producer(kernel.outputs[0]) if self._graph else None
        name = (node and node.name) or kernel.outputs[0]
        shapes = tuple(np.shape(values[each]) for each in kernel.inputs)
        size = sum(result.nbytes for result in results.values())
        call = NodeCall(name, 0, kernel.op_type, KERNEL_PLACEMENT, shapes, size)
        self._kernel_events[kernel] += [Event(start, end, thread, each) for each in (call, None)]
        return results

    def end(self, spans: Sequence[Interval]) -> list[Run]:
        """Stop the profiler, and give those of the runs in `spans` that it recorded whole."""
        events = [
            PieceEvents(piece.end_profiling(), f"piece {number}" if self._kernel_events else None)
            for number, piece in enumerate(self._pieces, 1)
        ]
        events += map(PieceEvents, self._kernel_events.values())
        runtime_name = provider_of(self.session.device).info.runtime_name
        return whole_runs(
            spans, events, {CPU_RUNTIME_NAME: CPU, runtime_name: self.session.provider}
        )
