"""The runtime's own OpenVINO provider, from onnxruntime-openvino or onnxruntime-ep-openvino."""

import json
from importlib.metadata import distributions
from typing import Any

from ortkit.errors import ProviderError
from ortkit.plugin import (
    DeviceInfo,
    Options,
    SessionConfig,
    Unavailable,
    library_devices,
)
from ortkit_openvino.settings import Settings

_LIBRARY_WHEEL = "onnxruntime_ep_openvino"


def probe(name: str) -> list[DeviceInfo] | Unavailable:
    import onnxruntime

    if any(distributions(name=_LIBRARY_WHEEL)):
        try:
            if not library_devices(_LIBRARY_WHEEL):
                return Unavailable("onnxruntime-ep-openvino finds no device on this machine")
        except ProviderError as error:
            return Unavailable(str(error), broken=True)
    if name not in onnxruntime.get_available_providers():
        return Unavailable("The package openvino is not installed")
    return [DeviceInfo(name="ONNX Runtime's OpenVINO provider")]


def changes(options: Options, settings: Settings) -> dict[str, Any]:
    """Fields of SessionConfig. The runtime's own `precision` allows only float32 on a CPU."""
    given = {key: value for key, value in options.provider_options.items() if key != "precision"}
    properties = json.dumps({settings.device.partition(".")[0]: settings.properties})
    return {
        "provider_options": given | {"device_type": settings.device, "load_config": properties},
        "optimization": "none",  # OpenVINO optimises the graph itself
    }


def attach(name: str, session_options: Any, config: SessionConfig) -> None:
    import onnxruntime

    as_text = {key: str(value) for key, value in config.provider_options.items()}
    devices = [
        each
        for each in onnxruntime.get_ep_devices()
        if each.ep_name == name and "library_path" in each.ep_metadata
    ]
    if not devices:
        session_options.add_provider(name, as_text)
        return
    kind = as_text.pop("device_type").partition(".")[0]
    if not (matching := [each for each in devices if each.device.type.name == kind]):
        raise ProviderError(f"OpenVINO has no device_type {kind!r} here. Choose another.")
    session_options.add_provider_for_devices(matching[:1], as_text)
