"""The executor of every run on an IO binding: a Binding's, a Scratchpad's, a replay, a step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from ortkit.device import Tensor
from ortkit.errors import OrtkitError
from ortkit.memory.buffer import Buffer
from ortkit.memory.spec import MemoryInfo
from ortkit.runtime import NativeBinding, RunControl
from ortkit.session.feeds import Buffers, shapes_of
from ortkit.session.loaded import LoadedModel

if TYPE_CHECKING:
    from ortkit.session.replay.checks import BoundReplay


def bind(model: LoadedModel, inputs: Buffers, targets: Buffers) -> NativeBinding:
    """A binding that is ready to run. The caller must drop it if a run of it fails."""
    native = NativeBinding(model.native)
    native.bind_all(*({name: b.value for name, b in each.items()} for each in (inputs, targets)))
    return native


class BoundRun:
    """Runs into given buffers where they fit, and into the runtime's memory where they do not.

    It serves one caller at a time, who gives it the same input names in every run.
    """

    def __init__(
        self, model: LoadedModel, outputs: Mapping[str, MemoryInfo], *, fixed: bool = False
    ) -> None:
        """`outputs` are those to compute, each with where it goes if it has no target.

        `fixed` promises that the inputs stay at their addresses, so that runs may be replayed.
        """
        self.native: NativeBinding | None = None
        self.replay_control: RunControl = None
        self._model, self._outputs, self._fixed = model, outputs, fixed
        self._replayed: Buffers = {}
        self._replay: BoundReplay | None = None

    def run(
        self,
        inputs: Buffers,
        targets: Buffers,
        control: RunControl = None,
        in_place: Collection[str] = (),
    ) -> dict[str, Buffer]:
        """Fill the targets if they all fit. Returns, in the runtime's memory, every other output.

        The targets named by `in_place` are also inputs, and are certain to fit.
        """
        try:
            return self._attempt(inputs, targets, control)
        except Exception as error:
            if len(targets) == len(in_place) or isinstance(error, OrtkitError):
                self._model.fail(error, inputs)
        # The runtime does not say reliably whether a target's shape was the trouble.
        return self.run(inputs, {name: targets[name] for name in in_place}, control, in_place)

    def _attempt(self, inputs: Buffers, targets: Buffers, control: RunControl) -> dict[str, Buffer]:
        model = self._model
        if not model.binds:  # so it fills no target, and the caller copies every output
            feeds = {name: Tensor(model.device, buffer) for name, buffer in inputs.items()}
            results = model.run(feeds, tuple(self._outputs), control)
            return {name: Buffer.from_array(array) for name, array in results.items()}
        # A binding that has failed can abort the process, so it is put back only on success.
        native, self.native = self.native or NativeBinding(model.native), None
        native.bind_all(
            {name: buffer.value for name, buffer in inputs.items()},
            {n: targets[n].value if n in targets else m.place for n, m in self._outputs.items()},
        )
        complete = len(targets) == len(self._outputs)
        if complete and self._fixed:
            self._run_fixed(native, inputs, targets)
        else:
            if self._fixed:
                model.plain_runs.count(shapes_of(inputs))
            native.run(control)
        values = {} if complete else native.outputs()
        self.native = native
        return {name: Buffer.from_value(each, self._outputs[name]) for name, each in values.items()}

    def _run_fixed(self, native: NativeBinding, inputs: Buffers, targets: Buffers) -> None:
        """Under the provider's run options. A graph holds addresses, so new ones ask again."""
        model = self._model
        if targets != self._replayed:
            entries = model.provider.binding_config(model.device_id, model.options)
            self.replay_control = model.native.new_control(entries) if entries else None
            self._replayed, self._replay = dict(targets), None
            if entries and model.options.capture_graph:
                from ortkit.session.replay.checks import BoundReplay  # its package imports onnx

                self._replay = BoundReplay(model, self.replay_control)
        if self._replay is None:
            native.run(self.replay_control)
        else:
            self._replay.run(native, inputs, targets)
