"""The profile's report.

Times, calls and bytes are means per run. A share is of the time of all nodes, from 0 to 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ortkit.report.formats.bench import SessionFacts
from ortkit.report.formats.document import Document
from ortkit.samples import InputNote
from ortkit.timing.ratio import Ratio


@dataclass(frozen=True, kw_only=True)
class OperatorTime:
    """All the nodes of one type on one provider."""

    op_type: str
    provider: str
    nodes: int
    calls: float
    ms: float
    share: float
    """Of the time of all nodes, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class NodeTime:
    """One node of the optimised graph. Its time leaves out that of the nodes in its bodies."""

    name: str
    inside: tuple[str, ...]
    """Its parents, outermost first: a piece of a model with Python kernels, then Ifs and loops."""
    op_type: str
    provider: str
    fell_back: bool
    """Whether it ran on the CPU in a session on another provider."""
    calls: float
    ms: float
    share: float
    input_shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Copy:
    """A node that the runtime added to move a value between the host and the device."""

    name: str
    inside: tuple[str, ...]
    direction: Literal["to_device", "to_host"]
    bytes: int
    ms: float
    value: str | None = None
    """None if the optimised graph is not available. The fields below are then unknown too."""
    producer: str | None = None
    """None also for an input or a weight."""
    consumers: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Profile(SessionFacts, Document):
    """The report of `ortkit profile`. Its lists put the slowest first, with means for one run."""

    kind: str = "profile"
    settings: Mapping[str, object]
    inputs: tuple[InputNote, ...]
    guesses: tuple[str, ...]
    dispatch_only: bool
    """Whether the device runs asynchronously, so that node times cover only the host's dispatch."""
    runs: int = 0
    """How many runs were summed."""
    run_ms: float | None = None
    unprofiled_run_ms: float | None = None
    slowdown: Ratio | None = None
    """A run's time with the profiler over its time without."""
    accounted: float | None = None
    """The part of `run_ms` during which some node was running, from 0 to 1."""
    operators: tuple[OperatorTime, ...] = ()
    nodes: tuple[NodeTime, ...] = ()
    copies: tuple[Copy, ...] = ()
