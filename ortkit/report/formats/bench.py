"""The benchmark's report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ortkit.device import Device
from ortkit.model.source import ModelSource
from ortkit.report.formats.document import Document
from ortkit.samples import InputNote


@dataclass(frozen=True)
class Result:
    """The timings of one case on one path. Times are per call, whatever its number of items."""

    scenario: str
    """The scenario's name."""
    case: str
    """The case's name within the scenario, such as `batch=8`."""
    path: str
    """The part of a call that was timed, such as `end_to_end` or `compute`."""
    items: int
    """Items per call."""
    iterations: int
    """The number of timed calls."""
    min_ms: float
    """The fastest call."""
    mean_ms: float
    """The mean call."""
    p50_ms: float
    """The median. Percentiles are interpolated linearly."""
    p90_ms: float
    """The 90th percentile."""
    p95_ms: float
    """The 95th percentile."""
    p99_ms: float
    """The 99th percentile."""
    max_ms: float
    """The slowest call."""
    items_per_s: float
    """Items over the wall time of the case's rounds."""
    samples_ms: tuple[float, ...]
    """The time of every call, round after round."""
    round_sizes: tuple[int, ...]
    """How many of the samples belong to each round."""
    allocated_bytes: int | None = None
    """Bytes allocated per call, or None if that was not measured."""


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
    """A model's name, and the digest of its file without any external weights."""

    path: str
    sha256: str

    @classmethod
    def of(cls, model: ModelSource) -> Self:
        return cls(model.label, model.sha256())


@dataclass(frozen=True)
class DeviceFacts:
    """A device's name, and whether it is emulated in software."""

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
    not_installed: tuple[str, ...] = ()
    options: Mapping[str, object]
    unapplied: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Report(SessionFacts, Document):
    """The report of `ortkit bench`. docs/benchmark.md says what each key means."""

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
