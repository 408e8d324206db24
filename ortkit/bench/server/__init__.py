"""The `server` scenario. It is an ordinary extension, and uses nothing that another could not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkit.plugin import hookimpl

if TYPE_CHECKING:
    from ortkit.bench.scenarios import Scenario


@hookimpl
def ortkit_scenarios() -> list[Scenario]:
    # Any application may load this module to look for other hooks, and should not pay for these.
    from ortkit.bench.scenarios import Scenario
    from ortkit.bench.server.scenario import run_server

    return [Scenario("server", run_server, serves=True)]
