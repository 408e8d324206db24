"""Trying feeds on the model, unless they cannot fit in memory."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ortkit.analysis.usage import largest_step_bytes
from ortkit.errors import InputError, RunError
from ortkit.model.graph import Graph
from ortkit.samples.explain import describe_shapes
from ortkit.samples.memory import require_memory
from ortkit.samples.plan import Plan

if TYPE_CHECKING:
    from ortkit.session import Session

# What a trial raises when the model, or the machine, will not take the feeds.
REJECTIONS = (RunError, InputError)

_GENERATING_BYTES = 8  # for each element, while it is drawn and not yet in its own dtype
_TEXT_BYTES = 512


@dataclass(frozen=True)
class Trial:
    session: Session
    graph: Graph | None

    def feeds(self, plan: Plan) -> dict[str, Any]:
        """The plan's feeds. Raises TooLarge first if they, or a run on them, cannot fit."""
        what, fix = describe_shapes(plan), "Choose smaller sizes."
        require_memory(_input_bytes(plan), what, fix)
        if self.graph:
            require_memory(largest_step_bytes(self.graph, plan.shapes()), f"a run on {what}", fix)
        return plan.feeds()

    def seconds(self, feeds: dict[str, Any]) -> float:
        started = time.perf_counter()
        self.session.run(feeds)
        return time.perf_counter() - started


def _input_bytes(plan: Plan) -> int:
    total = largest = 0
    for each in plan.signature.inputs:
        count = math.prod(plan.shape(each))
        total += count * (_TEXT_BYTES if each.port.category == "text" else each.port.dtype.itemsize)
        largest = max(largest, count)
    return total + largest * _GENERATING_BYTES
