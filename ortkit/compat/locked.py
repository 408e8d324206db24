"""The runtime's session, taking turns on the providers that two threads must not enter at once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial, wraps
from typing import Any

from ortkit import runtime
from ortkit.engine import Engine, parts_of
from ortkit.runtime import CPU_RUNTIME_NAME, NO_LOCK, DeviceLock

_Bare: Any = runtime.session_class()


class LockedSession(_Bare):  # type: ignore[misc]
    """`providers` is None or a list of (name, options) here."""

    _locks: Sequence[DeviceLock] = ()

    def __init__(self, model: Any, settings: Any, providers: Any, **keywords: Any) -> None:
        # The runtime does not say which providers are on the settings.
        names = runtime.load().get_available_providers() if settings.has_providers() else []
        locks = _locks_of([*names, *dict(providers or ())])
        _holding(locks, partial(super().__init__, model, settings, providers, **keywords))
        self._locks = _locks_of(self.get_providers())

    def set_providers(self, providers: Any) -> None:
        # After an attempt that failed, the runtime gives None for the providers.
        locks = _locks_of([*(self.get_providers() or ()), *dict(providers or ())])
        _holding(locks, partial(super().set_providers, providers))
        self._locks = _locks_of(self.get_providers())


def _in_turn(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def method(self: LockedSession, *arguments: Any, **keywords: Any) -> Any:
        if locks := self._locks:
            return _holding(locks, partial(run, self, *arguments, **keywords))
        return run(self, *arguments, **keywords)

    return method


for _name in ("run", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector"):
    setattr(LockedSession, _name, _in_turn(getattr(_Bare, _name)))


def _locks_of(runtime_names: Collection[str]) -> list[DeviceLock]:
    """The very locks that ortkit's own sessions on these providers hold."""
    if set(runtime_names) <= {CPU_RUNTIME_NAME}:
        return []
    plugins = parts_of(Engine()).registry.ranked()[0]
    locks = {each.info.runtime_name: each.process_lock for each in plugins}
    named = (locks.get(name, NO_LOCK) for name in sorted(set(runtime_names)))
    return [lock for lock in named if lock is not NO_LOCK]


def _holding(locks: Sequence[DeviceLock], call: Callable[[], Any]) -> Any:
    if not locks:
        return call()
    with locks[0]:  # not in an ExitStack, where Ctrl-C could leave it held
        return _holding(locks[1:], call)
