"""The two ways to run a step: on an IO binding, and through a Runner."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from ortkit.device import Tensor, buffer_of
from ortkit.errors import OrtkitError
from ortkit.memory.buffer import Buffer
from ortkit.memory.spec import HOST_MEMORY
from ortkit.runtime import NativeBinding
from ortkit.session.loaded import LoadedModel
from ortkit.session.runner import Runner

# A result that is not copied keeps the runtime's whole arena alive.
_MOST_BYTES_COPIED = 2**20
_TURNS = 2


class Step(NamedTuple):
    feeds: Mapping[str, Any]
    """Checked: a Buffer for each tensor."""
    state: Mapping[str, Buffer]
    """By input."""
    results: tuple[str, ...]
    """The outputs to bring to the host."""
    linked: tuple[str, ...]
    """The outputs to leave on the device."""
    targets: Mapping[str, Buffer]
    """Where those of `linked` whose shapes are foreseen should go."""
    number: int


class Executor(Protocol):
    def run(self, step: Step) -> tuple[dict[str, Any], dict[str, Buffer]]:
        """The results, and those linked outputs that are in the runtime's memory instead."""


class PlainExecutor:
    """For the models that an IO binding cannot serve. It fills no target."""

    def __init__(self, model: LoadedModel, runner: Runner) -> None:
        self._device, self._runner = model.device, runner

    def run(self, step: Step) -> tuple[dict[str, Any], dict[str, Buffer]]:
        feeds = {
            name: Tensor(self._device, value) if isinstance(value, Buffer) else value
            for name, value in {**step.feeds, **step.state}.items()
        }
        given = self._runner.run_tensors(feeds, step.results + step.linked)
        results = {name: _as_arrays(given[name]) for name in step.results}
        return results, {name: buffer_of(given[name]) for name in step.linked}


class _Bound(NamedTuple):
    names: Hashable
    native: NativeBinding
    state: Mapping[str, Buffer]
    targets: Mapping[str, Buffer]


class BoundExecutor:
    """Even and odd steps have a binding each, so a state of fixed shape is bound only once."""

    def __init__(self, model: LoadedModel, *, in_place: frozenset[str]) -> None:
        self._model, self._in_place = model, in_place
        self._bindings: dict[int, _Bound] = {}

    def run(self, step: Step) -> tuple[dict[str, Any], dict[str, Buffer]]:
        try:
            try:
                return self._attempt(step, step.targets)
            except Exception as error:
                # The runtime does not say reliably whether a target's shape was the trouble.
                if isinstance(error, OrtkitError) or step.targets.keys() <= self._in_place:
                    raise
            return self._attempt(step, {name: step.targets[name] for name in self._in_place})
        except Exception as error:
            self._model.fail(error, {**step.feeds, **step.state})

    def _attempt(
        self, step: Step, targets: Mapping[str, Buffer]
    ) -> tuple[dict[str, Any], dict[str, Buffer]]:
        model, memory = self._model, self._model.device.memory_info
        names = (tuple(step.feeds), len(step.state), step.results, step.linked)
        turn = 0 if len(self._in_place) == len(step.linked) else step.number % _TURNS
        # A binding that has failed can abort the process, so it is put back only on success.
        bound = self._bindings.pop(turn, None)
        if bound is None or bound.names != names:
            bound = _Bound(names, NativeBinding(model.native), {}, {})
        native = bound.native
        for name, buffer in step.feeds.items():
            native.bind_input(name, buffer.value)
        # Off the CPU, the runtime copies some inputs when they are bound.
        if step.state != bound.state or not model.native.only_on_cpu:
            for name, buffer in step.state.items():
                native.bind_input(name, buffer.value)
        for name in step.results:
            native.bind_output(name, HOST_MEMORY.place)
        is_foreseen = len(targets) == len(step.linked)
        if targets != bound.targets or not is_foreseen:
            for name in step.linked:
                native.bind_output(name, targets[name].value if name in targets else memory.place)
        native.run()
        values = native.outputs(len(step.results) if is_foreseen else None)
        self._bindings[turn] = _Bound(names, native, step.state, targets)
        results = {name: _owned(values.pop(name)) for name in step.results}
        return results, {name: Buffer.from_value(value, memory) for name, value in values.items()}


def _owned(value: Any) -> Any:
    array = Buffer.from_value(value, HOST_MEMORY).read()
    return array.copy() if array.nbytes <= _MOST_BYTES_COPIED else array


def _as_arrays(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_as_arrays, result))
    return result.to_numpy() if isinstance(result, Tensor) else result
