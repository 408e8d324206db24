"""What the runtime does not run as a whole, made to look like any other loaded model."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from onnx import ModelProto, ValueInfoProto, helper

from ortkit import runtime
from ortkit._util.memo import Memo
from ortkit.analysis.lookups import SizedLookups
from ortkit.device import Tensor
from ortkit.errors import ModelError, RunError
from ortkit.memory.buffer import Buffer
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.runtime import CPU_RUNTIME_NAME, NO_LOCK, DeviceLock, NativeSession, Place, RunControl
from ortkit.runtime.loader import one_thread_settings
from ortkit.session.feeds import Checked, Feeds, tensor_shapes
from ortkit.session.loaded import LoadedModel
from ortkit.session.signature import Signature


class Step(NamedTuple):
    """A loaded piece of the graph."""

    run: Callable[[dict[str, Any], RunControl], Mapping[str, Any]]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Program:
    """Runs steps in turn. Values pass between them through the host."""

    def __init__(
        self, steps: Sequence[Step], constants: Mapping[str, Any], lookups: SizedLookups | None
    ) -> None:
        """`lookups` are the whole graph's, as a piece may get its indices from another."""
        self._lookups = lookups
        self._schedule, self._constants = lru_cache(partial(_schedule, steps)), constants

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], control: RunControl) -> list[Any]:
        if self._lookups:
            self._lookups.check(tuple(tensor_shapes(feeds).items()))
        values = {**self._constants, **feeds}
        borrowed = set(values)
        for step, spent in self._schedule(tuple(names)):
            if control.terminate:
                raise RunError("The run was stopped.")
            values.update(step.run({n: values[n] for n in step.inputs if n in values}, control))
            for name in spent:
                values.pop(name, None)
        return [_copied(values[name]) if name in borrowed else values.get(name) for name in names]


def _schedule(steps: Sequence[Step], names: Sequence[str]) -> list[tuple[Step, set[str]]]:
    """The steps that `names` need, each with the values that are not needed after it."""
    needed, schedule = set(names), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            schedule.append((step, {*step.inputs, *step.outputs} - needed))
            needed.update(step.inputs)
    return schedule[::-1]


class Ports(NamedTuple):
    """What a graph takes and gives."""

    inputs: Mapping[str, ValueInfoProto]
    outputs: Mapping[str, ValueInfoProto]
    metadata: Mapping[str, str]
    overridable: Collection[str] = ()
    """Those of the inputs that are weights, which a feed may replace."""

    def shell(self) -> ModelProto:
        """A graph with no nodes that takes these inputs and outputs, and gives the latter."""
        taken = {**self.inputs, **{n: v for n, v in self.outputs.items() if n not in self.inputs}}
        graph = helper.make_graph([], "shell", [*taken.values()], [taken[n] for n in self.outputs])
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


class StandInSession(NativeSession):
    """Stands in for the runtime's session of a graph that something else runs.

    The runtime loads only a shell, which describes the inputs and outputs. Once `serve` is called,
    runs go elsewhere, and are locked, closed and forked over as those of any session are.
    """

    def __init__(
        self,
        ports: Ports,
        run_entries: Mapping[str, str],
        lock: DeviceLock = NO_LOCK,
        guard: AbstractContextManager[Any] = NO_LOCK,
    ) -> None:
        settings, shell = one_thread_settings(), ports.shell().SerializeToString()
        try:
            super().__init__(shell, settings, [(CPU_RUNTIME_NAME, {})], lock, run_entries, guard)
        except Exception as error:
            reason = runtime.explain(error)
            raise ModelError(f"The model's inputs or outputs are not valid: {reason}.") from error
        self._metadata = dict(ports.metadata)
        self._pieces: Sequence[NativeSession] = ()
        taken = [each for each in self.inputs if each[0] in ports.inputs]
        self.overridable = [each for each in taken if each[0] in ports.overridable]
        self.inputs = [each for each in taken if each[0] not in ports.overridable]
        self.signature = Signature(self, outline_if_any(ModelSource("shell", data=shell)))

    def serve(
        self,
        core: object,
        *,
        placement: Counter[str],
        pieces: Sequence[NativeSession] = (),
        only_on_cpu: bool = False,
    ) -> None:
        """Send runs to `core.run(names, feeds, control)`. Closing lets a run under way finish."""
        self._hold(core)
        self._pieces, self.placement, self.providers = pieces, +placement, []
        self.only_on_cpu = self._survives_fork = only_on_cpu

    def metadata(self) -> dict[str, str]:
        self.check_usable()
        return dict(self._metadata)

    def pieces(self) -> list[NativeSession]:
        pieces = self._pieces
        self.check_usable()
        return [piece for piece in pieces if not isinstance(piece, StandInSession)]

    def shrink(self, arenas: Sequence[Place]) -> None:
        for piece in self.pieces():
            piece.shrink([each for each in arenas if each == Place() or not piece.only_on_cpu])

    def close(self) -> None:
        super().close()
        self._pieces = ()


class StagedModel(LoadedModel):
    """A model behind a stand-in, which takes checked feeds and returns the caller's own arrays."""

    binds = False
    native: StandInSession

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._accepted: Memo[Hashable, Mapping[str, range] | None] = Memo()
        """By the layout of feeds that need no conversion, the ids that each run must check."""

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        """A hot path. A model leaves the processor's caches cold, so each call here is slow."""
        names = self.signature.output_names if outputs is None else self.signature.select(outputs)
        layout = type(feeds) is dict and tuple(
            [type(f) is ndarray and (n, f.dtype, f.shape, f.flags.num) for n, f in feeds.items()]
        )
        id_ranges, values = self._accepted.get(layout), feeds
        for name, valid in id_ranges.items() if id_ranges else ():
            ids = feeds[name]
            if ids.item(ids.argmax()) >= valid.stop or ids.item(ids.argmin()) < valid.start:
                id_ranges = None
        if id_ranges is None:
            feeds = self.reader.read(feeds)
            self.limits.check(feeds)
            if self.signature.is_plain(values) and all(
                f.flags.c_contiguous for f in values.values()
            ):
                self._accepted[layout] = self.limits.ids_to_check(values)
            values = {name: self._unwrapped(feed) for name, feed in feeds.items()}
        try:
            return dict(zip(names, self.native.run(names, values, control), strict=True))
        except RunError as error:
            # Only the whole graph shows which input a piece has failed on.
            self.limits.explain(feeds, error.__cause__ or error)
            raise

    @property
    def pieces(self) -> list[NativeSession]:
        return self.native.pieces()

    def _unwrapped(self, feed: Checked) -> Any:
        if not isinstance(feed, Buffer):
            return feed
        return Tensor(self.device, feed) if feed.storage is None else feed.read()


def read_only(feed: Any) -> Any:
    """A view that an SDK or a kernel cannot write through. A Tensor on a device is downloaded."""
    if type(feed) is not ndarray:
        if isinstance(feed, list):
            return [read_only(item) for item in feed]
        return read_only(np.asarray(feed)) if isinstance(feed, Tensor | ndarray) else feed
    view = feed.view()
    view.setflags(write=False)
    return view


def _copied(value: Any) -> Any:
    return value.to_numpy() if isinstance(value, Tensor) else copy.deepcopy(value)
