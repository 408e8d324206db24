"""`ortkit doctor`."""

from __future__ import annotations

import dataclasses
import platform
import sys
from typing import TYPE_CHECKING

import ortkit
from ortkit.cli import INHERITED_TELEMETRY_SWITCH, failures, flags
from ortkit.cli.console import Page, print_json
from ortkit.cli.providers import DEFAULT_PATIENCE, Patience

if TYPE_CHECKING:
    from ortkit.tools.doctor.doctor import Check

_STYLES = {"ok": "green", "note": "bold", "warning": "bold yellow", "failed": "bold red"}


def doctor(timeout: Patience = DEFAULT_PATIENCE, as_json: flags.Json = False) -> int:
    """Check the installation, run a tiny model on each provider, and say how to repair faults."""
    from ortkit.tools.doctor.doctor import examine

    flags.check_timeout(timeout)
    checks = examine(timeout, INHERITED_TELEMETRY_SWITCH)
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
        _print_checks(checks, environment)
    return failures.DONE if healthy else failures.CHECK_FAILED


def _print_checks(checks: list[Check], environment: dict[str, str]) -> None:
    page = Page()
    page.field("ortkit", ["{ortkit} on Python {python}, {platform}".format(**environment)])
    page.gap()
    for check in checks:
        page.field(check.status, [f"{check.name}: {check.detail}"], _STYLES[check.status])
    # Two findings often share one repair. A table's rows are never wrapped, so they can be pasted.
    if repairs := dict.fromkeys(tuple(check.repair) for check in checks if check.repair):
        page.gap()
        page.table(["To repair, run:"], [], [[command] for steps in repairs for command in steps])
    page.print()
