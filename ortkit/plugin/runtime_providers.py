"""The runtime's providers that have no plugin, each given a plain one when it is named."""

from __future__ import annotations

import importlib
from importlib import metadata
from typing import Any, NamedTuple

from ortkit import runtime
from ortkit.errors import ProviderError
from ortkit.plugin.hookspecs import hookimpl
from ortkit.plugin.libraries import installed_wheels, library_devices
from ortkit.plugin.records import API_VERSION, DeviceInfo, ProviderInfo, SessionConfig, Unavailable
from ortkit.runtime import CPU_RUNTIME_NAME, short_name


class Found(NamedTuple):
    runtime_name: str
    module: str | None = None
    """That of its library wheel."""

    def plugin(self) -> object:
        if self.module:
            wheel = importlib.import_module(self.module)
            # The name was read from the wheel's source, or guessed from its module's.
            names, wanted = wheel.get_ep_names(), short_name(self.runtime_name)
            return _Library(next((n for n in names if short_name(n) == wanted), names[0]), wheel)
        is_library = any(map(_is_from_library, _devices_of(self.runtime_name)))
        return _Library(self.runtime_name) if is_library else _BuiltIn(self.runtime_name)

    def origin(self) -> str:
        onnxruntime = runtime.load()
        if self.module is None:
            package = getattr(onnxruntime, "package_name", "") or "onnxruntime"
            return f"{package} {onnxruntime.__version__}"
        package = self.module.replace("_", "-")
        try:
            return f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            return self.module


def find() -> dict[str, Found]:
    """By short name: those built in, those that the application registered, and library wheels."""
    found = [Found(name) for name in runtime.load().get_available_providers()]
    found += [Found(name, module) for name, module in installed_wheels().items()]
    return {short_name(each.runtime_name): each for each in found}


def why_absent(name: str) -> str | None:
    """For a name that other builds of the runtime have."""
    for runtime_name in runtime.load().get_all_providers():
        if short_name(runtime_name) == short_name(name):
            return (
                f"The installed ONNX Runtime was built without {runtime_name}. "
                "Install a build or a library wheel that has it."
            )
    return None


class _BuiltIn:
    def __init__(self, runtime_name: str) -> None:
        self._runtime_name = runtime_name

    @hookimpl
    def ortkit_provider_info(self) -> ProviderInfo:
        return ProviderInfo(
            name=short_name(self._runtime_name),
            runtime_name=self._runtime_name,
            api_version=API_VERSION,
            concurrency="shared" if self._runtime_name == CPU_RUNTIME_NAME else "process",
        )


class _Library(_BuiltIn):
    def __init__(self, runtime_name: str, wheel: Any = None) -> None:
        super().__init__(runtime_name)
        self._wheel = wheel

    @hookimpl
    def ortkit_probe(self) -> list[DeviceInfo] | Unavailable:
        try:
            if self._wheel:
                library_devices(self._wheel)
        except ProviderError as error:
            return Unavailable(str(error), "Check that the wheel suits this runtime's version.")
        return [
            DeviceInfo(device_id=index, name=_describe(device.device))
            for index, device in enumerate(_devices_of(self._runtime_name))
        ]

    @hookimpl
    def ortkit_session_config(self, options: Any) -> SessionConfig:
        return SessionConfig.from_options(options)  # the default would add a device_id

    @hookimpl
    def ortkit_attach(self, session_options: Any, device_id: int, config: SessionConfig) -> None:
        as_text = {key: str(value) for key, value in config.provider_options.items()}
        device = _devices_of(self._runtime_name)[device_id]
        session_options.add_provider_for_devices([device], as_text)


def _devices_of(runtime_name: str) -> list[Any]:
    return [each for each in runtime.load().get_ep_devices() if each.ep_name == runtime_name]


def _is_from_library(device: Any) -> bool:
    return "library_path" in device.ep_metadata


def _describe(hardware: Any) -> str:
    return hardware.metadata.get("Description") or f"{hardware.vendor} {hardware.type.name}".strip()
