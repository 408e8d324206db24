"""Registry: the providers that one engine knows, by name."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ortkit._util.text import suggest
from ortkit.errors import ProviderError
from ortkit.plugin.discovery import ENTRY_POINT_GROUP, Candidate, PluginGroup
from ortkit.plugin.provider import Provider
from ortkit.runtime import short_name


class Registry(PluginGroup[Provider]):
    """The providers of one engine. Those of the runtime that have no plugin join it when named."""

    def __init__(self, in_process: Mapping[str, object]) -> None:
        super().__init__(ENTRY_POINT_GROUP, functools.partial(Provider, registry=self), in_process)
        self._without_plugin: set[str] = set()
        self._lenders_loading: set[str] = set()

    def names(self) -> list[str]:
        return [name for name in super().names() if name not in self._without_plugin]

    def lender(self, name: str) -> Provider:
        """The plugin that another one, which is being loaded, names in `memory_from`."""
        if name not in self.names():
            advice = suggest(name, self.names())
            raise ProviderError(f"Its memory_from is {name!r}, which is not installed. {advice}")
        if name in self._lenders_loading:
            raise ProviderError("Its memory_from leads back to itself.")
        self._lenders_loading.add(name)
        try:
            return self.get(name)
        finally:
            self._lenders_loading.remove(name)

    def ranked(self) -> tuple[list[Provider], dict[str, str]]:
        """Every working provider, highest priority first; and why the others were set aside."""
        providers, set_aside = self.load_all()
        return sorted(providers.values(), key=lambda provider: -provider.info.priority), set_aside

    def resolve(self, name: str) -> str | None:
        """The registered name for a lower-case name, which may be the runtime's own."""
        if name in self._candidates:
            return name
        for provider in self.ranked()[0]:
            runtime_name = provider.info.runtime_name.lower()
            if name and name in (
                runtime_name,
                short_name(runtime_name),
                provider.info.name.lower(),
            ):
                return provider.name
        return self.add_from_runtime(short_name(name))

    def add_from_runtime(self, name: str) -> str | None:
        """Register the runtime's provider of this short name, and return the name if it has one."""
        from ortkit.plugin import runtime_providers

        with self._lock:
            if name not in self._candidates and (found := runtime_providers.find().get(name)):
                self._without_plugin.add(name)
                self._candidates[name] = [Candidate(found.plugin, found.origin)]
        return name if name in self._candidates else None
