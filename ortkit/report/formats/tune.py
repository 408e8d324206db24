"""The tuner's report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ortkit.report.formats.bench import ModelFacts
from ortkit.report.formats.document import Document
from ortkit.samples import InputNote
from ortkit.timing.ratio import Ratio

Objective: TypeAlias = Literal["latency", "throughput"]
Status: TypeAlias = Literal[
    "default",
    "kept",
    "dropped",
    "mismatch",
    "inapplicable",
    "failed",
    "crashed",
    "hung",
    "unfinished",
]


@dataclass(frozen=True, kw_only=True)
class Timings:
    """How fast a candidate was, with this many callers."""

    callers: int
    iterations: int
    p50_ms: float
    p99_ms: float
    requests_per_s: float


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """Options that were tried."""

    label: str
    """How it differs from the default."""
    against: int | None = None
    """The index of the best so far when it was tried."""
    change: str = ""
    """How it differs from the candidate at `against`."""
    options: Mapping[str, object]
    status: Status
    """`kept` or `dropped` by its timing; `mismatch` if its outputs differ; `inapplicable`, as
    `fuse` is with nothing to fuse; `unfinished` if the budget was too short for it, or the best so
    far failed."""
    reason: str | None = None
    timings: Timings | None = None
    speedup: float | None = None
    """Speed over the default's, as the search estimated it. The confirmation is more accurate."""


@dataclass(frozen=True, kw_only=True)
class Confirmation:
    """The search's best against the default, both in new processes."""

    candidate: int
    default: Timings
    challenger: Timings
    ratio: Ratio
    """The challenger's time for a request over the default's."""
    rounds: int


@dataclass(frozen=True, kw_only=True)
class Tuning(Document):
    """The report of `ortkit tune`."""

    kind: str = "tune"
    model: ModelFacts
    objective: Objective
    max_p99_ms: float | None
    budget_s: float
    elapsed_s: float = 0.0
    inputs: tuple[InputNote, ...]
    shapes: tuple[str, ...] = ()
    guesses: tuple[str, ...] = ()
    passed_over: Mapping[str, str] = field(default_factory=dict)
    """Providers that were not searched, each with why."""
    not_installed: tuple[str, ...] = ()
    """Those of them that nobody installed or named."""
    candidates: tuple[Candidate, ...] = ()
    """In the order that they were tried. The first is the default."""
    untried: tuple[str, ...] = ()
    """The changes that the budget left no time for."""
    confirmation: Confirmation | None = None
    winner: int | None = None
    """Its index in `candidates`: 0 when the default wins, and None if the run was stopped."""
    within_limit: bool | None = None
    """Whether the winner kept to `max_p99_ms`."""
    summary: str = ""
    """The result in words."""
