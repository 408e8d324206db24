"""A comparison's report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from ortkit.measure.limits import Limits
from ortkit.measure.metric import MetricResult
from ortkit.measure.summary import OutputSummary, SampleDistance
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
    top_agreement_away: float | None = None
    """The share of the positions away from the commonest class whose top class is unchanged."""
    kept: float | None = None
    """The share of accuracy that is kept, if the output has classes."""
    kept_away: float | None = None
    """The same, away from the commonest class."""
    median_channel: float | None = None
    """The error against spread of the median channel."""
    worst_channel: float | None = None
    """That of the worst channel."""
    worst_position: float | None = None
    """That of the worst position or row."""

    @classmethod
    def of(cls, output: OutputSummary, case: str, limits: Limits) -> Self:
        has_classes = output.output.has_classes or limits.min_agreement is not None
        channels = output.channels
        return cls(
            name=output.name,
            case=case,
            agreement="differs" if output.differing else "same",
            max_error=None if output.mismatch else output.error.value,
            cosine=output.worst_cosine,
            note=output.note,
            samples=output.samples,
            differing=output.differing,
            mean_cosine=output.mean_cosine,
            top_agreement=output.agreement.value if has_classes else None,
            worst=tuple(output.worst),
            top_agreement_away=output.agreement_away.value if has_classes else None,
            kept=output.kept.value,
            kept_away=output.kept_away.value,
            median_channel=channels and channels.median,
            worst_channel=channels and channels.worst,
            worst_position=output.position.value,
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
class Cause:
    """A node that makes B's outputs differ, and does not merely pass an error on."""

    node: str
    """Its name, or that of its first output if it has none."""
    op_type: str
    kind: Literal["wrong", "precision", "rounding", "tie", "suspect"]
    """Given A's inputs, it is `wrong`, or loses `precision` in int8 or float16, or differs by
    `rounding` that a later node magnifies, or breaks a `tie` another way. A `suspect` is in a
    failing part that B refuses to run node by node."""
    sample: str
    share: float
    """The squared error of the outputs with only this node or group as in B, over that of all B."""
    max_error: float | None = None
    """In its own result, given A's inputs."""
    note: str = ""
    group: int | None = None
    """Nodes with the same number differ only when they run together, as when they are fused."""
    merged: tuple[str, ...] = ()
    """A's other nodes that B computes as one with it."""
    inside: str | None = None
    """The If, Loop or Scan whose body holds it."""


@dataclass(frozen=True, kw_only=True)
class NonFinite:
    """Where a NaN or an infinity that reaches an output first appears."""

    side: str
    kind: Literal["NaN", "infinity"]
    node: str
    op_type: str | None
    """None if `node` is an input or a weight, which already holds it."""


@dataclass(frozen=True, kw_only=True)
class Located:
    """What --locate found beside the causes."""

    sample: str
    """The one that was examined first."""
    non_finite: tuple[NonFinite, ...] = ()
    case: str | None = None
    """The folder that --save-case filled."""
    cpu_nodes: tuple[str, ...] = ()
    """A value for that option with which B was run again, and agreed with A on every sample."""
    keep_float: tuple[str, ...] = ()
    """The layers to give to `optimize --keep-float`, if that removes most of the error."""
    error_left: float | None = None
    """For int8 or float16, the share of the squared error that is left without the causes."""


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
    metric: MetricResult | None = None
    """What --metric gave for A and for B."""
    batch_effects: tuple[BatchEffect, ...] = ()
    failures: tuple[str, ...] = ()
    """Each limit that B broke, as a sentence."""
    causes: tuple[Cause, ...] = ()
    """What --locate found, with the largest share of the error first."""
    located: Located | None = None

    @property
    def failed(self) -> bool:
        return bool(self.failures)
