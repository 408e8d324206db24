"""Each provider's devices and tuning choices. They are found in a worker, as a probe may crash."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortkit._util.workers import TaskFailed
from ortkit.device import provider_of
from ortkit.device.selection import AUTO
from ortkit.engine import Engine, parts_of
from ortkit.errors import ProviderError
from ortkit.options import Options
from ortkit.plugin.records import TuningChoice, Unavailable
from ortkit.plugin.registry import Registry


@dataclass(frozen=True)
class DeviceKind:
    devices: list[str]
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


def find_device_kinds(name: str, *, named: bool) -> list[DeviceKind]:
    """Raises TaskFailed. Its status is "absent" for a provider that nobody installed or named."""
    engine = Engine()
    selector = parts_of(engine).selector
    try:
        first = selector.named(name, hardware_only=not named)
    except ProviderError as error:
        status = "failed" if named or selector.is_installed(name) else "absent"
        raise TaskFailed(status, str(error)) from None
    provider = provider_of(first)
    infos = [first.info] if ":" in name else provider.probe()
    assert not isinstance(infos, Unavailable)
    kinds: dict[str, DeviceKind] = {}
    for info in infos:
        if info is first.info or not info.software:
            kind = DeviceKind([], provider.tuning_choices(info.device_id), provider.compiles)
            device = engine.device(f"{provider.name}:{info.device_id}")
            kinds.setdefault(info.name, kind).devices.append(device.name)
    return list(kinds.values())
