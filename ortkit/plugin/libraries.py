"""Library wheels: packages that bring an execution provider for the installed runtime to load."""

from __future__ import annotations

import importlib
import re
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ortkit import runtime
from ortkit._util.text import describe_error
from ortkit.errors import ProviderError

_PREFIX = "onnxruntime_"
_RUNTIME_NAME = re.compile(rb"""["'](\w+ExecutionProvider)["']""")

_lock = runtime.unlocked_after_fork(threading.RLock())
# A second registration, even one that fails, crashes the next session.
_refusals: dict[str, str | None] = {}
_versions: dict[str, object] = {}


def library_devices(module: str | ModuleType) -> list[Any]:
    """Register a library wheel with the runtime, once per process, and list its devices.

    A registration that the application has made is adopted.

    Args:
        module: The wheel's module or its name, such as "onnxruntime_qnn".

    Returns:
        The runtime's OrtEpDevices, for `session_options.add_provider_for_devices`.

    Raises:
        ProviderError: The wheel is not installed, or the runtime cannot load its library.
    """
    label = module if isinstance(module, str) else module.__name__
    try:
        wheel = importlib.import_module(module) if isinstance(module, str) else module
        path, names = str(wheel.get_library_path()), list(wheel.get_ep_names())
        version = [getattr(wheel, "__version__", None), Path(path).stat().st_size]
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == label:
            raise ProviderError(
                f"The package {label.replace('_', '-')} is not installed."
            ) from None
        raise ProviderError(
            f"{label} is not a working library wheel: {describe_error(error)}."
        ) from error

    def offered() -> list[Any]:
        return [device for device in runtime.load().get_ep_devices() if is_its_own(device)]

    def is_its_own(device: Any) -> bool:
        return device.ep_name in names or device.ep_metadata.get("library_path") == path

    with _lock:
        if path not in _refusals:
            # Some libraries take the name that they are registered under for their own.
            _refusals[path] = None if offered() else _register(names[0], path)
            _versions.update(dict.fromkeys(names, version))
    if refusal := _refusals[path]:
        raise ProviderError(f"ONNX Runtime cannot load the library of {label}: {refusal}.")
    return offered()


def library_version(runtime_name: str) -> object:
    """JSON values that change with the wheel that brought this provider, if one did."""
    return _versions.get(runtime_name)


def installed_wheels() -> dict[str, str]:
    """Each wheel's module, by the runtime's name for its provider.

    Their sources are read, because importing one can change the process's environment.
    """
    import importlib.util
    import pkgutil

    found: dict[str, str] = {}
    for module in [each.name for each in pkgutil.iter_modules() if each.name.startswith(_PREFIX)]:
        with suppress(ImportError, OSError, ValueError):
            spec = importlib.util.find_spec(module)
            source = Path(spec.origin).read_bytes() if spec and spec.origin else b""
            if b"get_ep_names" in source:
                names = [name.decode() for name in _RUNTIME_NAME.findall(source)]
                own = module.removeprefix(_PREFIX).removeprefix("ep_").replace("_", "")
                found |= dict.fromkeys(names or [own], module)
    return found


def _register(name: str, path: str) -> str | None:
    try:
        runtime.load().register_execution_provider_library(name, path)
    except Exception as error:
        return runtime.explain(error)
    return None
