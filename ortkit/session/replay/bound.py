"""The runs of a Binding under `capture_graph`: replayed, and compared with plain runs."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

from ortkit._util.text import warn_caller
from ortkit.memory.buffer import Buffer
from ortkit.runtime import NativeBinding, RunControl
from ortkit.session.loaded import LoadedModel
from ortkit.session.replay.checks import Arrays, Checks, mismatch

# Seeing whether an input has changed takes a download. What a capture can freeze is a bound, a
# length or a flag, so small inputs are looked at in every run, and others ever more rarely.
_ALWAYS_WATCHED_BYTES = 256


class BoundReplay:
    """For one set of buffers. Outputs never overlap inputs, so repeating a run is harmless."""

    def __init__(self, model: LoadedModel, control: RunControl) -> None:
        self._model, self._control = model, control
        self._thread = threading.local()  # on CUDA, each thread captures a graph of its own
        self._runs = 0
        self._is_dropped = False

    def run(
        self, native: NativeBinding, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> None:
        model = self._model
        if self._is_dropped:
            model.plain_runs.count(id(self))
            native.run()
            return
        checks: Checks | None = getattr(self._thread, "checks", None)
        if checks is None:
            checks = Checks(model.plain_runs, self._read(inputs, inputs))
            model.plain_runs.count()
            with model.capturing():
                native.run(self._control)
            self._thread.checks = checks
        else:
            native.run(self._control)
        self._runs += 1
        watched = checks.unchanged
        if self._runs.bit_count() > 1:
            watched = [name for name in watched if inputs[name].nbytes <= _ALWAYS_WATCHED_BYTES]
        if checks.are_due(feeds := self._read(inputs, watched)) and self._agrees(native, outputs):
            checks.passed(feeds)

    def _agrees(self, native: NativeBinding, outputs: Mapping[str, Buffer]) -> bool:
        """Call it after a replay. Either way, the outputs are left with the right values."""
        before = self._read(outputs, outputs)
        native.run()
        expected = self._read(outputs, outputs)
        native.run(self._control)  # the plain run can itself spoil the graph
        if error := mismatch(expected, before, self._read(outputs, outputs)):
            self._is_dropped = True
            native.run()
            warn_caller(f"This binding's runs are not replayed: {error}.")
        return not error

    def _read(self, buffers: Mapping[str, Buffer], names: Iterable[str]) -> Arrays:
        model, arrays = self._model, {}
        for name in names:
            on_host = Buffer.allocate(buffers[name].spec)
            model.provider.copy(buffers[name], on_host, model.stream)
            arrays[name] = on_host.read()
        return arrays
