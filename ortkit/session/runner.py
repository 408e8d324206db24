"""Runner: the one interface through which sessions, pools and tools run a model."""

from collections.abc import Iterable
from typing import Any, Protocol

from ortkit.runtime import RunControl
from ortkit.session.feeds import Feeds


class Runner(Protocol):
    """LoadedModel is the plain one, and StagedModel adds Python kernels. The others wrap those.

    Any number of threads may call one. Every failure is an OrtkitError.
    """

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        """Outputs on the host, which are the caller's. `control` lets another thread stop it."""

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        """Outputs as Tensors on the device."""
