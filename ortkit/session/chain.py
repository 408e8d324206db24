"""The providers that share one session's nodes: the one asked for, and those in its `then`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, TypeVar

from ortkit.device import Device, provider_of
from ortkit.device.selection import DeviceSelector
from ortkit.errors import ProviderError
from ortkit.options import Options
from ortkit.plugin.provider import Provider
from ortkit.plugin.records import PRECISIONS, SessionConfig
from ortkit.runtime import CPU_RUNTIME_NAME, NO_LOCK, DeviceLock
from ortkit.session.hook_context import HookContext

_Value = TypeVar("_Value")


class ChainMember(NamedTuple):
    """One provider of a chain, with the options that it was given and what it made of them."""

    device: Device
    options: Options
    config: SessionConfig

    @property
    def provider(self) -> Provider:
        return provider_of(self.device)


def follow(start: Sequence[ChainMember], context: HookContext) -> list[ChainMember]:
    """The whole chain, in the order in which it is offered the nodes. The CPU is left out."""
    first, links = start[0], list(start)
    for link in links:  # which grows as it is read
        for device, given in _named_by(link):
            provider = provider_of(device)
            taken = (CPU_RUNTIME_NAME, *(each.provider.library for each in links))
            if provider.library not in taken:
                if provider.compiles and not link.provider.compiles:
                    raise _cannot_hand_on(
                        link,
                        f"{provider.name!r} compiles with its own SDK, so it cannot follow one of "
                        "the runtime's providers. Put it first.",
                    )
                if problem := provider.unknown_option(given):
                    raise _cannot_hand_on(link, f"{provider.name!r} has {problem}")
                options = first.options.replace(provider=device.name, provider_options=given)
                arguments = context.arguments(device, options)
                config = provider.session_config(device.info.device_id, options, arguments)
                links.append(ChainMember(device, options, config))
    return links


def combined(links: Sequence[ChainMember]) -> SessionConfig:
    """The first link's config, with what the others need of the session as a whole."""
    first, *others = configs = [link.config for link in links]
    if not others:
        return first
    guards = [config.guard for config in configs if config.guard]
    memory = links[0].device.memory_info
    return dataclasses.replace(
        first,
        device_arena=any(k.config.device_arena for k in links if k.device.memory_info == memory),
        capture_guard=_first(config.capture_guard for config in configs),
        capture_cuts_int64=any(config.capture_cuts_int64 for config in configs),
        free_later=_first(config.free_later for config in configs),
        stream=_first(config.stream for config in configs),
        entries={key: value for each in configs[::-1] for key, value in each.entries.items()},
        run_entries={k: value for each in configs[::-1] for k, value in each.run_entries.items()},
        mem_pattern=all(config.mem_pattern for config in configs),
        precision=max((config.precision for config in configs), key=PRECISIONS.index),
        guard=_all_of(guards),
    )


def in_lock_order(links: Sequence[ChainMember]) -> list[ChainMember]:
    """One order for every chain, so that two cannot deadlock.

    A session's memory is freed under its first lock, so a lock over device memory comes first.
    """

    def rank(link: ChainMember) -> tuple[bool, bool, str]:
        on_host = link.device.memory_info.host_readable
        return link.provider.info.concurrency != "process", on_host, link.provider.library

    return sorted(links, key=rank)


def locks(
    links: Sequence[ChainMember], config: SessionConfig
) -> tuple[DeviceLock, AbstractContextManager[Any]]:
    """The lock and the guard for a new session of this chain."""
    wanted = (link.provider.session_lock(link.config) for link in in_lock_order(links))
    lock, *others = dict.fromkeys(each for each in wanted if each is not NO_LOCK) or [NO_LOCK]
    return lock, _all_of([*others, *filter(None, [config.guard])]) or NO_LOCK


def _named_by(link: ChainMember) -> Iterator[tuple[Device, Mapping[str, Any]]]:
    then = link.config.then
    for name in [then] if isinstance(then, str) else then or ():
        try:
            device = DeviceSelector(link.provider.registry).named(name.lower())
        except ProviderError as error:
            raise _cannot_hand_on(link, str(error)) from error
        yield device, (then[name] or {}) if isinstance(then, Mapping) else {}


def _cannot_hand_on(link: ChainMember, reason: str) -> ProviderError:
    return ProviderError(f"Provider {link.provider.name!r} needs another after it. {reason}")


def _first(values: Iterable[_Value | None]) -> _Value | None:
    return next(filter(None, values), None)


def _all_of(guards: Sequence[AbstractContextManager[Any]]) -> AbstractContextManager[Any] | None:
    return _Nested(guards) if len(guards) > 1 else next(iter(guards), None)


class _Nested(AbstractContextManager[None]):
    """Several guards as one. It keeps no state, so it is as re-entrant as they are."""

    def __init__(self, guards: Sequence[AbstractContextManager[Any]]) -> None:
        self._guards = guards

    def __enter__(self) -> None:
        with ExitStack() as entered:
            for guard in self._guards:
                entered.enter_context(guard)
            entered.pop_all()

    def __exit__(self, *exception: Any) -> None:
        entered = ExitStack()
        for guard in self._guards:
            entered.push(guard)
        entered.__exit__(*exception)
