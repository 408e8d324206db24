"""Each provider's devices and tuning choices. They are found in a worker, as a probe may crash."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortkit.device import provider_of
from ortkit.device.selection import AUTO
from ortkit.engine import Engine, parts_of
from ortkit.errors import ProviderError
from ortkit.options import Options
from ortkit.plugin.records import TuningChoice, Unavailable
from ortkit.plugin.registry import Registry


@dataclass(frozen=True)
class DeviceKind:
    devices: Sequence[str]
    """Devices of one make. Only the first is searched alone."""
    choices: Sequence[TuningChoice]
    compiles: bool = False
    """Whether its provider's own SDK runs the graph, so that the runtime's settings do nothing."""


def providers_to_search(default: Options) -> dict[str, bool]:
    """Each provider, and whether the user named it."""
    listed = [default.provider] if isinstance(default.provider, str) else default.provider
    named = dict.fromkeys(default.devices or (name for name in listed if name != AUTO), True)
    if AUTO not in listed or default.devices:
        return named
    return dict.fromkeys(Registry({}).names(), False) | named


def is_installed(name: str) -> bool:
    return parts_of(Engine()).selector.is_installed(name)


def find_device_kinds(name: str, *, named: bool) -> list[DeviceKind]:
    engine = Engine()
    first = parts_of(engine).selector.named(name, hardware_only=not named)
    provider = provider_of(first)
    infos = [first.info] if ":" in name else provider.probe()
    if isinstance(infos, Unavailable):
        raise ProviderError(str(infos))
    kinds: dict[str, list[str]] = {}
    for info in infos:
        if info is first.info or not info.software:
            device = engine.device(f"{provider.name}:{info.device_id}")
            kinds.setdefault(info.name, []).append(device.name)
    ids = (engine.device(devices[0]).info.device_id for devices in kinds.values())
    return [
        DeviceKind(devices, provider.tuning_choices(device_id), provider.compiles)
        for devices, device_id in zip(kinds.values(), ids, strict=True)
    ]
