"""The hooks that a plugin may implement. Only the first is required, and only of a provider.

An implementation names just the arguments that it needs, without defaults. One that returns a
value may return None to get the default behaviour instead.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import MemoryInfo, TensorSpec
from ortkit.options import Options
from ortkit.plugin.model_info import ModelInfo
from ortkit.plugin.records import DeviceInfo, ProviderInfo, SessionConfig, TuningChoice, Unavailable

if TYPE_CHECKING:
    from onnx import NodeProto

    from ortkit.shapes import Operator, Shapes

PROJECT = "ortkit"
hookimpl = pluggy.HookimplMarker(PROJECT)
"""The decorator that marks a plugin's function as a hook."""
_hookspec = pluggy.HookspecMarker(PROJECT)(firstresult=True)


@_hookspec
def ortkit_provider_info() -> ProviderInfo | None:
    """Say what this provider is."""


@_hookspec
def ortkit_probe() -> Sequence[DeviceInfo] | Unavailable | None:
    """List the devices, or say why there are none.

    Default: one device, if the runtime was built with this provider.
    """


@_hookspec
def ortkit_memory_info(device_id: int, pinned: bool) -> MemoryInfo | None:
    """Describe a device's memory, or its page-locked host memory.

    Default: plain host memory, and no pinned memory.
    """


@_hookspec
def ortkit_session_config(
    device_id: int, options: Options, model: ModelInfo, cache_dir: Path
) -> SessionConfig | None:
    """Turn options into the runtime's settings. Thread counts arrive already resolved.

    Default: `SessionConfig.from_options(options)`.
    """


@_hookspec
def ortkit_compile(
    device_id: int, options: Options, model: ModelInfo, cache_dir: Path
) -> Callable[[dict[str, Any]], Mapping[str, Any]] | None:
    """Compile a graph with the provider's own SDK, and return the function that runs it.

    That function takes read-only arrays by input name, and returns every output by name.
    A provider that gives no `runtime_name` must have this hook. No other is asked.
    """


@_hookspec
def ortkit_supports(device_id: int, node: NodeProto, shapes: Shapes) -> bool | None:
    """Say whether `ortkit_compile` takes this node. The rest go to the chain, then to the CPU.

    `shapes` has the shape and dtype of each value in the graph. Default: it takes every node.
    """


@_hookspec
def ortkit_prepare_model(
    device_id: int, options: Options, model: ModelInfo, cache_dir: Path
) -> str | os.PathLike[str] | None:
    """Give a file to load in the model's place, such as a compiled one in `cache_dir`.

    It must have the model's inputs and outputs. Default: the model itself.
    """


@_hookspec
def ortkit_attach(
    session_options: Any, device_id: int, config: SessionConfig, model: ModelInfo, cache_dir: Path
) -> None:
    """Add the provider to an onnxruntime.SessionOptions, as plugin libraries need.

    Default: the runtime is asked for it by `runtime_name`.
    """


@_hookspec
def ortkit_after_load(device_id: int) -> None:
    """React to an attempt to load a model, whether it worked or not.

    Under `concurrency="process"`, no run comes between the two. Default: nothing.
    """


@_hookspec
def ortkit_binding_config(device_id: int, options: Options) -> Mapping[str, str] | None:
    """Give the run options of one new Binding, such as the id of its captured graph.

    Default: none.
    """


@_hookspec
def ortkit_tuning_choices(device_id: int) -> Sequence[TuningChoice] | None:
    """List this provider's own settings that are worth searching, the most promising first.

    Default: none. Threads, pools, batching, the host's arena and the graph are searched anyway.
    """


@_hookspec
def ortkit_allocate(device_id: int, spec: TensorSpec, pinned: bool) -> Buffer | None:
    """Allocate uninitialised memory.

    Default: `Buffer.allocate(spec, memory)`.
    """


@_hookspec
def ortkit_import_host(device_id: int, array: Array) -> Buffer | None:
    """Bring in a C-contiguous, aligned array in native byte order.

    Default: borrowed if the host can read the device's memory, and otherwise uploaded.
    """


@_hookspec
def ortkit_import_dlpack(
    device_id: int, source: object, copy: bool | None, stream: int | None
) -> Buffer | None:
    """Bring in a DLPack producer or capsule, for use on `stream`.

    Default: as `ortkit_import_host` for memory on the host; any other is refused.
    """


@_hookspec
def ortkit_import_pointer(
    device_id: int, address: int, spec: TensorSpec, owner: object, kind: str | None
) -> Buffer | None:
    """Borrow memory, keeping `owner` alive. `kind` tells apart the provider's sorts of handle.

    Default: a host pointer if the host can read the device's memory, and otherwise refused.
    """


@_hookspec
def ortkit_adopt_output(device_id: int, buffer: Buffer) -> Buffer | None:
    """Make an output that a session allocated on the device fit to keep and to feed to others.

    Default: it is kept as it is.
    """


@_hookspec
def ortkit_export_host(buffer: Buffer, out: Array) -> None:
    """Fill a C-contiguous array of the buffer's shape and dtype, and return when it is full.

    Default: `ortkit_copy`.
    """


@_hookspec
def ortkit_export_dlpack(buffer: Buffer, stream: int | None, versioned: bool) -> object:
    """Make a capsule whose contents are ready for use on the consumer's `stream`.

    Default: `to_capsule(buffer, versioned)`, after `ortkit_synchronize`.
    """


@_hookspec
def ortkit_copy(source: Buffer, target: Buffer, stream: int | None) -> None:
    """Copy between buffers of one shape and dtype, at least one of them on a device.

    Return when the copy is complete. Default: the runtime's `copy_tensors`.
    """


@_hookspec
def ortkit_synchronize(device_id: int, stream: int | None) -> None:
    """Wait for the work queued on the device.

    Default: nothing, as the runtime waits at the end of each run.
    """


@_hookspec
def ortkit_wait_for(device_id: int, buffers: Sequence[Buffer], stream: int | None) -> None:
    """Wait only for the work that may still use these buffers. See `Buffer.shared`.

    If a run can return before its work is done, wait for that too. Default: `ortkit_synchronize`.
    """


# These may also come from an extension: a plugin in the entry-point group "ortkit.extensions".


@_hookspec
def ortkit_operators() -> Sequence[Operator] | None:
    """List custom operators. It is called once per engine, if needed."""


@_hookspec
def ortkit_scenarios() -> Sequence[Any] | None:
    """List benchmark scenarios, each an `ortkit.bench.scenarios.Scenario`."""
