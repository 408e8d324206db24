"""Binding: a session tied to fixed buffers, for the cheapest possible repeated run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ortkit._util.closing import Closeable
from ortkit.device import Tensor
from ortkit.errors import InputError, RunError, TensorError
from ortkit.memory import dlpack, host
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.pointer import watch
from ortkit.runtime import NativeBinding, values
from ortkit.session.feeds import Feeds, check_dtype, check_tensor, shapes_of
from ortkit.session.handle import Handle
from ortkit.session.loaded import LoadedModel
from ortkit.session.reused_outputs import ReusedOutputs
from ortkit.session.signature import is_numeric_tensor


class Binding(Handle["_State"]):
    """Fixed inputs and outputs of one session. Make one with `Session.bind`.

    It serves one caller at a time; a second waits.
    """

    def __init__(
        self, session: Closeable, model: LoadedModel, feeds: Feeds, out: Mapping[str, Any]
    ) -> None:
        super().__init__(session, _State(model, feeds, out))

    def run(self) -> None:
        """Read the inputs as they are now, write the outputs, and wait for the device.

        Raises:
            InputError: An output does not fit the buffer given for it.
            RunError: The model failed.
            TensorError: PyTorch has moved or resized a bound tensor.
        """
        state = self._state
        if state is None:
            raise self._closed_error()
        with self._lock:
            for what, check in state.owner_checks:
                check(what)
            if state.settled is not None:
                try:
                    return state.settled.run()
                except Exception:
                    state.discard()  # a full run, below, finds out what went wrong
            return state.run()

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The output buffers, on the session's device. The next run overwrites them."""
        with self._lock:
            return self._open_state().tensors()


class _Given(NamedTuple):
    """A caller's tensor."""

    buffer: Buffer
    array: Array | None = None
    """Set if `buffer` is only a conversion of this array, to be made afresh for each run."""

    def current(self) -> Buffer:
        return self.buffer if self.array is None else Buffer.from_array(self.array)

    def extent(self) -> tuple[bool, int, int]:
        """Whether it is on the host, where it starts, and where it ends."""
        buffer = self.buffer
        if self.array is not None:
            start = host.address_of(self.array)
            return True, start, start + self.array.nbytes
        on_host = buffer.storage is not None
        is_handle = not on_host and buffer.memory.dlpack_type is None  # equal or unrelated
        size = min(buffer.nbytes, 1) if is_handle else buffer.nbytes
        return on_host, buffer.address, buffer.address + size


class _State:
    """All that an open Binding holds."""

    def __init__(self, model: LoadedModel, feeds: Feeds, out: Mapping[str, Any]) -> None:
        self._model = model
        self._given_inputs, self._given_outputs = _read_buffers(model, feeds, out)
        self.owner_checks = [
            (f"{kind} {name!r}", each.buffer.check_owner)
            for kind, buffers in (("Input", self._given_inputs), ("Output", self._given_outputs))
            for name, each in buffers.items()
            if each.buffer.check_owner
        ]
        self._inputs = {name: self._on_device(given) for name, given in self._given_inputs.items()}
        given = {name: self._on_device(each) for name, each in self._given_outputs.items()}
        self._outputs = ReusedOutputs(model, model.signature.output_names, given, None)
        self._staging = model.new_buffer_cache()
        self._written = False
        self.settled: NativeBinding | None = None
        """The runtime's binding, once a run needs nothing else."""
        self._outputs.check_given(self._inputs, self._upload)
        self._outputs.foresee(shapes_of(self._inputs))

    def run(self) -> None:
        model, bound = self._model, self._outputs.bound
        self._written = False
        copied = self._upload()
        with model.exclusive():
            copied |= not self._outputs.run(self._inputs)
        copied |= self._download()
        self._written = True
        # Elsewhere the runtime copies some inputs when they are bound, so each run must bind anew.
        is_repeatable = model.native.only_on_cpu and not model.limits.reads_values
        if is_repeatable and not (copied or bound.replay_control):
            self.settled = bound.native

    def discard(self) -> None:
        self.settled = self._outputs.bound.native = None

    def tensors(self) -> dict[str, Tensor]:
        names = self._model.signature.output_names
        if not self._written and len(self._given_outputs) < len(names):
            raise RunError("This binding has no outputs yet. They come with a successful run().")
        return {name: Tensor(self._model.device, self._outputs.buffers[name]) for name in names}

    def _upload(self) -> bool:
        model = self._model
        model.wait_for([*self._inputs.values(), *self._outputs.buffers.values()])
        staged = {n: g.current() for n, g in self._given_inputs.items() if self._is_staged(g)}
        if model.limits.is_needed:
            model.limits.check(self._inputs | staged)
        for name, buffer in self._staging.stage(staged).items():
            model.provider.copy(buffer, self._inputs[name], model.stream)
        return bool(staged)

    def _download(self) -> bool:
        model = self._model
        staged = [item for item in self._given_outputs.items() if self._is_staged(item[1])]
        for name, given in staged:
            result = on_device = self._outputs.buffers[name]
            if model.options.pinned and not given.buffer.memory.pinned:
                result = self._staging.carve(name, result.spec)
                model.provider.copy(on_device, result, model.stream)
            model.provider.copy(result, given.buffer, model.stream)
            if given.array is not None:
                np.copyto(given.array, given.buffer.read())
        model.wait_for([])  # for the run itself, where that was only queued
        return bool(staged)

    def _is_staged(self, given: _Given) -> bool:
        on_host = given.buffer.storage is not None
        return given.array is not None or on_host != self._model.device.memory_info.host_readable

    def _on_device(self, given: _Given) -> Buffer:
        if not self._is_staged(given):
            return given.buffer
        return self._model.provider.allocate(self._model.device_id, given.buffer.spec)


