"""The executor of every run on an IO binding: a Binding's, a Scratchpad's, a replay, a step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from ortkit.device import Tensor
from ortkit.errors import OrtkitError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import MemoryInfo
from ortkit.runtime import NativeBinding, RunControl
from ortkit.session.hints import ShapeHints, ShapesKey
from ortkit.session.loaded import LoadedModel

if TYPE_CHECKING:
    from ortkit.session.replay.checks import BoundReplay


def shapes_of(inputs: Mapping[str, Buffer | Array]) -> ShapesKey:
    return tuple([(name, buffer.shape) for name, buffer in inputs.items()])


class BoundRun:
    """Runs into given buffers where they fit, and into the runtime's memory where they do not.

    It serves one caller at a time, who gives it the same input names in every run.
    """

    def __init__(
        self,
        model: LoadedModel,
        outputs: Mapping[str, MemoryInfo],
        hints: ShapeHints | None = None,
        *,
        fixed: bool = False,
    ) -> None:
        """`outputs` are those to compute, each with where it goes if it has no target.

        `hints` learn the outputs' shapes, and rule out targets that are known not to fit.
        `fixed` promises that the inputs stay at their addresses, so that runs may be replayed.
        """
        self.native: NativeBinding | None = None
        self.replay_control: RunControl = None
        self._model, self._outputs, self._hints, self._fixed = model, outputs, hints, fixed
        self._replayed: list[Buffer] = []
        self._replay: BoundReplay | None = None

    def run(
        self,
        inputs: Mapping[str, Buffer],
        targets: Mapping[str, Buffer],
        control: RunControl = None,
        in_place: Collection[str] = (),
    ) -> dict[str, Buffer]:
        """Fill the targets that fit. Returns, in the runtime's memory, every other output.

        The targets named by `in_place` are also inputs, and are certain to fit.
        """
        hints, shapes = self._hints, shapes_of(inputs) if self._hints else ()
        if hints:
            targets = {n: b for n, b in targets.items() if hints.can_bind(shapes, n, b.shape)}
        try:
            others = self._attempt_with_retry(inputs, targets, control, in_place)
        except Exception as error:
            self._model.fail(error, inputs)
        if hints and others:
            hints.learn(shapes, dict(shapes_of(others)))
        return others

    def bind(self, inputs: Mapping[str, Buffer], targets: Mapping[str, Buffer]) -> NativeBinding:
        """A binding that is ready to run. The caller must drop it if a run of it fails."""
        native, self.native = self.native or NativeBinding(self._model.native), None
        native.bind_all(
            {name: buffer.value for name, buffer in inputs.items()},
            {
                name: targets[name].value if name in targets else memory.place
                for name, memory in self._outputs.items()
            },
        )
        return native

    def release_inputs(self) -> None:
        if self.native is not None:
            self.native.clear_inputs()

    def _attempt_with_retry(
        self,
        inputs: Mapping[str, Buffer],
        targets: Mapping[str, Buffer],
        control: RunControl,
        in_place: Collection[str],
    ) -> dict[str, Buffer]:
        try:
            return self._attempt(inputs, targets, control)
        except Exception as error:
            # The runtime does not say reliably whether a target's shape was the trouble.
            guessed = [name for name in targets if name not in in_place]
            if not guessed or isinstance(error, OrtkitError):
                raise
        others = self._attempt(inputs, {name: targets[name] for name in in_place}, control)
        if self._hints and all(others[name].shape == targets[name].shape for name in guessed):
            self._hints.give_up(guessed)
        return others

    def _attempt(
        self, inputs: Mapping[str, Buffer], targets: Mapping[str, Buffer], control: RunControl
    ) -> dict[str, Buffer]:
        model = self._model
        if not model.binds:  # so it fills no target, and the caller copies every output
            feeds = {name: Tensor(model.device, buffer) for name, buffer in inputs.items()}
            results = model.run(feeds, tuple(self._outputs), control)
            return {name: Buffer.from_array(array) for name, array in results.items()}
        native = self.bind(inputs, targets)
        complete = len(targets) == len(self._outputs)
        if complete and self._fixed:
            self._run_fixed(native, inputs, targets)
        else:
            if self._fixed:
                model.plain_runs.count(shapes_of(inputs))
            native.run(control)
        values = {} if complete else native.outputs()
        others = {n: Buffer.from_value(value, self._outputs[n]) for n, value in values.items()}
        # A binding that has failed can abort the process, so it is put back only on success.
        self.native = native
        return others

    def _run_fixed(
        self, native: NativeBinding, inputs: Mapping[str, Buffer], targets: Mapping[str, Buffer]
    ) -> None:
        """Under the provider's run options. A graph holds addresses, so new ones ask again."""
        model, buffers = self._model, [targets[name] for name in self._outputs]
        if buffers != self._replayed:
            entries = model.provider.binding_config(model.device_id, model.options)
            self.replay_control = model.native.new_control(entries) if entries else None
            self._replayed, self._replay = buffers, None
            if entries and model.options.capture_graph:
                from ortkit.session.replay.checks import BoundReplay  # its package imports onnx

                self._replay = BoundReplay(model, self.replay_control)
        if self._replay is None:
            native.run(self.replay_control)
        else:
            self._replay.run(native, inputs, targets)
