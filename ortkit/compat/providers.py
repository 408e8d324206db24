"""The drop-in class's providers: reading their argument, starting them, and their locks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ortkit import runtime
from ortkit._util.text import warn_caller
from ortkit.device import Device
from ortkit.device.selection import DeviceSelector
from ortkit.engine import Engine, parts_of
from ortkit.errors import OptionsError, ProviderError
from ortkit.runtime import CPU_RUNTIME_NAME, NO_LOCK, DeviceLock
from ortkit.session.plan import LoadPlan

Listed = dict[str, dict[Any, Any]]
"""Each provider's options by its name in the runtime, in order of preference."""


def read_arguments(providers: Any, provider_options: Any) -> Listed:
    """The runtime answers a form that it does not expect by running on the CPU, so all are read."""
    if isinstance(providers, Mapping):
        providers = list(providers.items())
    elif isinstance(providers, set | frozenset):
        available = runtime.load().get_available_providers()
        providers = [name for name in available if name in providers] + sorted(
            providers.difference(available)
        )
    elif isinstance(providers, str) or _is_pair(providers):
        providers = [providers]
    if isinstance(provider_options, Mapping):
        provider_options = [provider_options]
    given: Iterator[Any] = iter(provider_options or ())
    listed: Listed = {}
    for entry in () if providers is None else providers:
        name, own = entry if _is_pair(entry) else (entry, None)
        options = dict(next(given, ()) or ()) | dict(own or ())
        if name is not None:
            listed.setdefault(str(name), options)
    return listed


def _is_pair(entry: Any) -> bool:
    return (
        isinstance(entry, tuple | list)
        and len(entry) == 2
        and isinstance(entry[0], str)
        and isinstance(entry[1], Mapping | None)
    )


def start(
    listed: Listed, open_with: Callable[[list[Any] | None], list[str]], required: Sequence[str] = ()
) -> None:
    """Open a session on the listed providers, less those that fail, and warn if the first did.

    `open_with` takes the runtime's `providers` argument, and returns the providers that started.
    One of `required` must start, or by default one of those listed.
    """
    available = runtime.load().get_available_providers()
    left = {name: options for name, options in listed.items() if name in available}
    started = [] if listed else open_with(None)
    reasons: dict[str, str] = {}
    while left and not started:
        try:
            started = open_with(list(left.items()))
        except RuntimeError as error:  # a fault of the model is of another class
            failing = _failing(left)
            if not failing:
                raise
            reasons |= dict.fromkeys(failing, runtime.explain(error))
            left = {name: options for name, options in left.items() if name not in failing}
    if wanted := required or list(listed):
        _check(wanted, started, reasons)


def load_on_first(
    selector: DeviceSelector, wanted: str | Sequence[str], load: Callable[[Device], LoadPlan]
) -> LoadPlan:
    """Load on each of an Options' providers until one succeeds, and warn of those that failed.

    If all fail, the first one's error is raised as it was, since callers catch the runtime's own.
    """
    errors: dict[str, Exception] = {}

    def attempt(device: Device, _: object) -> LoadPlan:
        try:
            return load(device)
        except OptionsError:
            raise
        except Exception as error:
            errors[device.name] = error
            raise ProviderError(runtime.explain(error)) from error

    try:
        plan = selector.first_that_works(wanted, attempt)
    except ProviderError as none_works:
        first = next(iter(errors.values()), none_works)
        raise first from first.__cause__
    for name, error in errors.items():
        problem = f"Provider {name!r} cannot load the model, so {plan.device.name!r} is used"
        warn_caller(f"{problem}. It said: {runtime.explain(error)}.")
    return plan


def locks_of(runtime_names: Collection[str]) -> list[DeviceLock]:
    """The very locks that ortkit's own sessions on these providers hold."""
    if set(runtime_names) <= {CPU_RUNTIME_NAME}:
        return []
    plugins = parts_of(Engine()).registry.ranked()[0]
    locks = {each.info.runtime_name: each.process_lock for each in plugins}
    named = (locks.get(name, NO_LOCK) for name in sorted(set(runtime_names)))
    return [lock for lock in named if lock is not NO_LOCK]


def holding(locks: Sequence[DeviceLock], call: Callable[[], Any]) -> Any:
    if not locks:
        return call()
    with locks[0]:  # not in an ExitStack, where Ctrl-C could leave it held
        return holding(locks[1:], call)


def _failing(listed: Listed) -> list[str]:
    """Those that fail on an empty model too, or else the first, which was offered the nodes."""
    devices = [name for name in listed if name != CPU_RUNTIME_NAME]
    failing = []
    for name in devices:
        try:
            runtime.values.open_empty_model([(name, listed[name])])
        except RuntimeError:
            failing.append(name)
    return failing or devices[:1]


def _check(listed: Sequence[str], started: list[str], reasons: Mapping[str, str]) -> None:
    first = listed[0]
    if first in started:
        return
    problem = f"ONNX Runtime could not start {first}"
    reason = f" It said: {reasons[first]}." if first in reasons else ""
    fallback = next((name for name in listed if name in started), None)
    if fallback is None:
        advice = reason or " `ortkit doctor` says why."
        raise ProviderError(f"{problem}, and would have run on the CPU.{advice}")
    warn_caller(f"{problem}, so {fallback} is used.{reason}")
