"""An OpenVINO provider for ortkit. Its tensors are in host memory, so the defaults serve."""

import json
import sys
from pathlib import Path

from ortkit.errors import OptionsError
from ortkit.plugin import ModelInfo, Options, ProviderInfo, SessionConfig, TuningChoice, hookimpl

_COMPILED = "context.onnx"
# For each value of the option `precision`: OpenVINO's name for it, and ortkit's.
_PRECISIONS = {
    "FP32": ("f32", "float32"),
    "ACCURACY": ("f32", "float32"),
    "FP16": ("f16", "float16"),
    "BF16": ("bf16", "bfloat16"),
}


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    return ProviderInfo(
        name="openvino",
        runtime_name="OpenVINOExecutionProvider",
        api_version=1,
        install_hint="Uninstall other onnxruntime wheels, then: pip install onnxruntime-openvino",
        option_keys=("cache_dir", "device_type", "load_config", "num_streams", "precision"),
    )


@hookimpl
def ortkit_session_config(options: Options, model: ModelInfo, cache_dir: Path) -> SessionConfig:
    # OpenVINO has threads of its own, which the runtime's setting does not reach.
    settings = {
        "device_type": "CPU",
        "num_of_threads": options.intra_threads,
        **options.provider_options,
    }
    device = str(settings["device_type"]).partition(".")[0]
    chosen = str(settings.pop("precision", "FP32" if device == "CPU" else "FP16")).upper()
    if chosen not in _PRECISIONS:
        raise OptionsError(f"precision must be one of {', '.join(_PRECISIONS)}, not {chosen!r}.")
    hint, precision = _PRECISIONS[chosen]
    # The runtime's own `precision` allows only float32 on a CPU.
    settings.setdefault("load_config", json.dumps({device: {"INFERENCE_PRECISION_HINT": hint}}))
    compiled, entries = cache_dir / _COMPILED, {}
    can_cache = "cache_dir" not in settings and (device != "CPU" or has_ir_reader())
    if can_cache and not compiled.exists() and not model.is_compiled:
        entries = {"ep.context_enable": "1", "ep.context_file_path": str(compiled)}
    return SessionConfig.from_options(
        options,
        provider_options=settings,
        entries=entries,
        precision=precision,
        optimization="none",  # OpenVINO optimises the graph itself
    )


@hookimpl
def ortkit_prepare_model(cache_dir: Path) -> Path | None:
    compiled = cache_dir / _COMPILED
    return compiled if compiled.exists() else None


@hookimpl
def ortkit_tuning_choices() -> list[TuningChoice]:
    return [
        TuningChoice({"provider_options": {"precision": name}}, lowers_precision=True)
        for name in ("BF16", "FP16")
    ]


def has_ir_reader() -> bool:
    """OpenVINO needs it to read back what it compiled for a CPU, and the Linux wheel lacks it."""
    import onnxruntime

    libraries = Path(onnxruntime.__file__).with_name("capi")
    return sys.platform != "linux" or any(libraries.glob("libopenvino_ir_frontend.so*"))
