"""`ortkit doctor`."""

from __future__ import annotations

import dataclasses
import platform
import sys
from typing import TYPE_CHECKING

import ortkit
from ortkit._util import telemetry
from ortkit.cli import failures, flags
from ortkit.cli.console import print_json, print_page
from ortkit.cli.providers import PLUGIN_TIMEOUT
from ortkit.report.blocks import Column, LabelledText, Page, Section, Table, Tone

if TYPE_CHECKING:
    from ortkit.tools.doctor.doctor import Diagnosis

_TONES: dict[str, Tone] = {"ok": "good", "note": "plain", "warning": "warning", "failed": "bad"}


def doctor(timeout: float = PLUGIN_TIMEOUT, as_json: bool = flags.JSON) -> int:
    """Check the installation, run a tiny model on each provider, and say how to repair faults."""
    from ortkit.tools.doctor.doctor import examine

    checks = examine(timeout, telemetry.INHERITED)
    healthy = all(check.status != "failed" for check in checks)
    environment = {
        "ortkit": ortkit.__version__,
        "python": platform.python_version(),
        "executable": sys.executable,
        "platform": platform.platform(),
    }
    if as_json:
        listed = [dataclasses.asdict(check) for check in checks]
        print_json({"schema": 1, "ok": healthy, "environment": environment, "checks": listed})
    else:
        print_page(_page(checks, environment))
    return failures.DONE if healthy else failures.CHECK_FAILED


def _page(checks: list[Diagnosis], environment: dict[str, str]) -> Page:
    versions = LabelledText(
        "ortkit", ["{ortkit} on Python {python}, {platform}".format(**environment)]
    )
    results = [
        LabelledText(each.status, [f"{each.name}: {each.detail}"], _TONES[each.status])
        for each in checks
    ]
    # Two findings often share one repair. A table's rows are never wrapped, so they can be pasted.
    repairs = dict.fromkeys(tuple(check.repair) for check in checks if check.repair)
    commands = Table([Column("To repair, run:")], [[line] for steps in repairs for line in steps])
    return Page([Section("", [versions]), Section("", results), Section("", [commands])])
