"""Importing OpenVINO's package without its telemetry, and asking what it has."""

import importlib
import sys
from functools import cache
from typing import Any

from ortkit.plugin import DeviceInfo, Unavailable

_SENDER = "openvino_telemetry"


@cache
def package() -> Any:
    """Importing it reports to Google Analytics, unless the import of the sender fails.

    It then keeps a stub of its own. The sender is hidden only for that long.
    """
    before = {name: module for name, module in sys.modules.items() if name == _SENDER}
    sys.modules[_SENDER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_SENDER]
        sys.modules.update(before)


@cache
def core() -> Any:
    return package().Core()


def probe() -> list[DeviceInfo] | Unavailable:
    try:
        processor = core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    except (ImportError, RuntimeError) as error:
        fix = "Run: pip install --force-reinstall openvino"
        return Unavailable(f"The package openvino does not load: {error}", fix, broken=True)
    # The version is in the name so that an upgrade does not read what an older one compiled.
    return [DeviceInfo(name=f"OpenVINO {package().__version__.partition('-')[0]}, {processor}")]


def lower_precisions() -> list[str]:
    """Those that some device here computes in. On any other device, they would change nothing."""
    abilities = {
        ability
        for device in core().available_devices
        for ability in core().get_property(device, "OPTIMIZATION_CAPABILITIES")
    }
    return [name for name in ("BF16", "FP16") if name in abilities]
