"""What plugins add beside devices. Nothing is looked for until somebody asks."""

from __future__ import annotations

import threading
from typing import Any, Generic, NamedTuple, TypeVar

from ortkit.errors import OrtkitError, ProviderError
from ortkit.plugin.discovery import PluginGroup
from ortkit.plugin.hooks import Hooks
from ortkit.plugin.registry import Registry
from ortkit.runtime import unlocked_after_fork

ENTRY_POINT_GROUP = "ortkit.extensions"

_Item = TypeVar("_Item")


class Contributions(NamedTuple, Generic[_Item]):
    """Every plugin's answer to one hook."""

    items: list[tuple[str, _Item]]
    """Each with the plugin that gave it, in words."""
    set_aside: dict[str, str]
    """By name, why a plugin could not answer."""


class Extensions:
    """The extensions of one engine. Its providers may implement the same hooks."""

    def __init__(self, providers: Registry) -> None:
        self._providers = providers
        self._extensions = PluginGroup(ENTRY_POINT_GROUP, _checked_hooks, {})
        self._collected: dict[str, Contributions[Any]] = {}
        self._lock = unlocked_after_fork(threading.RLock())

    def collect(self, hook: str, record: type[_Item]) -> Contributions[_Item]:
        """Call `hook`, which lists `record`s, once on each plugin."""
        with self._lock:
            if hook not in self._collected:
                self._collected[hook] = self._collect(hook, record)
            return self._collected[hook]

    def _collect(self, hook: str, record: type[_Item]) -> Contributions[_Item]:
        extensions, broken_extensions = self._extensions.load_all()
        providers, broken_providers = self._providers.load_all()
        found: Contributions[_Item] = Contributions([], {**broken_providers, **broken_extensions})
        plugins: list[tuple[PluginGroup[Any], str, Hooks]] = [
            *((self._extensions, name, hooks) for name, hooks in extensions.items()),
            *((self._providers, name, provider.hooks) for name, provider in providers.items()),
        ]
        asked = set()  # one module may be in both groups
        for group, name, hooks in plugins:
            if hook in hooks and id(hooks.plugin) not in asked:
                asked.add(id(hooks.plugin))
                origin = f"the plugin {name!r} from {group.origin(name)}"
                try:
                    found.items.extend((origin, item) for item in hooks.listed(hook, record))
                except OrtkitError as error:
                    found.set_aside[name] = group.setting_aside(name, str(error))
        return found


def _checked_hooks(name: str, plugin: object) -> Hooks:
    hooks = Hooks(name, plugin, role="extension")
    if not hooks:
        raise ProviderError("It implements no hook. Check that its entry point names the module.")
    return hooks
