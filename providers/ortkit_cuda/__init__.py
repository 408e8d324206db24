"""The CUDA provider. docs/cuda.md describes it.

The runtime orders no streams, so two rules do: wait for other people's work before touching
memory that they can see, and return only when our own is complete. Memory that only ortkit has seen
therefore needs no wait.

Every machine imports this module, so the rest of the package is imported on first use.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ortkit.plugin import (
    Buffer,
    DeviceInfo,
    MemoryInfo,
    Options,
    ProviderInfo,
    SessionConfig,
    TensorSpec,
    TuningChoice,
    Unavailable,
    hookimpl,
    to_capsule,
)
from ortkit_cuda import settings

if TYPE_CHECKING:
    from ortkit_cuda.gpu import Gpu

_RUNTIME_NAME = "CUDAExecutionProvider"
_CONSUMER_ORDERS_ITSELF = -1  # as a DLPack stream

_graph_ids = itertools.count(1)
_gpus: dict[int, Gpu] = {}


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    return ProviderInfo(
        name="cuda",
        runtime_name=_RUNTIME_NAME,
        api_version=1,
        priority=100,
        install_hint='Run: pip install "onnxruntime-gpu[cuda,cudnn]" cuda-bindings',
        option_keys=settings.OPTION_KEYS,
    )


@hookimpl
def ortkit_probe() -> list[DeviceInfo] | Unavailable:
    import onnxruntime

    from ortkit_cuda.probe import probe, wrong_wheel

    if _RUNTIME_NAME not in onnxruntime.get_available_providers():
        return wrong_wheel(getattr(onnxruntime, "package_name", "") or "onnxruntime")
    return probe(getattr(onnxruntime, "cuda_version", ""), onnxruntime.__version__)


@hookimpl
def ortkit_memory_info(device_id: int, pinned: bool) -> MemoryInfo:
    return settings.memory_info(device_id, pinned)


@hookimpl
def ortkit_session_config(device_id: int, options: Options) -> SessionConfig:
    gpu = _gpu(device_id)
    gpu.releases.collect(wait=True)  # a load waits for the device anyway, and may need the room
    return settings.session_config(gpu, options)


@hookimpl
def ortkit_binding_config(options: Options) -> dict[str, str]:
    return {settings.GRAPH_ID: str(next(_graph_ids))} if options.capture_graph else {}


@hookimpl
def ortkit_tuning_choices() -> list[TuningChoice]:
    return [
        *[TuningChoice({"capture_graph": "all"})] * settings.captures_safely(),
        TuningChoice({"pinned": True}),
        TuningChoice({"provider_options": {"prefer_nhwc": True}}),
        TuningChoice({"provider_options": {"cudnn_conv_algo_search": "HEURISTIC"}}),
        TuningChoice({"provider_options": {"cudnn_conv1d_pad_to_nc1d": True}}),
        TuningChoice({"arena_extend": "exact"}),
    ]


@hookimpl
def ortkit_allocate(device_id: int, spec: TensorSpec, pinned: bool) -> Buffer:
    return _gpu(device_id).allocate(spec, pinned)


@hookimpl
def ortkit_import_dlpack(
    device_id: int, source: object, copy: bool | None, stream: int | None
) -> Buffer | None:
    from ortkit_cuda import imports

    return imports.from_producer(_gpu(device_id), source, copy, stream)


@hookimpl
def ortkit_import_pointer(
    device_id: int, address: int, spec: TensorSpec, owner: object, kind: str | None
) -> Buffer | None:
    from ortkit_cuda import imports

    return imports.from_pointer(_gpu(device_id), address, spec, owner) if kind is None else None


@hookimpl
def ortkit_export_dlpack(buffer: Buffer, stream: int | None, versioned: bool) -> object:
    gpu = _gpu(buffer.memory.device_id)
    if stream != _CONSUMER_ORDERS_ITSELF:
        gpu.wait_for([buffer], None)
    return to_capsule(gpu.lend(buffer), versioned)


@hookimpl
def ortkit_copy(source: Buffer, target: Buffer, stream: int | None) -> None:
    on_device = source if target.memory.host_readable else target
    gpu = _gpu(on_device.memory.device_id)
    gpu.wait_for([source, target], stream)
    gpu.copy(source, target)


@hookimpl
def ortkit_wait_for(device_id: int, buffers: Sequence[Buffer], stream: int | None) -> None:
    _gpu(device_id).wait_for(buffers, stream)


@hookimpl
def ortkit_synchronize(device_id: int, stream: int | None) -> None:
    _gpu(device_id).synchronize(stream)


def _gpu(device_id: int) -> Gpu:
    if device_id not in _gpus:
        from ortkit_cuda.gpu import Gpu

        memory, pinned = (settings.memory_info(device_id, each) for each in (False, True))
        _gpus.setdefault(device_id, Gpu(memory, pinned))
    return _gpus[device_id]
