"""Copies and waits on the command queue that all sessions of an adapter share.

The runtime's own calls for this reach only adapter 0 and numpy's dtypes. A small session that moves
bytes reaches every adapter, and its copies fall in order with the runs of all the others.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime

# Not by its public name, which `compat.install` may have given to the drop-in class.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ortkit.errors import ProviderError, TensorError
from ortkit.plugin import Buffer, explain_error
from ortkit_directml._identity import RUNTIME_NAME

MOST_BYTES = 2**32 - 4  # DirectML counts in 32 bits

# The operator that copies from one kind of memory to another. None of them runs a shader.
_ROUTES = {
    ("cpu", "dml"): "MemcpyFromHost",
    ("dml", "cpu"): "MemcpyToHost",
    ("dml", "dml"): "Identity",
}
_NOTHING = np.empty(0, np.uint8)
_LOG_FATAL_ONLY = 4

_queues: dict[int, Queue] = {}


class Queue:
    """One adapter's queue. Callers hold the provider's lock."""

    def __init__(self, device_id: int) -> None:
        self._session = _load(device_id)
        self._idle_binding = self._session.io_binding()

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Return when the copy is complete."""
        chosen = _ROUTES[_kind(source), _kind(target)]
        binding, shape = self._session.io_binding(), [source.nbytes]
        for route in _ROUTES.values():
            if route == chosen:
                binding.bind_input(f"{route}.in", _kind(source), 0, np.uint8, shape, source.address)
                binding.bind_output(route, _kind(target), 0, np.uint8, shape, target.address)
            else:
                binding.bind_cpu_input(f"{route}.in", _NOTHING)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise TensorError(
                f"DirectML could not copy {source.spec}: {explain_error(error)}."
            ) from error
        self.wait()

    def wait(self) -> None:
        self._idle_binding.synchronize_outputs()


def of(device_id: int) -> Queue:
    if device_id not in _queues:
        renew(device_id)
    return _queues[device_id]


def renew(device_id: int) -> None:
    """Make the queue's session the newest on its adapter.

    Every session takes its scratch memory from the newest one, and crashes once that is gone
    (microsoft/onnxruntime#22948). So the newest must be one that nobody can close.
    """
    older = _queues.get(device_id)
    if older is not None:
        older.wait()  # queued work may be using its scratch memory
    _queues[device_id] = Queue(device_id)
    if older is None and device_id == 0:
        # OrtValue.numpy() and update_inplace() fail until the runtime has made a value this way.
        onnxruntime.OrtValue.ortvalue_from_shape_and_type([1], np.uint8, "dml", 0)


def _kind(buffer: Buffer) -> str:
    return "cpu" if buffer.memory.host_readable else "dml"


def _load(device_id: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    options.log_severity_level = _LOG_FATAL_ONLY
    providers = [(RUNTIME_NAME, {"device_id": str(device_id)})]
    try:
        return InferenceSession(_model(), options, providers, enable_fallback=0)
    except Exception as error:
        raise ProviderError(
            f"DirectML cannot start on adapter {device_id}: {explain_error(error)}. It takes no "
            "software adapter: choose a GPU, or update its driver."
        ) from error


def _model() -> bytes:
    """An ONNX graph with one node per route, encoded here because onnx is slow to import."""
    any_bytes = _field(1, _field(1, 2) + _field(2, _field(1, b"")))  # TypeProto: uint8[?]
    graph = _field(2, b"copy")
    for route in _ROUTES.values():
        source, target = f"{route}.in".encode(), route.encode()
        graph += _field(1, _field(1, source) + _field(2, target) + _field(4, route.encode()))
        graph += _field(11, _field(1, source) + _field(2, any_bytes))
        graph += _field(12, _field(1, target) + _field(2, any_bytes))
    ir_version, opset = _field(1, 9), _field(8, _field(2, 17))
    return ir_version + opset + _field(7, graph)


def _field(number: int, value: int | bytes) -> bytes:
    """One field of a protobuf message."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
