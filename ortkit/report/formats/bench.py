"""The benchmark's report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ortkit.device import Device
from ortkit.model.source import ModelSource
from ortkit.report.formats.document import Document
from ortkit.samples import InputNote

SAMPLES_NEEDED = {"p99": 100, "p95": 20, "p90": 10}
"""With fewer samples, a percentile is little more than the slowest one, and is not shown."""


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
    """Nodes per provider."""
    fallbacks: Mapping[str, str]
    """The providers that were passed over, each with why."""
    not_installed: tuple[str, ...] = ()
    """Those of them that nobody installed or named. Only the JSON lists them."""
    options: Mapping[str, object]
    """The Options that took effect."""
    unapplied: Mapping[str, str]
    """The options that the provider could not honour, each with why."""


@dataclass(frozen=True, kw_only=True)
class Report(SessionFacts, Document):
    """The report of `ortkit bench`."""

    kind: str = "bench"
    settings: Mapping[str, object]
    """The flags, such as `scenarios`, `iterations` and `rates`. None was left to the default."""
    inputs: tuple[InputNote, ...]
    shapes: tuple[str, ...] = ()
    """Mixed shapes as listed, such as `sequence_length=8`. `inputs` and `first_run_ms` are the
    first one's."""
    guesses: tuple[str, ...]
    """A sentence for each size that was chosen."""
    load_ms: float
    cold_load_ms: float | None = None
    """One session's load with an empty cache. None unless the provider or `fuse` uses one."""
    cached_load_ms: float | None = None
    """The same with a full cache."""
    first_run_ms: float
    """The first run that succeeded."""
    peak_rss_bytes: int
    """The process's peak resident memory over the whole command."""
    results: tuple[Result, ...] = ()
    """One for each case and path."""
    findings: tuple[Finding, ...] = ()
    """Their `values` have `shape` under mixed shapes, and by scenario these keys. `coarse`:
    `speedup`, `cheap_stage`, `keep`, `generated_inputs`, and `agreement` (0 to 1) and `same_best`,
    which are None if every row scored the same. `scratchpad`: `speedup`, and `outputs`, which is
    `match`, `mismatch` or `random`. `server`, for each `case`: `rate` and `sustained` (None if that
    was not tested); requests `sent` and `rejected`; `sent_per_s`, `answered_per_s`, `mean_lag_ms`
    (the sender's lateness), `mean_queue_ms`, `mean_compute_ms`, `batch_sizes` (runs, by their
    rows), `mean_batch`, `padding_waste` (0 to 1) and `solo_reason` (why merging stopped).
    `generate`: `steps`, `steps_per_s` and, with a cache, `prompt_length`, `first_token_ms` and
    `tokens_per_s`. A `speedup` comes with its 95% interval, `speedup_low` and `speedup_high`."""
    skipped: tuple[Skip, ...] = ()
    replayed_runs: int | None = None
    """The runs and steps that a captured graph answered, apart from the `compute` path's. None
    without `capture_graph`."""

    @property
    def failed(self) -> bool:
        return any(finding.failed for finding in self.findings)
