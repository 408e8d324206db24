"""From `provider="auto"`, a name or a list to the device that will be used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from ortkit import runtime
from ortkit._util.log import log_info
from ortkit._util.text import suggest, warn_caller
from ortkit.device.device import Device
from ortkit.errors import ModelError, ProviderError
from ortkit.plugin.records import DeviceInfo, Unavailable
from ortkit.plugin.registry import Registry

_Result = TypeVar("_Result")


AUTO = "auto"
_CPU_PRIORITY = 10  # "auto" tries no provider below it, even for a model that the CPU refuses
_TYPO_SIMILARITY = 0.75


class SlowerError(ProviderError):
    """A provider can run the model, but a later one in the caller's list would be faster."""


class DeviceSelector:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._devices: dict[str, Device] = {}

    def first_that_works(
        self, wanted: str | Sequence[str], use: Callable[[Device, dict[str, str]], _Result]
    ) -> _Result:
        """Call `use` with each device in turn, and with why those before it were passed over.

        A single name has no fallback: its ProviderError is raised as it is. "auto" warns of each
        provider that it passes over, unless this machine simply has no such device.
        """
        runtime.load()
        if isinstance(wanted, str) and is_named(wanted):
            return use(self.named(wanted), {})
        passed_over: dict[str, str] = {}
        surprises: list[str] = []
        refusal: ModelError | None = None
        for name, is_automatic in self._candidates(wanted, passed_over, surprises):
            try:
                device = self.named(name, hardware_only=is_automatic)
                result = use(device, passed_over)
            except ProviderError as error:
                passed_over[name] = str(error)
                if isinstance(error, SlowerError) or (is_automatic and not self._is_absent(name)):
                    surprises.append(name)
            except ModelError as error:  # such as a file that only a later provider can read
                if is_automatic:
                    raise
                passed_over[name], refusal = str(error), error
            else:
                _warn_of(surprises, passed_over, device)
                return result
            log_info(__name__, "Passed over provider %s: %s", name, passed_over[name])
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in passed_over.items())
        if refusal and len(set(passed_over.values())) == 1:
            raise refusal
        if refusal:
            raise ModelError(f"No provider can load the model.{reasons}") from refusal
        raise ProviderError(f"No provider can run.{reasons or ' None is installed.'}")

    def named(self, text: str, hardware_only: bool = False) -> Device:
        """The device for "name" or "name:id"."""
        name, colon, number = text.partition(":")
        registered = self._registry.resolve(name)
        if registered is None:
            from ortkit.plugin import runtime_providers

            advice = runtime_providers.why_absent(name) or suggest(
                name, [*self._registry.names(), *runtime_providers.find()]
            )
            raise ProviderError(f"There is no provider {name!r}. {advice}")
        if colon and not (number.isascii() and number.isdigit()):
            raise ProviderError(f"{text!r} must end in a device number, as in '{name}:0'.")
        provider = self._registry.get(registered)
        devices = provider.probe()
        if isinstance(devices, Unavailable):
            raise ProviderError(f"Provider {registered!r} cannot run. {devices}")
        matching = [info for info in devices if not colon or info.device_id == int(number)]
        if not matching:
            ids = ", ".join(str(info.device_id) for info in devices)
            raise ProviderError(f"Provider {registered!r} has no device {number}. It has {ids}.")
        info = _preferred(matching)
        if hardware_only and info.software:
            raise ProviderError(f"Provider {registered!r} has only a software adapter.")
        is_default = info.device_id == 0 and info is _preferred(devices)
        label = registered if is_default else f"{registered}:{info.device_id}"
        if label not in self._devices:
            self._devices[label] = Device(provider, info, label)
        return self._devices[label]

    def is_installed(self, name: str) -> bool:
        """Whether the runtime has this plugin's provider. True of a broken plugin too."""
        try:
            provider = self._registry.get(name)
            found = provider.probe()  # registers a provider that is a library
        except ProviderError:
            return True
        if provider.compiles:
            return not isinstance(found, Unavailable) or found.broken
        return provider.info.runtime_name in runtime.load().get_available_providers()

    def allows_cpu(self, wanted: str | Sequence[str]) -> bool:
        """Whether the CPU is among the providers that the caller would accept."""
        for text in [wanted] if isinstance(wanted, str) else wanted:
            if text == AUTO:
                return True
            with suppress(ProviderError):
                name = self._registry.resolve(text.partition(":")[0])
                if name and self._registry.get(name).info.runtime_name == runtime.CPU_RUNTIME_NAME:
                    return True
        return False

    def _is_absent(self, name: str) -> bool:
        """Whether a provider has no hardware here, as opposed to hardware that it cannot use."""
        try:
            found = self._registry.get(name).probe()
        except ProviderError:
            return False
        return not found.broken if isinstance(found, Unavailable) else _preferred(found).software

    def _candidates(
        self, wanted: str | Sequence[str], passed_over: dict[str, str], surprises: list[str]
    ) -> Iterator[tuple[str, bool]]:
        names = [wanted] if isinstance(wanted, str) else wanted
        for name in names:
            self._refuse_typo(name)
        for name in names:
            if name == AUTO:
                providers, set_aside = self._registry.ranked()
                passed_over.update(set_aside)
                surprises += set_aside
                yield from ((p.name, True) for p in providers if p.info.priority >= _CPU_PRIORITY)
            else:
                yield name, False

    def _refuse_typo(self, text: str) -> None:
        """A list may name a plugin that is not installed, but a near miss is surely a slip."""
        name = text.partition(":")[0]
        if name != AUTO and self._registry.resolve(name) is None:
            import difflib

            from ortkit.plugin.runtime_providers import find, why_absent

            known = [*self._registry.names(), *find()]
            if not why_absent(name) and difflib.get_close_matches(name, known, 1, _TYPO_SIMILARITY):
                self.named(name)


def _warn_of(names: Sequence[str], reasons: dict[str, str], used: Device) -> None:
    for name in names:
        warn_caller(
            f"{used.name!r} is used in place of {name!r}. {reasons[name]}\n"
            f"To choose {used.name!r} without this warning, name it as the provider."
        )


def _preferred(devices: Sequence[DeviceInfo]) -> DeviceInfo:
    """The first that the provider lists, with real hardware before software."""
    return min(devices, key=lambda info: info.software)


def is_named(wanted: str | Sequence[str]) -> bool:
    """Whether the caller asked for one provider and no other."""
    return isinstance(wanted, str) and wanted != AUTO
