"""Pieces of a graph and kernels, run in turn, as one loaded model."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from onnx import ModelProto, ValueInfoProto, helper

from ortkit import runtime
from ortkit.device import Tensor
from ortkit.errors import RunError
from ortkit.memory.buffer import Buffer
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource
from ortkit.runtime import CPU_RUNTIME_NAME, NO_LOCK, DeviceLock, NativeSession, Place, RunControl
from ortkit.session.buffer_cache import BufferCache
from ortkit.session.feeds import Checked, Feeds
from ortkit.session.kernels.kernel import Kernel
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import NO_INSTRUMENTS, Instruments
from ortkit.session.signature import Signature

KERNEL_PLACEMENT = "python"


class Stage(NamedTuple):
    """A piece of the graph, loaded on the session's provider."""

    model: LoadedModel
    inputs: Sequence[str]
    outputs: Sequence[str]

    def run(self, values: Mapping[str, Any], control: RunControl) -> dict[str, Any]:
        feeds = {name: values[name] for name in self.inputs if name in values}
        return self.model.run(feeds, None, control)


class Program(NamedTuple):
    steps: Sequence[Stage | Kernel]
    constants: Mapping[str, Any]
    instruments: Instruments = NO_INSTRUMENTS

    @property
    def pieces(self) -> list[NativeSession]:
        return [step.model.native for step in self.steps if isinstance(step, Stage)]

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], control: RunControl) -> list[Any]:
        values = {**self.constants, **feeds}
        borrowed = set(values)
        for step, spent in self._schedule(names):
            if control.terminate:
                raise RunError("The run was stopped.")
            if isinstance(step, Stage):
                values.update(step.run(values, control))
            else:
                values.update(self.instruments.run_kernel(step, values, control))
            for name in spent:
                values.pop(name, None)
        return [_copied(values[name]) if name in borrowed else values.get(name) for name in names]

    def _schedule(self, names: Sequence[str]) -> list[tuple[Stage | Kernel, set[str]]]:
        """The steps that `names` need, each with the values that are not needed after it."""
        needed, schedule = set(names), []
        for step in reversed(self.steps):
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
    """Stands in for the session of a graph that the runtime does not run as a whole.

    The runtime loads only a shell, which describes the inputs and outputs. Runs go to `core`, and
    are locked, closed and forked over as those of any session are.
    """

    def __init__(
        self,
        ports: Ports,
        core: object,
        run_entries: Mapping[str, str],
        lock: DeviceLock = NO_LOCK,
        guard: AbstractContextManager[Any] = NO_LOCK,
    ) -> None:
        """`core` has a method `run(names, feeds, control)`, which returns a list."""
        settings, shell = runtime.load().SessionOptions(), ports.shell().SerializeToString()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        super().__init__(shell, settings, [(CPU_RUNTIME_NAME, {})], lock, run_entries, guard)
        self._hold(core)
        self._metadata = dict(ports.metadata)
        taken = [each for each in self.inputs if each[0] in ports.inputs]
        self.overridable = [each for each in taken if each[0] in ports.overridable]
        self.inputs = [each for each in taken if each[0] not in ports.overridable]
        self.signature = Signature(self, outline_if_any(ModelSource("shell", data=shell)))

    def metadata(self) -> dict[str, str]:
        self.check_usable()
        return dict(self._metadata)

    def pieces(self) -> list[NativeSession]:
        return [self]

    def shrink(self, arenas: Sequence[Place]) -> None:
        """It has no arena of its own."""


class StagedSession(StandInSession):
    """A run under way keeps the program, and so its pieces, even if the session is closed."""

    def __init__(self, ports: Ports, program: Program, run_entries: Mapping[str, str]) -> None:
        super().__init__(ports, program, run_entries)
        self._pieces = pieces = program.pieces
        self.only_on_cpu = all(piece.only_on_cpu for piece in pieces)
        placed = sum((piece.placement for piece in pieces), Counter[str]())
        self.placement = placed + Counter({KERNEL_PLACEMENT: len(program.steps) - len(pieces)})

    def pieces(self) -> list[NativeSession]:
        pieces = self._pieces
        self.check_usable()
        return pieces

    def shrink(self, arenas: Sequence[Place]) -> None:
        for piece in self.pieces():
            piece.shrink(arenas)

    def close(self) -> None:
        super().close()
        self._pieces = []


class StagedModel(LoadedModel):
    """A model behind a stand-in, which takes checked feeds and returns the caller's own arrays."""

    binds = False
    native: StandInSession

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        names, values = self.signature.select(outputs), feeds
        if not self._are_ready(feeds):
            feeds = self.reader.read(feeds)
            values = {name: self._unwrapped(feed) for name, feed in feeds.items()}
        self.guard.check(feeds)
        try:
            return dict(zip(names, self.native.run(names, values, control), strict=True))
        except RunError as error:
            # No piece sees the way from an input to the table or the node that it fails in.
            self.guard.explain(feeds, error.__cause__ or error)
            shapes = {name: feed.shape for name, feed in feeds.items() if hasattr(feed, "shape")}
            self.signature.check_shared_dims(shapes)
            raise

    def run_tensors(
        self, feeds: Feeds, outputs: Iterable[str] | None, staging: BufferCache | None = None
    ) -> dict[str, Any]:
        return {name: self._as_tensors(item) for name, item in self.run(feeds, outputs).items()}

    @property
    def pieces(self) -> list[NativeSession]:
        return self.native.pieces()

    def _are_ready(self, feeds: Feeds) -> bool:
        """Whether they need no reading, as those of most calls do not."""
        inputs = self.signature.inputs
        return self.signature.is_plain(feeds) and all(
            feed.flags.c_contiguous and inputs[name].admits(feed.shape)
            for name, feed in feeds.items()
        )

    def _unwrapped(self, feed: Checked) -> Any:
        if not isinstance(feed, Buffer):
            return feed
        return Tensor(self.device, feed) if feed.storage is None else feed.read()


def _copied(value: Any) -> Any:
    return value.to_numpy() if isinstance(value, Tensor) else copy.deepcopy(value)
