"""`ortkit providers`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ortkit.cli import failures, flags
from ortkit.cli.console import print_json, print_page
from ortkit.report.blocks import LabelledText, Page, Section

if TYPE_CHECKING:
    from ortkit.tools.doctor.providers import ProviderReport

PLUGIN_TIMEOUT = flags.timeout_option("When a plugin counts as hung. Default: 30.", default=30)


def providers(timeout: float = PLUGIN_TIMEOUT, as_json: bool = flags.JSON) -> int:
    """List each provider with its devices and abilities, or why it cannot run."""
    from ortkit.tools.doctor.providers import probe_others, probe_providers

    reports = probe_providers(timeout)
    reports += probe_others(reports, timeout)
    if as_json:
        print_json({"schema": 1, "providers": [dataclasses.asdict(r) for r in reports]})
    else:
        none = Section("", [LabelledText("Providers", ["None is installed. Reinstall ortkit."])])
        print_page(Page(list(map(_section, reports)) or [none]))
    return failures.DONE


def _section(report: ProviderReport) -> Section:
    origin = report.distribution + ("" if report.has_plugin else ", with no plugin")
    facts = [
        LabelledText("Provider", [f"{report.name}, from {origin}: {report.status}"]),
        LabelledText("Why", [report.reason] if report.reason else []),
        LabelledText("Devices", list(map(_describe, report.devices))),
    ]
    for label, wanted in (("Has", True), ("Lacks", False)):
        if names := [name for name, has in report.abilities.items() if has == wanted]:
            facts.append(LabelledText(label, [", ".join(names)]))
    return Section(report.name, facts)


def _describe(device: dict[str, object]) -> str:
    text = f"{device['name']}: {device['description'] or 'no description'}"
    return f'{text} (emulated, so "auto" passes it over)' if device["software"] else text
