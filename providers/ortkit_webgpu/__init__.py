"""The WebGPU provider, on the runtime's plugin library onnxruntime-ep-webgpu.

Its memory is WGPUBuffer handles, which the host cannot read and DLPack cannot describe.
"""

import itertools
from typing import Any

from ortkit.plugin import (
    Buffer,
    DeviceInfo,
    MemoryInfo,
    ModelInfo,
    Options,
    ProviderInfo,
    SessionConfig,
    TensorSpec,
    TuningChoice,
    Unavailable,
    hookimpl,
)
from ortkit_webgpu import _adapter, _faults, _library, _memory

# Left out: keys that take a raw pointer or select a second context, whose buffers the shared
# allocator cannot reach, and graph capture, which `capture_graph` turns on safely.
_OPTION_KEYS = (
    *_adapter.OPTION_KEYS,
    "enableInt64",
    "forceCpuNodeNames",
    "kvCacheQuantizationBits",
    "multiRotaryCacheConcatOffset",
    "preferredLayout",
)
_GRAPH_ID = "gpu_graph_id"
_NO_GRAPH = "-1"

_graph_ids = itertools.count(1)


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    return ProviderInfo(
        name="webgpu",
        runtime_name=_library.RUNTIME_NAME,
        api_version=1,
        priority=20,
        concurrency="process",
        install_hint="Run: pip install onnxruntime-ep-webgpu",
        option_keys=_OPTION_KEYS,
        named_operators=("If",),
    )


@hookimpl
def ortkit_probe() -> list[DeviceInfo] | Unavailable:
    device = _library.find_device()
    if isinstance(device, Unavailable):
        return device
    # The library picks the adapter itself, so there is one device however many GPUs there are.
    if _library.is_software(device):
        return [DeviceInfo(name="software adapter", software=True)]
    return [DeviceInfo(name=_library.describe(device))]


@hookimpl
def ortkit_memory_info(pinned: bool) -> MemoryInfo | None:
    return None if pinned else _library.memory()


@hookimpl
def ortkit_session_config(options: Options) -> SessionConfig | None:
    if not options.capture_graph:
        return None
    return SessionConfig.from_options(
        options,
        honours=["capture_graph"],
        provider_options={**options.provider_options, "enableGraphCapture": 1},
        run_entries={_GRAPH_ID: _NO_GRAPH},
        mem_pattern=False,
        # The library turns enableInt64 on for a capture. A caller who sets it accepts the loss.
        capture_cuts_int64=_as_text(options.provider_options.get("enableInt64", 0)) != "1",
    )


@hookimpl
def ortkit_binding_config(options: Options) -> dict[str, str]:
    return {_GRAPH_ID: str(next(_graph_ids))} if options.capture_graph else {}


@hookimpl
def ortkit_attach(session_options: Any, config: SessionConfig, model: ModelInfo) -> None:
    options = {key: _as_text(value) for key, value in config.provider_options.items()}
    _adapter.start(options)
    _library.attach(session_options, _faults.avoid(model, options, session_options))


@hookimpl
def ortkit_tuning_choices() -> list[TuningChoice]:
    # Left out: the keys of the adapter, which the first session fixes for the whole process.
    return [
        TuningChoice({"provider_options": {"preferredLayout": "NCHW"}}),
        TuningChoice({"capture_graph": "all"}),
        # This moves int64 to its shaders, which compute on the low 32 bits.
        TuningChoice(
            {"provider_options": {"enableInt64": True}}, lowers_precision=True, cuts_integers=True
        ),
    ]


@hookimpl
def ortkit_allocate(spec: TensorSpec) -> Buffer:
    return _memory.allocate(spec)


@hookimpl
def ortkit_import_pointer(
    address: int, spec: TensorSpec, owner: object, kind: str | None
) -> Buffer | None:
    return _memory.borrow(address, spec, owner) if kind is None else None


@hookimpl
def ortkit_copy(source: Buffer, target: Buffer) -> None:
    _memory.copy(source, target)


@hookimpl
def ortkit_synchronize() -> None:
    _memory.wait()


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)
