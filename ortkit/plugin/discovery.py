"""Finding plugins, and loading each only when it is wanted."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, NamedTuple, TypeVar

from ortkit._util.text import describe_error
from ortkit.errors import OrtkitError, ProviderError
from ortkit.runtime import unlocked_after_fork

ENTRY_POINT_GROUP = "ortkit.providers"

_Plugin = TypeVar("_Plugin")


class Candidate(NamedTuple):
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
    def _candidates(self) -> dict[str, list[Candidate]]:
        candidates: dict[str, list[Candidate]] = {}
        # Two packages may list one module, as when a plugin has since become part of another.
        entries = {(e.name.lower(), e.value): e for e in entry_points(group=self._group)}
        for entry in entries.values():
            candidate = Candidate(entry.load, functools.partial(_distribution, entry))
            candidates.setdefault(entry.name.lower(), []).append(candidate)
        for name, plugin in self._in_process.items():
            candidate = Candidate(_constant(plugin), lambda: "Engine(providers=...)")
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


def _constant(plugin: object) -> Callable[[], object]:
    return lambda: plugin


def _distribution(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
