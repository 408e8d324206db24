"""The two ways to run a step: on an IO binding, and through a Runner."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from ortkit.device import Tensor, buffer_of
from ortkit.errors import OrtkitError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import element_of
from ortkit.memory.spec import HOST_MEMORY
from ortkit.runtime import NativeBinding, NativeValue
from ortkit.session.loaded import LoadedModel
from ortkit.session.runner import Runner

# A result that is not copied keeps the runtime's whole arena alive.
_MOST_BYTES_COPIED = 2**20
_TURNS = 2
_HOST = HOST_MEMORY.place


class StateStep(NamedTuple):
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
    def run(self, step: StateStep) -> tuple[dict[str, Any], dict[str, Buffer]]:
        """The results, and those linked outputs that are in the runtime's memory instead."""


class PlainExecutor:
    """For the models that an IO binding cannot serve. It fills no target."""

    def __init__(self, model: LoadedModel, runner: Runner) -> None:
        self._device, self._runner = model.device, runner

    def run(self, step: StateStep) -> tuple[dict[str, Any], dict[str, Buffer]]:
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
        outputs = model.signature.outputs
        self._in_numpy = {name for name, spec in outputs.items() if element_of(spec.dtype).in_numpy}

    def run(self, step: StateStep) -> tuple[dict[str, Any], dict[str, Buffer]]:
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
        self, step: StateStep, targets: Mapping[str, Buffer]
    ) -> tuple[dict[str, Any], dict[str, Buffer]]:
        model = self._model
        names = (tuple(step.feeds), len(step.state), step.results, step.linked)
        turn = 0 if len(self._in_place) == len(step.linked) else step.number % _TURNS
        # A binding that has failed can abort the process, so it is put back only on success.
        bound = self._bindings.pop(turn, None)
        if bound is None or bound.names != names:
            bound = _Bound(names, NativeBinding(model.native), {}, {})
        native = bound.native
        for name in step.results:
            native.bind_output(name, _HOST)
        # Off the CPU, the runtime copies some inputs when they are bound.
        is_bound = model.native.only_on_cpu and step.state == bound.state
        inputs = step.feeds if is_bound else {**step.feeds, **step.state}
        native.bind_all(_values(inputs), {} if targets == bound.targets else _values(targets))
        is_foreseen, memory = len(targets) == len(step.linked), model.device.memory_info
        unforeseen = () if is_foreseen else [name for name in step.linked if name not in targets]
        for name in unforeseen:
            native.bind_output(name, memory.place)
        native.run()
        results = {name: self._result(native, i, name) for i, name in enumerate(step.results)}
        values = native.outputs() if unforeseen else {}
        self._bindings[turn] = _Bound(names, native, step.state, targets)
        return results, {name: Buffer.from_value(values[name], memory) for name in unforeseen}

    def _result(self, native: NativeBinding, index: int, name: str) -> Any:
        if name in self._in_numpy:
            array = native.host_array(index)
        else:
            array = Buffer.from_value(native.outputs()[name], HOST_MEMORY).read()
        return array.copy() if array.nbytes <= _MOST_BYTES_COPIED else array


def _values(buffers: Mapping[str, Buffer]) -> dict[str, NativeValue]:
    return {name: buffer.value for name, buffer in buffers.items()}


def _as_arrays(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_as_arrays, result))
    return result.to_numpy() if isinstance(result, Tensor) else result
