"""The OpenVINO provider, on OpenVINO's own Python package. docs/openvino.md describes it.

Where that package is absent, the runtime's OpenVINO provider serves with the same options. Every
machine imports this module, so the rest is imported on first use.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortkit.plugin import (
    DeviceInfo,
    ModelInfo,
    Options,
    ProviderInfo,
    SessionConfig,
    TuningChoice,
    Unavailable,
    hookimpl,
)

if TYPE_CHECKING:
    from onnx import NodeProto

    from ortkit.shapes import Shapes

RUNTIME_NAME = "OpenVINOExecutionProvider"


def has_package() -> bool:
    """A folder named openvino on the path is no package, and has no origin."""
    spec = find_spec("openvino")
    return spec is not None and spec.origin is not None


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    # Its priority is below the CPU's, since it is slower on some models and loads them slowly.
    keys = ("cache_dir", "device_type", "load_config", "num_streams", "precision")
    return ProviderInfo(
        name="openvino",
        runtime_name="" if has_package() else RUNTIME_NAME,
        api_version=1,
        concurrency="session" if has_package() else "shared",  # a session has one request
        install_hint="Run: pip install openvino",
        option_keys=keys if has_package() else None,
    )


@hookimpl
def ortkit_probe() -> list[DeviceInfo] | Unavailable:
    from ortkit_openvino import in_runtime, sdk

    return sdk.probe() if has_package() else in_runtime.probe(RUNTIME_NAME)


@hookimpl
def ortkit_session_config(options: Options) -> SessionConfig:
    from ortkit_openvino import in_runtime
    from ortkit_openvino.settings import Settings

    settings = Settings.of(options)
    own = {} if has_package() else in_runtime.changes(options, settings)
    return SessionConfig.from_options(options, precision=settings.precision, int8="qdq", **own)


@hookimpl
def ortkit_supports(node: NodeProto, shapes: Shapes) -> bool:
    from ortkit_openvino.support import supports

    return supports(node, shapes)


@hookimpl
def ortkit_compile(
    options: Options, model: ModelInfo, cache_dir: Path
) -> Callable[[dict[str, Any]], Mapping[str, Any]]:
    from ortkit_openvino.running import Runner, compile_model
    from ortkit_openvino.settings import Settings

    return Runner(compile_model(model, Settings.of(options), cache_dir), model).run


@hookimpl
def ortkit_attach(session_options: Any, config: SessionConfig) -> None:
    from ortkit_openvino import in_runtime

    in_runtime.attach(RUNTIME_NAME, session_options, config)


@hookimpl
def ortkit_tuning_choices() -> list[TuningChoice]:
    from ortkit_openvino import sdk

    names = sdk.lower_precisions() if has_package() else ["BF16", "FP16"]
    return [
        TuningChoice({"provider_options": {"precision": name}}, lowers_precision=True)
        for name in names
    ]
