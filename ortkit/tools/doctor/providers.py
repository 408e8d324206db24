"""Each installed provider plugin, as a child process finds it."""

from dataclasses import dataclass
from typing import Any, Literal

from ortkit.plugin.discovery import Registry
from ortkit.tools.doctor.isolation import Outcome, run_tasks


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


def survey(timeout: float, *, run_model: bool = False) -> list[ProviderReport]:
    """A report on each plugin. Under `run_model`, one is ready only if it gets a model right."""
    registry = Registry({})
    names = registry.names()
    outcomes = run_tasks([("try" if run_model else "describe", name) for name in names], timeout)
    return [
        _report(name, registry.origin(name), outcome)
        for name, outcome in zip(names, outcomes, strict=True)
    ]


def _report(name: str, distribution: str, outcome: Outcome) -> ProviderReport:
    facts = outcome.facts
    unavailable = facts.get("unavailable")
    return ProviderReport(
        name=name,
        distribution=distribution,
        status="broken" if outcome.failure else "unavailable" if unavailable else "ready",
        reason=outcome.failure or unavailable,
        runtime_name=facts.get("runtime_name"),
        devices=facts.get("devices", []),
        abilities=facts.get("abilities", {}),
    )
