"""A comparison's report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from ortkit.accuracy.summary import OutputSummary, SampleDistance
from ortkit.report.formats.bench import Result, SessionFacts
from ortkit.report.formats.document import Document
from ortkit.samples import InputNote
from ortkit.timing.ratio import Ratio, Verdict

Measure: TypeAlias = Literal["latency", "throughput"]
Agreement: TypeAlias = Literal["same", "differs", "random", "unpaired"]


@dataclass(frozen=True, kw_only=True)
class Side(SessionFacts):
    """What ran as A or as B."""

    label: str
    """How this side differs from the other, such as its model or provider."""
    environment: Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One case as both sides ran it. A ratio above 1 means that B takes longer."""

    name: str
    a: Result
    b: Result
    ratio: Ratio
    verdict: Verdict


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """How far one of B's outputs is from A's. A figure that does not apply is None."""

    name: str
    case: str
    agreement: Agreement
    """A `random` output changed between runs of one side, and only B has an `unpaired` one."""
    max_error: float | None = None
    cosine: float | None = None
    """That of the worst sample."""
    note: str = ""
    samples: int = 1
    differing: int | None = None
    """How many samples differ by more than rounding."""
    mean_cosine: float | None = None
    top_agreement: float | None = None
    """The share of samples whose top class is unchanged, if the output has classes."""
    worst: tuple[SampleDistance, ...] = ()

    @classmethod
    def of(cls, output: OutputSummary, case: str, *, has_classes: bool) -> Self:
        return cls(
            name=output.name,
            case=case,
            agreement="differs" if output.differing else "same",
            max_error=None if output.mismatch else output.max_error,
            cosine=output.worst_cosine,
            note=output.note,
            samples=output.samples,
            differing=output.differing,
            mean_cosine=output.mean_cosine,
            top_agreement=output.top_agreement if has_classes else None,
            worst=tuple(output.worst),
        )


@dataclass(frozen=True, kw_only=True)
class BatchEffect:
    """An output of one side, in which a row's answer depends on the other rows of its batch."""

    side: str
    name: str
    max_error: float | None = None
    """Between rows run alone and together. None if only the graph shows it."""
    cause: str = ""


@dataclass(frozen=True, kw_only=True)
class Comparison(Document):
    """The report of `ortkit compare`."""

    kind: str = "compare"
    a: Side
    b: Side
    paired: bool
    """Whether the sides ran in turn. If they come from saved reports, `environment` is B's."""
    measure: Measure
    confidence: float
    """That of all the intervals together."""
    settings: Mapping[str, object]
    """The flags for timing, and the limits. `fail_above` is a fraction."""
    inputs: tuple[InputNote, ...] = ()
    guesses: tuple[str, ...] = ()
    rows: tuple[Row, ...] = ()
    outputs: tuple[Accuracy, ...] = ()
    batch_effects: tuple[BatchEffect, ...] = ()
    failures: tuple[str, ...] = ()
    """Each limit that B broke, as a sentence."""

    @property
    def failed(self) -> bool:
        return bool(self.failures)
