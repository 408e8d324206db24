"""Each installed provider, as a worker process finds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ortkit.plugin.registry import Registry
from ortkit.runtime import short_name
from ortkit.tools.doctor.tasks import list_runtime_providers, probe_provider, run_tasks


@dataclass(frozen=True)
class ProviderReport:
    name: str
    distribution: str
    status: Literal["ready", "unavailable", "broken"]
    reason: str | None
    """Why it is not ready."""
    runtime_name: str | None
    devices: list[dict[str, Any]]
    abilities: dict[str, bool]
    has_plugin: bool
    memory_from: str | None


def probe_providers(timeout: float, *, run_model: bool = False) -> list[ProviderReport]:
    """A report on each plugin. Under `run_model`, one is ready only if it gets a model right."""
    registry = Registry({})
    origins = {name: registry.origin(name) for name in registry.names()}
    return _probe(origins, timeout, run_model=run_model, has_plugin=True)


def probe_others(
    plugins: Sequence[ProviderReport], timeout: float, *, run_model: bool = False
) -> list[ProviderReport]:
    """The same for each of the runtime's providers that none of `plugins` covers."""
    (listing,) = run_tasks([list_runtime_providers], timeout)
    origins = dict(sorted(listing.get("origins", {}).items()))
    for plugin in plugins:
        origins.pop(plugin.name, None)
        origins.pop(short_name(plugin.runtime_name or ""), None)
    return _probe(origins, timeout, run_model=run_model, has_plugin=False)


def _probe(
    origins: Mapping[str, str], timeout: float, *, run_model: bool, has_plugin: bool
) -> list[ProviderReport]:
    found = run_tasks(
        [partial(probe_provider, name, run_model=run_model) for name in origins], timeout
    )
    return list(map(partial(_report, has_plugin=has_plugin), origins, origins.values(), found))


def _report(
    name: str, distribution: str, facts: dict[str, Any], *, has_plugin: bool
) -> ProviderReport:
    failure, unavailable = facts["failure"], facts.get("unavailable")
    return ProviderReport(
        name=name,
        distribution=distribution,
        status="broken" if failure else "unavailable" if unavailable else "ready",
        reason=failure or unavailable,
        runtime_name=facts.get("runtime_name"),
        devices=facts.get("devices", []),
        abilities=facts.get("abilities", {}),
        has_plugin=has_plugin,
        memory_from=facts.get("memory_from"),
    )
