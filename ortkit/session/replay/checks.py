"""Comparing replays with plain runs: when a check is due, and how a Binding's runs are checked."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from ortkit._util.text import warn_caller
from ortkit.accuracy.tolerance import differing
from ortkit.errors import RunError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.runtime import NativeBinding, RunControl
from ortkit.session.feeds import Buffers
from ortkit.session.loaded import LoadedModel, PlainRuns

Arrays = Mapping[str, Array]

# Seeing whether an input has changed takes a download. What a capture can freeze is a bound, a
# length or a flag, so small inputs are looked at in every run, and others ever more rarely.
_ALWAYS_WATCHED_BYTES = 256


class Checks:
    """When one captured graph must be compared with a plain run.

    A check is due when an input first differs from its captured values. It is also due after other
    shapes have run, since those can overwrite memory that the graph still reads.
    """

    def __init__(self, plain_runs: PlainRuns, captured: Arrays) -> None:
        self._plain_runs = plain_runs
        self._unchanged = {name: _bytes(array).copy() for name, array in captured.items()}
        self._epoch: int | None = None

    @property
    def unchanged(self) -> Collection[str]:
        """The inputs that no check has yet seen with other values than the captured ones."""
        return self._unchanged.keys()

    def are_due(self, feeds: Arrays) -> bool:
        return self._epoch != self._plain_runs.epoch or bool(self._changed(feeds))

    def passed(self, feeds: Arrays) -> None:
        for name in self._changed(feeds):
            del self._unchanged[name]
        self._epoch = self._plain_runs.epoch

    def _changed(self, feeds: Arrays) -> list[str]:
        return [
            name
            for name, captured in self._unchanged.items()
            if name in feeds and not np.array_equal(captured, _bytes(feeds[name]))
        ]


def mismatch(expected: Arrays, *replayed: Arrays) -> RunError | None:
    names = [name for each in replayed for name in differing(expected, each)]
    return RunError(f"{names[0]!r} differed from a plain run's") if names else None


def _bytes(array: Array) -> Array:
    """Compared as bytes, a NaN equals itself and 0 does not equal -0."""
    return np.ravel(array).view(np.uint8)


class BoundReplay:
    """Replays a Binding's runs. Its outputs never overlap its inputs, so a run can be repeated."""

    def __init__(self, model: LoadedModel, control: RunControl) -> None:
        self._model, self._control = model, control
        self._thread = threading.local()  # on CUDA, each thread captures a graph of its own
        self._runs = 0
        self._is_dropped = False

    def run(self, native: NativeBinding, inputs: Buffers, outputs: Buffers) -> None:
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

    def _agrees(self, native: NativeBinding, outputs: Buffers) -> bool:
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

    def _read(self, buffers: Buffers, names: Iterable[str]) -> Arrays:
        model, arrays = self._model, {}
        for name in names:
            on_host = Buffer.allocate(buffers[name].spec)
            model.provider.copy(buffers[name], on_host, model.stream)
            arrays[name] = on_host.read()
        return arrays
