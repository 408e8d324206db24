"""A model loaded on a device, and the runs that return new outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ortkit import runtime
from ortkit.device import Device, Tensor
from ortkit.errors import OrtkitError, RunError
from ortkit.memory.buffer import Buffer
from ortkit.memory.spec import HOST_MEMORY, Shape
from ortkit.options import Options
from ortkit.plugin.records import SessionConfig
from ortkit.runtime import NativeSession, NativeValue, Place, RunControl
from ortkit.session.blocks import Blocks
from ortkit.session.feeds import Checked, FeedReader, Feeds
from ortkit.session.inferred import InferredShapes
from ortkit.session.signature import Signature, is_beyond_numpy, is_numeric_tensor

# An output that the runtime allocated keeps its whole arena alive, so it is copied out whenever
# that is cheap: when it is small, or small beside the time that the run took.
_ALWAYS_COPIED_BYTES = 16 * 1024
_COPIED_BYTES_PER_SECOND = 50e6


class LoadedModel:
    """What a Session shares with its bindings and scratchpads."""

    binds = True
    """Whether the runtime can write outputs straight into given buffers."""
    inferred: InferredShapes | None = None

    def __init__(
        self,
        native: NativeSession,
        signature: Signature,
        device: Device,
        options: Options,
        config: SessionConfig,
    ) -> None:
        self.native = native
        self.signature = signature
        self.device = device
        self.options = options
        self.config = config
        self.stream = config.stream
        self.provider = device._provider.prebound()
        self.reader = FeedReader(signature, device, self.provider, config.stream)

        # The runtime checks an array's shape itself, unless a scalar was declared.
        self._plain_dtypes = {
            name: spec.dtype
            for name, spec in signature.inputs.items()
            if is_numeric_tensor(spec) and not is_beyond_numpy(spec)
        }
        self._scalars = frozenset(n for n, spec in signature.inputs.items() if spec.shape == ())
        self._input_count = len(signature.inputs)
        outputs = signature.outputs
        self._beyond_numpy = {name for name, spec in outputs.items() if is_beyond_numpy(spec)}
        self._passed_through = outputs.keys() & signature.feedable.keys()

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        names = self.signature.output_names if outputs is None else self.signature.select(outputs)
        by_value = self._beyond_numpy and not self._beyond_numpy.isdisjoint(names)
        checked = None if not by_value and self._is_plain(feeds) else self.reader.read(feeds)
        started = perf_counter()
        try:
            if checked is None:
                results = self.native.run(names, feeds, control)
            elif by_value:
                fetched = self._run_values(names, checked, Place(), control)
                results = [_from_value(value) for value in fetched]
            else:
                results = self.native.run(names, _as_native(checked), control)
        except OrtkitError:
            raise
        except Exception as error:
            if checked is None:
                checked = self.reader.read(feeds)  # raises if a shape was the trouble
            raise self.failure(error, _shapes(checked)) from error
        cheap = _ALWAYS_COPIED_BYTES + (perf_counter() - started) * _COPIED_BYTES_PER_SECOND
        owned = {}
        for name, result in zip(names, results):  # noqa: B905 - `strict` is slow
            if type(result) is not np.ndarray:
                result = _owned_items(result)
            elif result.nbytes <= cheap or name in self._passed_through:
                result = result.copy()
            owned[name] = result
        return owned

    def run_tensors(
        self, feeds: Feeds, outputs: Iterable[str] | None, staging: Blocks | None = None
    ) -> dict[str, Any]:
        names, memory = self.signature.select(outputs), self.device.memory_info
        if memory.host_readable or not all(
            is_numeric_tensor(self.signature.outputs[name]) for name in names
        ):
            return {name: self._as_tensors(item) for name, item in self.run(feeds, names).items()}
        checked = self.reader.read(feeds)
        if staging is not None:
            checked = staging.stage(checked)
        try:
            fetched = self._run_values(names, checked, memory.place)
        except OrtkitError:
            raise
        except Exception as error:
            raise self.failure(error, _shapes(checked)) from error
        tensors = {}
        for name, value in zip(names, fetched, strict=True):
            buffer = Buffer.from_value(value, memory)
            if name in self._passed_through or self.options.capture_graph:
                # Not the caller's to keep: it is a feed, or where a captured graph may write.
                source = checked.get(name)
                source = source if isinstance(source, Buffer) else buffer
                buffer = self.provider.duplicate(self.device._id, source, self.stream)
            else:
                buffer = self.provider.adopt_output(self.device._id, buffer)
            tensors[name] = Tensor(self.device, buffer)
        return tensors

    def failure(self, error: Exception, shapes: Mapping[str, Shape]) -> OrtkitError:
        """The error to raise for a run that the runtime gave up on."""
        runtime.end_thread_if_exiting()
        try:
            self.signature.check_shared_dims(shapes)
        except OrtkitError as disagreement:
            return disagreement
        return RunError(f"The model failed {_as_clause(runtime.explain(error))}.")

    def wait_for_device(self) -> None:
        if not self.device.memory_info.host_readable:
            self.provider.synchronize(self.device._id, self.stream)

    def new_blocks(self) -> Blocks:
        return Blocks(self.provider, self.device._id, pinned=self.options.pinned)

    def _is_plain(self, feeds: Any) -> bool:
        """Whether the feeds can go to the runtime as they are. Most calls end here."""
        if type(feeds) is not dict or len(feeds) != self._input_count:
            return False
        dtypes = self._plain_dtypes
        for name, value in feeds.items():
            if (
                type(value) is not np.ndarray
                or value.dtype is not dtypes.get(name)
                or not value.flags.aligned
            ):
                return False
        return not (self._scalars and any(feeds[name].ndim for name in self._scalars))

    def _run_values(
        self,
        names: Sequence[str],
        checked: Mapping[str, Checked],
        place: Place,
        control: RunControl = None,
    ) -> list[NativeValue]:
        feeds = {}
        for name, value in checked.items():
            if isinstance(value, Buffer) and value.dtype.kind != "O":
                feeds[name] = value.value
            else:
                from ortkit.runtime import bridge

                plain = value.read() if isinstance(value, Buffer) else value
                feeds[name] = bridge.to_value(plain, self.signature.type_names[name])
        return self.native.run_values(names, feeds, place, control)

    def _as_tensors(self, result: Any) -> Any:
        """Arrays as Tensors: numbers on the device, and strings on the host."""
        if isinstance(result, list):
            return [self._as_tensors(item) for item in result]
        if not isinstance(result, np.ndarray):
            return result
        if result.dtype.kind == "O":
            return Tensor(self.device, Buffer.from_array(result))
        return Tensor(self.device, self.provider.import_host(self.device._id, result))


def _as_native(checked: Mapping[str, Checked]) -> dict[str, Any]:
    return {name: _native_feed(value) for name, value in checked.items()}


def _native_feed(value: Checked) -> Any:
    if not isinstance(value, Buffer):
        return value
    return value.storage if value.storage is not None and value.element.in_numpy else value.value


def _from_value(value: NativeValue) -> Any:
    if value.has_value() and value.is_tensor() and value.data_type() != "tensor(string)":
        return Buffer.from_value(value, HOST_MEMORY).read()
    from ortkit.runtime import bridge

    return bridge.from_value(value)


def _owned_items(result: Any) -> Any:
    """A sequence's arrays can be the very ones that were fed."""
    if isinstance(result, list):
        return [item.copy() if isinstance(item, np.ndarray) else item for item in result]
    return result


def _shapes(checked: Mapping[str, Checked]) -> dict[str, Shape]:
    return {name: value.shape for name, value in checked.items() if isinstance(value, Buffer)}


def _as_clause(message: str) -> str:
    return message if message.startswith("while ") else f"to run: {message}"
