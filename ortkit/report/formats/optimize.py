"""The report of `optimize`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ortkit.measure.limits import Limits
from ortkit.measure.metric import MetricResult
from ortkit.report.formats.bench import ModelFacts
from ortkit.report.formats.compare import Accuracy
from ortkit.report.formats.document import Document

Status: TypeAlias = Literal[
    "kept", "replaced", "not faster", "inaccurate", "inapplicable", "failed", "unfinished"
]


@dataclass(frozen=True)
class Speedup:
    """How many times as fast one model is as another, for one caller."""

    value: float
    """Above 1 is faster."""
    low: float
    """The low end of the 95% confidence interval."""
    high: float
    """Its high end."""
    before_ms: float
    """The other model's median time for a sample."""
    after_ms: float
    """This model's."""

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """What came of one pass."""

    name: str
    status: Status
    """One that was kept until a faster precision took its place is "replaced"."""
    reason: str = ""
    speedup: Speedup | None = None
    """Over the best model before it."""
    part: str = ""
    """In an export of several models, the stem of the file that it was tried on."""


@dataclass(frozen=True, kw_only=True)
class TriedVersion:
    """A version that was timed and judged. Each figure is that of its worst output."""

    name: str
    speedup: Speedup | None
    """Over the original."""
    samples: int
    """How many samples were judged. A version that failed before the last has no figures."""
    kept: float | None = None
    """The share of accuracy kept: over all, or away from the commonest class if that is less."""
    agreement: float | None = None
    cosine: float | None = None
    worst_channel: float | None = None
    """Error against spread."""
    worst_position: float | None = None
    metric: MetricResult | None = None
    failure: str | None = None
    """The first limit that it broke."""
    written: bool = False
    flags: str = ""
    """Flags that would select it, in place of the limits that were given."""
    part: str = ""
    """In an export of several models, the stem of its file. The speed is that file's alone."""


@dataclass(frozen=True, kw_only=True)
class Optimization(Document):
    """What `optimize` tried, and what it wrote."""

    kind: str = "optimize"
    """The command that made it."""
    model: ModelFacts
    """The original."""
    provider: str
    """The device on which speed and accuracy were measured."""
    summary: str = ""
    """The result in a sentence."""
    output: str | None = None
    """The file or folder that was written. None if nothing both passed and was faster."""
    options_file: str | None = None
    """The Options to load it with, if it needs another provider or precision than was given."""
    passes: tuple[str, ...] = ()
    """Those in that file, such as ("fusion", "int8")."""
    speedup: Speedup | None = None
    """Of that file over the original, timed again after the search unless that was too noisy."""
    original_bytes: int
    """With any external weights. For an export, that of all the models that were tried."""
    output_bytes: int | None = None
    """The same for the new model."""
    samples: str = ""
    """How many were read, and how they were prepared."""
    calibration_samples: int = 0
    """How many were set aside to calibrate on."""
    judged_samples: int = 0
    """On how many others the accuracy was judged."""
    limits: Mapping[str, Limits] = field(default_factory=dict)
    """What each output was held to. With no limit, it may differ only by rounding."""
    outputs: tuple[Accuracy, ...] = ()
    """How far each output of the new model is from the original's."""
    attempts: tuple[Attempt, ...] = ()
    """The passes, in the order that they were tried."""
    versions: tuple[TriedVersion, ...] = ()
    """Every version that was judged, in the order that they were tried."""
    metric: MetricResult | None = None
    """What the user's metric gave for the original and for the new model."""
    timed: str = "a sample"
    """What one timed run is."""
    left_alone: Mapping[str, str] = field(default_factory=dict)
    """The layers that are still float32, by their output's name, each with why."""
    elapsed_s: float = 0.0
    """How long the search took."""
    rewritten: tuple[str, ...] = ()
    """In a folder, the names of the model files that were changed."""
    copied: tuple[str, ...] = ()
    """The names of its other model files, which were copied as they are."""
