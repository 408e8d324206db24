"""`ortkit providers`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

from ortkit.cli import failures, flags
from ortkit.cli.console import Page, print_json

if TYPE_CHECKING:
    from ortkit.tools.doctor.providers import ProviderReport

DEFAULT_PATIENCE = 30
Patience = Annotated[
    float,
    flags.option(
        "--timeout", "SECONDS", f"When a plugin counts as hung. Default: {DEFAULT_PATIENCE}."
    ),
]


def providers(timeout: Patience = DEFAULT_PATIENCE, as_json: flags.Json = False) -> int:
    """List each provider with its devices and abilities, or why it cannot run."""
    from ortkit.tools.doctor.providers import survey

    flags.check_timeout(timeout)
    reports = survey(timeout)
    if as_json:
        print_json({"schema": 1, "providers": [dataclasses.asdict(r) for r in reports]})
    else:
        _print_reports(reports)
    return failures.DONE


def _print_reports(reports: list[ProviderReport]) -> None:
    page = Page()
    if not reports:
        page.field("Providers", ["None is installed. Reinstall ortkit."])
    for report in reports:
        page.gap()
        page.field("Provider", [f"{report.name}, from {report.distribution}: {report.status}"])
        page.field("Why", filter(None, [report.reason]))
        page.field("Devices", map(_describe, report.devices))
        for label, wanted in (("Has", True), ("Lacks", False)):
            names = [name for name, has in report.abilities.items() if has == wanted]
            page.field(label, filter(None, [", ".join(names)]))
    page.print()


def _describe(device: dict[str, object]) -> str:
    text = f"{device['name']}: {device['description'] or 'no description'}"
    return f'{text} (emulated, so "auto" passes it over)' if device["software"] else text
