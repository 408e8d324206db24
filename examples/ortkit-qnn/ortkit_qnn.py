"""A provider for Qualcomm's NPU, from a library wheel. It keeps each graph that it compiles."""

from pathlib import Path
from typing import Any

from ortkit.errors import ProviderError
from ortkit.plugin import (
    DeviceInfo,
    ModelInfo,
    Options,
    ProviderInfo,
    SessionConfig,
    Unavailable,
    hookimpl,
    library_devices,
)

_WHEEL = "onnxruntime_qnn"
_COMPILED = "context.onnx"


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    return ProviderInfo(
        name="qnn",
        runtime_name="QNNExecutionProvider",
        api_version=1,
        concurrency="process",
        install_hint="Run: pip install onnxruntime-qnn",
        static_shapes=True,
    )


@hookimpl
def ortkit_probe() -> list[DeviceInfo] | Unavailable:
    try:
        kinds = [device.device.type.name for device in library_devices(_WHEEL)]
    except ProviderError as error:
        return Unavailable(str(error))
    # The library offers an x86 CPU as a simulator of the NPU.
    return [
        DeviceInfo(
            device_id=index,
            name="NPU" if kind == "NPU" else "NPU simulator",
            software=kind != "NPU",
        )
        for index, kind in enumerate(kinds)
        if kind != "GPU"
    ]


@hookimpl
def ortkit_session_config(options: Options, model: ModelInfo, cache_dir: Path) -> SessionConfig:
    import onnxruntime_qnn

    compiled = cache_dir / _COMPILED
    # With these, the load also saves what it compiles, as an EPContext file.
    saving = {"ep.context_enable": "1", "ep.context_file_path": str(compiled)}
    given = {k: int(v) if isinstance(v, bool) else v for k, v in options.provider_options.items()}
    backend = (
        {} if "backend_type" in given else {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    )
    return SessionConfig.from_options(
        options,
        # With that on, it mixes up an input and its int8 form where a graph reads both.
        provider_options={"offload_graph_io_quantization": 0} | backend | given,
        entries={} if compiled.exists() or model.is_compiled else saving,
        precision="float16",  # the NPU has no float32
        int8="qdq",
    )


@hookimpl
def ortkit_prepare_model(cache_dir: Path) -> Path | None:
    compiled = cache_dir / _COMPILED
    return compiled if compiled.exists() else None


@hookimpl
def ortkit_attach(session_options: Any, device_id: int, config: SessionConfig) -> None:
    as_text = {key: str(value) for key, value in config.provider_options.items()}
    session_options.add_provider_for_devices([library_devices(_WHEEL)[device_id]], as_text)
