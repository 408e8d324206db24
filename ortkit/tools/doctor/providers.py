"""Each installed provider plugin, as a worker process finds it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ortkit.plugin.discovery import Registry
from ortkit.tools.doctor.tasks import probe_provider, run_tasks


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


def probe_providers(timeout: float, *, run_model: bool = False) -> list[ProviderReport]:
    """A report on each plugin. Under `run_model`, one is ready only if it gets a model right."""
    registry = Registry({})
    names = registry.names()
    tasks = [partial(probe_provider, name, run_model=run_model) for name in names]
    return list(map(_report, names, map(registry.origin, names), run_tasks(tasks, timeout)))


def _report(name: str, distribution: str, facts: dict[str, Any]) -> ProviderReport:
    failure, unavailable = facts["failure"], facts.get("unavailable")
    return ProviderReport(
        name=name,
        distribution=distribution,
        status="broken" if failure else "unavailable" if unavailable else "ready",
        reason=failure or unavailable,
        runtime_name=facts.get("runtime_name"),
        devices=facts.get("devices", []),
        abilities=facts.get("abilities", {}),
    )
