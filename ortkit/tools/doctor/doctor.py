"""The checks of `ortkit doctor`, each with its repair."""

import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, Literal

from ortkit._util.machine import cpu_quota, memory_limit, usable_cores
from ortkit._util.text import format_bytes
from ortkit.plugin.discovery import ENTRY_POINT_GROUP
from ortkit.tools.doctor import providers, wheels
from ortkit.tools.doctor.providers import ProviderReport


@dataclass(frozen=True)
class Diagnosis:
    name: str
    status: Literal["ok", "note", "warning", "failed"]
    detail: str
    repair: list[str] = field(default_factory=list)
    """Commands to run, in order."""


def examine(timeout: float, telemetry_switch: str | None) -> list[Diagnosis]:
    """`telemetry_switch` is ORT_DISABLE_TELEMETRY as the user has it."""
    installed = wheels.installed_wheels()
    (loaded,) = providers.run_tasks([providers.load_runtime], timeout)
    checks = [_check_wheels(installed), _check_runtime(loaded, installed)]
    if "reason" not in loaded:  # or else every provider would only repeat it
        plugins = providers.probe_providers(timeout, run_model=True)
        checks += _check_providers(plugins, loaded["built_with"])
        others = providers.probe_others(plugins, timeout, run_model=True)
        checks += [_check_provider(report, ()) for report in others]
    return [*checks, _check_limits(), _check_telemetry(telemetry_switch)]


def _check_wheels(installed: Sequence[wheels.Wheel]) -> Diagnosis:
    location, used = wheels.package_location(), wheels.in_use(installed)
    if not installed:
        detail = f"No wheel owns {location}." if location else "No ONNX Runtime wheel is installed."
        return Diagnosis("wheels", "note", detail)
    if not used:
        detail = f"{location} is imported in place of {installed[0]}. Rename or remove it."
        return Diagnosis("wheels", "warning", detail)
    if len(used) > 1:
        detail = f"{' and '.join(map(str, used))} overwrite each other's files. Keep only one."
    elif damaged := used[0].damaged:
        detail = (
            f"{used[0]} is half removed or overwritten: {len(damaged)} of its files are missing "
            f"or changed, such as {damaged[0]}."
        )
    else:
        return Diagnosis("wheels", "ok", f"{used[0]} is complete, and nothing clashes with it.")
    return Diagnosis("wheels", "failed", detail, wheels.reinstall_commands(used))


def _check_runtime(loaded: dict[str, Any], installed: Sequence[wheels.Wheel]) -> Diagnosis:
    if "reason" not in loaded:
        return Diagnosis("runtime", "ok", f"ONNX Runtime {loaded['version']} loads.")
    used = wheels.in_use(installed)
    if installed and not used:
        return Diagnosis(
            "runtime", "failed", f"{wheels.package_location()} is not a working runtime."
        )
    return Diagnosis("runtime", "failed", loaded["reason"], wheels.reinstall_commands(used))


def _check_providers(
    reports: Sequence[ProviderReport], built_with: Collection[str]
) -> list[Diagnosis]:
    checks = [_check_provider(report, built_with) for report in reports]
    if not any(report.status == "ready" for report in reports):
        detail = "No provider can run." if reports else "None is installed. Reinstall ortkit."
        checks.append(Diagnosis("providers", "failed", detail))
    return checks


def _check_provider(report: ProviderReport, built_with: Collection[str]) -> Diagnosis:
    name = f"provider {report.name}"
    if report.status == "ready":
        devices = ", ".join(_label(device) for device in report.devices)
        return Diagnosis(name, "ok", f"A tiny model gave the right answer on {devices}.")
    if not report.has_plugin:
        # It was tried with no provider_options, and only a plugin would know which it needs.
        reason = (report.reason or "").rstrip(".")
        return Diagnosis(name, "note", f"It has no plugin, and with default options: {reason}.")
    if report.status == "unavailable":
        # Whoever installed a runtime that was built with this provider meant to use it, unless it
        # only came along with the one whose memory it uses.
        wanted = report.runtime_name in built_with and not report.memory_from
        return Diagnosis(name, "warning" if wanted else "note", report.reason or "")
    detail = report.reason or ""
    if report.distribution not in detail:
        detail = f"{detail.rstrip('.')}. It comes from {report.distribution}."
    return Diagnosis(name, "failed", detail, _removal(report.name))


def _removal(provider: str) -> list[str]:
    """The command that removes a third party's plugin. Empty if several share its name."""
    entries = [e for e in entry_points(group=ENTRY_POINT_GROUP) if e.name.lower() == provider]
    owner = entries[0].dist if len(entries) == 1 else None
    if owner is None or owner.name == "ortkit":
        return []
    return [wheels.pip_command("uninstall", owner.name)]


def _label(device: dict[str, object]) -> str:
    name, description = device["name"], device["description"]
    return f"{name} ({description})" if description not in ("", name) else str(name)


def _check_limits() -> Diagnosis:
    quota, memory = cpu_quota(), memory_limit()
    detail = (
        f"Usable cores: {usable_cores()}, of {os.cpu_count()} logical CPUs. "
        f"CPU quota: {'none' if quota is None else f'{quota:g} cores'}. "
        f"Memory limit: {'none' if memory is None else format_bytes(memory)}."
    )
    if quota is not None and quota < 1:
        advice = "Even one thread will be throttled. Raise the quota to a whole core."
        return Diagnosis("limits", "warning", f"{detail} {advice}")
    return Diagnosis("limits", "ok", detail)


def _check_telemetry(switch: str | None) -> Diagnosis:
    if switch not in (None, "1"):
        detail = (
            f"ORT_DISABLE_TELEMETRY is {switch!r}, so ortkit leaves ONNX Runtime's telemetry on. "
            "To stop it, set the variable to 1."
        )
        return Diagnosis("telemetry", "note", detail)
    if sys.platform == "win32":
        detail = (
            "ortkit disables ONNX Runtime's telemetry in programs that import ortkit first. Other "
            "programs may send it: most builds for Windows ignore ORT_DISABLE_TELEMETRY, and need "
            "a call of onnxruntime.disable_telemetry_events()."
        )
    elif switch is None:
        detail = (
            "ONNX Runtime's telemetry is off in programs that import ortkit before the runtime. "
            "ORT_DISABLE_TELEMETRY is not set, so other programs may send it. Set that to 1."
        )
    else:
        return Diagnosis(
            "telemetry", "ok", "ONNX Runtime's telemetry is off: ORT_DISABLE_TELEMETRY=1."
        )
    return Diagnosis("telemetry", "note", detail)