def _read_buffers(
    model: LoadedModel, feeds: Feeds, out: Mapping[str, Any]
) -> tuple[dict[str, _Given], dict[str, _Given]]:
    signature = model.signature
    signature.check_names(feeds)
    if not isinstance(out, Mapping):
        raise InputError(f"out is a dict from output names to buffers, not {type(out).__name__}.")
    signature.select(out or None)
    specs = {**{name: signature.feedable[name] for name in feeds}, **signature.outputs}
    for name, spec in specs.items():
        if not is_numeric_tensor(spec):
            raise InputError(
                f"{name!r} is {spec}, which has no fixed buffer to bind. Use run or scratchpad."
            )

    inputs, outputs = {}, {}
    for name, value in feeds.items():
        inputs[name] = _borrow(model, f"Input {name!r}", value)
        check_tensor(f"Input {name!r}", signature.feedable[name], inputs[name].buffer)
    for name, value in out.items():
        outputs[name] = given = _borrow(model, f"Output {name!r}", value)
        check_dtype(f"Output {name!r}", signature.outputs[name], given.buffer)
        writable = given.buffer.access == "write" if given.array is None else value.flags.writeable
        if not writable or np.isscalar(value):
            raise TensorError(f"Output {name!r} is read-only, or may be. Pass a writable buffer.")
    _check_outputs_apart(inputs, outputs)
    return inputs, outputs


def _check_outputs_apart(inputs: Mapping[str, _Given], outputs: Mapping[str, _Given]) -> None:
    """In order of address, each buffer can only overlap the one that reaches furthest so far."""
    extents = [
        (*given.extent(), is_output, name)
        for is_output, buffers in ((False, inputs), (True, outputs))
        for name, given in buffers.items()
    ]
    furthest: dict[tuple[bool, bool], tuple[int, str]] = {}
    for on_host, start, end, is_output, name in sorted(e for e in extents if e[1] < e[2]):
        for other_is_output in (True, False) if is_output else (True,):
            reach, other = furthest.get((on_host, other_is_output), (0, ""))
            if start < reach:
                output, rival = (other, name) if other_is_output else (name, other)
                raise TensorError(
                    f"Output {output!r} overlaps {rival!r} in memory. Give it its own."
                )
        furthest[on_host, is_output] = max((end, name), furthest.get((on_host, is_output), (0, "")))


def _borrow(model: LoadedModel, what: str, value: object) -> _Given:
    """The caller's own memory, and never a copy, which would miss the caller's later writes."""
    if isinstance(value, np.ndarray) and value.flags.c_contiguous:
        buffer = model.reader.buffer(what, value)
        watch(buffer, value)
        converted = buffer.element.packed or host.why_not_borrowable(value) is not None
        return _Given(buffer, value.view(np.ndarray) if converted else None)
    if not (
        np.isscalar(value)
        or values.is_value(value)
        or dlpack.is_producer(value)
        or hasattr(value, "__cuda_array_interface__")
    ):
        raise InputError(
            f"{what} must be an array, a Tensor or a DLPack producer to be bound, "
            f"not {type(value).__name__}."
        )
    buffer = model.reader.buffer(what, value, copy=None if np.isscalar(value) else False)
    watch(buffer, value)
    return _Given(buffer)
