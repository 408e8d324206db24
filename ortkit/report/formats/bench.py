"""The benchmark's report, a stored format: keys may be added, but never changed or removed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ortkit.device import Device
from ortkit.model.source import ModelSource
from ortkit.report.formats.document import Document
from ortkit.samples import InputNote


@dataclass(frozen=True)
class Result:
    """The timings of one case. Latencies are per call, whatever its number of items.

    docs/benchmark.md says what each field means.
    """

    scenario: str
    case: str
    path: str
    items: int
    iterations: int
    min_ms: float
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    max_ms: float
    items_per_s: float
    samples_ms: tuple[float, ...]
    round_sizes: tuple[int, ...]
    allocated_bytes: int | None = None


@dataclass(frozen=True)
class Skip:
    """A scenario that did not run or, when `part` names one, a case or path of it."""

    scenario: str
    reason: str
    part: str | None = None


@dataclass(frozen=True)
class Finding:
    """What a scenario concludes from its cases, as a sentence and as values."""

    scenario: str
    """The scenario's name."""
    summary: str
    """The conclusion, for people."""
    values: Mapping[str, object] = field(default_factory=dict)
    """The same for programs, as JSON values."""
    failed: bool = False
    """Whether a check failed, which makes the command exit 1."""


@dataclass(frozen=True)
class ModelFacts:
    path: str
    sha256: str

    @classmethod
    def of(cls, model: ModelSource) -> Self:
        return cls(model.label, model.sha256())


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    software: bool

    @classmethod
    def of(cls, device: Device) -> Self:
        return cls(device.info.name, device.info.software)


@dataclass(frozen=True, kw_only=True)
class SessionFacts:
    """The model that ran, where it ran, and with which options."""

    model: ModelFacts
    provider: str
    device: DeviceFacts
    placement: Mapping[str, int]
    fallbacks: Mapping[str, str]
    options: Mapping[str, object]
    unapplied: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Report(SessionFacts, Document):
    """docs/benchmark.md says what each key means."""

    kind: str = "bench"
    settings: Mapping[str, object]
    inputs: tuple[InputNote, ...]
    shapes: tuple[str, ...] = ()
    guesses: tuple[str, ...]
    load_ms: float
    first_run_ms: float
    peak_rss_bytes: int
    results: tuple[Result, ...] = ()
    findings: tuple[Finding, ...] = ()
    skipped: tuple[Skip, ...] = ()

    @property
    def failed(self) -> bool:
        return any(finding.failed for finding in self.findings)
