"""The TensorRT provider, on the CUDA provider's memory. docs/providers.md describes it.

Every machine imports this module, so the probe is imported on first use.
"""

from pathlib import Path

from ortkit.plugin import (
    ModelInfo,
    Options,
    ProviderInfo,
    SessionConfig,
    TuningChoice,
    Unavailable,
    hookimpl,
)
from ortkit_tensorrt import settings

_RUNTIME_NAME = "TensorrtExecutionProvider"


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    # Its priority is below the CPU's, as building an engine can take minutes.
    return ProviderInfo(
        name="tensorrt",
        runtime_name=_RUNTIME_NAME,
        api_version=1,
        concurrency="session",  # a session has one execution context
        install_hint="It needs onnxruntime-gpu and TensorRT 10. `ortkit doctor` says more.",
        option_keys=settings.OPTION_KEYS,
        memory_from="cuda",
    )


@hookimpl
def ortkit_probe() -> Unavailable | None:
    """None selects the devices of the CUDA provider."""
    import onnxruntime

    if _RUNTIME_NAME not in onnxruntime.get_available_providers():
        return Unavailable(
            "The installed ONNX Runtime was built without TensorRT",
            "Replace it with onnxruntime-gpu, and install TensorRT 10.",
        )
    from ortkit_tensorrt.libraries import preload

    return preload(getattr(onnxruntime, "cuda_version", ""))


@hookimpl
def ortkit_session_config(
    device_id: int, options: Options, model: ModelInfo, cache_dir: Path
) -> SessionConfig:
    return settings.session_config(device_id, options, model, cache_dir)


@hookimpl
def ortkit_tuning_choices() -> list[TuningChoice]:
    return [
        TuningChoice({"provider_options": {"trt_fp16_enable": True}}, lowers_precision=True),
        TuningChoice({"pinned": True}),
    ]
