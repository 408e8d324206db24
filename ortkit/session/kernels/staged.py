"""Pieces of a graph and kernels, run in turn, as one loaded model."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ortkit import runtime
from ortkit.device import Tensor
from ortkit.errors import RunError
from ortkit.memory.buffer import Buffer
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession, Place, RunControl
from ortkit.session.buffer_cache import BufferCache
from ortkit.session.feeds import Checked, Feeds
from ortkit.session.kernels.kernel import Kernel
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import NO_INSTRUMENTS, Instruments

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

    def run(self, feeds: Mapping[str, Any], names: Sequence[str], control: RunControl) -> list[Any]:
        values = {**self.constants, **feeds}
        borrowed = set(values)
        for step, spent in self._schedule(names):
            if control is not None and control.terminate:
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


class StagedSession(NativeSession):
    """Stands in for the session of the whole graph, which the runtime cannot load.

    What it loads is a shell with no nodes, whose inputs are the model's inputs and outputs. That
    is never run, but it describes them, and closes and forks as any session does.
    """

    def __init__(
        self,
        shell: bytes,
        inputs: Collection[str],
        overridable: Collection[str],
        program: Program,
        run_entries: Mapping[str, str],
    ) -> None:
        settings = runtime.load().SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        super().__init__(shell, settings, [(CPU_RUNTIME_NAME, {})], run_entries=run_entries)
        self.overridable = [each for each in self.inputs if each[0] in overridable]
        self.inputs = [e for e in self.inputs if e[0] in inputs and e[0] not in overridable]
        self.only_on_cpu = all(piece.only_on_cpu for piece in program.pieces)
        kernels = len(program.steps) - len(program.pieces)
        placed = sum((piece.placement for piece in program.pieces), Counter[str]())
        self.placement = placed + Counter({KERNEL_PLACEMENT: kernels})
        self._program = program

    def program(self) -> Program:
        """A run under way keeps this, and so its pieces, even if the session is closed."""
        program = self._program
        self.check_usable()
        return program

    def shrink(self, arenas: Sequence[Place]) -> None:
        for piece in self.program().pieces:
            piece.shrink(arenas)

    def close(self) -> None:
        super().close()
        self._program = Program((), {})


class StagedModel(LoadedModel):
    """Values pass from step to step through the host, which is where kernels need them."""

    binds = False
    native: StagedSession

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        program, names = self.native.program(), self.signature.select(outputs)
        checked = self.reader.read(feeds)
        self.guard.check(checked)
        values = {name: self._unwrapped(feed) for name, feed in checked.items()}
        try:
            return dict(zip(names, program.run(values, names, control), strict=True))
        except RunError as error:
            # No piece sees the way from an input to the table or the node that it fails in.
            self.guard.explain(checked, error.__cause__ or error)
            raise

    def run_tensors(
        self, feeds: Feeds, outputs: Iterable[str] | None, staging: BufferCache | None = None
    ) -> dict[str, Any]:
        return {name: self._as_tensors(item) for name, item in self.run(feeds, outputs).items()}

    @property
    def pieces(self) -> list[NativeSession]:
        return self.native.program().pieces

    def _unwrapped(self, feed: Checked) -> Any:
        if not isinstance(feed, Buffer):
            return feed
        return Tensor(self.device, feed) if feed.storage is None else feed.read()


def _copied(value: Any) -> Any:
    return value.to_numpy() if isinstance(value, Tensor) else copy.deepcopy(value)
