"""Runs that reuse their buffers as shapes change: those of a Scratchpad, and under `pinned`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from ortkit._util.closing import Closeable
from ortkit.memory.buffer import Buffer
from ortkit.runtime import RunControl
from ortkit.session.feeds import Feeds, ShapesKey, shapes_of
from ortkit.session.handle import Handle
from ortkit.session.loaded import LoadedModel, Runner
from ortkit.session.reused_outputs import ReusedOutputs
from ortkit.session.signature import is_numeric_tensor


class Scratchpad(Handle["PadRunner"]):
    """Grow-only output buffers for one session. Make one with `Session.scratchpad`.

    It serves one caller at a time; a second waits.
    """

    def __init__(self, session: Closeable, model: LoadedModel, runner: Runner) -> None:
        replays = runner if model.options.capture_graph == "all" else None
        super().__init__(session, PadRunner(model, model.signature.output_names, replays))

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """As `Session.run`, but the arrays returned are valid only until this pad's next run.

        They may be fed back to that run. Copy any that must last longer.
        """
        with self._lock:
            return self._open_state().run(feeds)

    @property
    def nbytes(self) -> int:
        """The size of the buffers held."""
        return self._open_state().nbytes


class PadRunner:
    """All that an open Scratchpad holds."""

    def __init__(
        self, model: LoadedModel, names: Sequence[str], replays: Runner | None = None
    ) -> None:
        signature = model.signature
        self._model, self._names, self._replays = model, names, replays
        specs = [*signature.feedable.values(), *(signature.outputs[name] for name in names)]
        self._bindable = all(map(is_numeric_tensor, specs))
        self.staging, self._cache = model.new_buffer_cache(), model.new_buffer_cache()
        self._outputs = ReusedOutputs(model, names, {}, self._cache)
        self._sized_for: ShapesKey | None = None
        self._repeatable = False

    @property
    def nbytes(self) -> int:
        return self.staging.nbytes + self._cache.nbytes

    def run(self, feeds: Feeds, control: RunControl = None) -> dict[str, Any]:
        if not self._bindable:
            return self._model.run(feeds, self._names, control)
        if self._replays is not None:
            results = self._replays.run(feeds, self._names, control)
            self._outputs.store({name: Buffer.from_array(each) for name, each in results.items()})
        elif not self._repeat(feeds, control):
            with self._model.exclusive():
                self._run_afresh(feeds, control)
        return {name: self._outputs.buffers[name].read() for name in self._names}

    def _repeat(self, feeds: Feeds, control: RunControl) -> bool:
        """The steady state: plain arrays of the last run's shapes. False if that did not do."""
        native = self._outputs.bound.native
        if not (native and self._repeatable and self._model.signature.is_plain(feeds)):
            return False
        if shapes_of(feeds) != self._sized_for or any(map(self._cache.holds, feeds.values())):
            return False
        try:
            if self._model.limits.reads_values:
                self._model.limits.check(feeds)
            native.run_on_arrays(feeds, control)
        except Exception:
            self._outputs.bound.native = None  # running afresh finds out what went wrong
            return False
        return True

    def _run_afresh(self, feeds: Feeds, control: RunControl) -> None:
        model, self._repeatable = self._model, False
        checked = model.reader.read(feeds)
        model.limits.check(checked)
        inputs = cast("dict[str, Buffer]", self.staging.stage(checked))
        for name, buffer in inputs.items():
            # One of the last outputs, as recurrent state is, would be overwritten as it is read.
            if buffer.storage is not None and self._cache.holds(buffer.storage):
                inputs[name] = Buffer.from_array(buffer.read().copy())
        shapes = shapes_of(inputs)
        if model.options.capture_graph:
            model.plain_runs.count(shapes)
        if shapes != self._sized_for:
            self._sized_for = None  # in case sizing is interrupted
            self._outputs.foresee(shapes)
            self._sized_for = shapes
        is_direct = self._outputs.run(inputs, control)
        if native := self._outputs.bound.native:
            native.clear_inputs()
        self._repeatable = is_direct and model.native.unguarded and not model.options.pinned


class PinnedRunner:
    """Under `pinned`, lends each caller a scratchpad, as page-locked memory is slow to allocate."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._idle: dict[Sequence[str], list[PadRunner]] = {}

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        with self._borrow(self._model.signature.select(outputs)) as pad:
            return {
                name: result.copy() if isinstance(result, np.ndarray) else result
                for name, result in pad.run(feeds, control).items()
            }

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        names = self._model.signature.select(outputs)
        with self._borrow(names) as pad:
            return self._model.run_tensors(feeds, names, pad.staging)

    @contextmanager
    def _borrow(self, names: Sequence[str]) -> Iterator[PadRunner]:
        idle = self._idle.setdefault(names, [])
        try:
            pad = idle.pop()
        except IndexError:
            pad = PadRunner(self._model, names)
        try:
            yield pad
        finally:
            idle.append(pad)
