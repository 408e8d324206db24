"""Finding plugins, and loading each only when it is wanted."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, NamedTuple, TypeVar

from ortkit._util.text import describe_error, suggest
from ortkit.errors import OrtkitError, ProviderError
from ortkit.plugin.provider import Provider
from ortkit.runtime import short_name, unlocked_after_fork

ENTRY_POINT_GROUP = "ortkit.providers"

_Plugin = TypeVar("_Plugin")


class _Candidate(NamedTuple):
    load: Callable[[], object]
    origin: Callable[[], str]  # lazy, as reading a distribution's metadata is slow


class PluginGroup(Generic[_Plugin]):
    """The plugins of one entry-point group. A broken one is set aside, and harms no other."""

    def __init__(
        self, group: str, wrap: Callable[[str, object], _Plugin], in_process: Mapping[str, object]
    ) -> None:
        self._group = group
        self._wrap = wrap
        self._in_process = dict(in_process)
        self._loaded: dict[str, _Plugin | str] = {}
        self._lock = unlocked_after_fork(threading.RLock())

    @functools.cached_property
    def _candidates(self) -> dict[str, list[_Candidate]]:
        candidates: dict[str, list[_Candidate]] = {}
        for entry in entry_points(group=self._group):
            candidate = _Candidate(entry.load, functools.partial(_distribution, entry))
            candidates.setdefault(entry.name.lower(), []).append(candidate)
        for name, plugin in self._in_process.items():
            candidate = _Candidate(_constant(plugin), lambda: "Engine(providers=...)")
            candidates.setdefault(name.lower(), []).append(candidate)
        return candidates

    def names(self) -> list[str]:
        return sorted(self._candidates)

    def origin(self, name: str) -> str:
        return " and ".join(candidate.origin() for candidate in self._candidates[name])

    def get(self, name: str) -> _Plugin:
        """The plugin registered under `name`, or a ProviderError with why it was set aside."""
        with self._lock:
            if name not in self._loaded:
                self._loaded[name] = self._load(name)
        loaded = self._loaded[name]
        if isinstance(loaded, str):
            raise ProviderError(loaded)
        return loaded

    def load_all(self) -> tuple[dict[str, _Plugin], dict[str, str]]:
        """Every working plugin, and why the others were set aside, both by name."""
        working, set_aside = {}, {}
        for name in self.names():
            try:
                working[name] = self.get(name)
            except ProviderError as error:
                set_aside[name] = str(error)
        return working, set_aside

    def setting_aside(self, name: str, reason: str) -> str:
        return f"The plugin {name!r} from {self.origin(name)} was set aside. {reason}"

    def _load(self, name: str) -> _Plugin | str:
        candidate, *others = self._candidates[name]
        if others:
            return (
                f"Two plugins are named {name!r}: from {self.origin(name)}. Remove or rename one."
            )
        try:
            return self._wrap(name, candidate.load())
        except OrtkitError as error:
            return self.setting_aside(name, str(error))
        except (Exception, SystemExit) as error:
            return self.setting_aside(name, f"Loading it raised {describe_error(error)}.")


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
            if name in (runtime_name, short_name(runtime_name), provider.info.name.lower()):
                return provider.name
        return self.add_from_runtime(short_name(name))

    def add_from_runtime(self, name: str) -> str | None:
        """Register the runtime's provider of this short name, and return the name if it has one."""
        from ortkit.plugin import runtime_providers

        with self._lock:
            if name not in self._candidates and (found := runtime_providers.find().get(name)):
                self._without_plugin.add(name)
                self._candidates[name] = [_Candidate(found.plugin, found.origin)]
        return name if name in self._candidates else None


def _constant(plugin: object) -> Callable[[], object]:
    return lambda: plugin


def _distribution(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
