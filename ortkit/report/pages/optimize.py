"""The page of `ortkit optimize`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ortkit._util.text import format_bytes, format_names, format_number
from ortkit.accuracy.summary import Thresholds, format_share
from ortkit.report.blocks import Chart, Column, LabelledText, Page, Section, Stat, Table, Tone, View
from ortkit.report.formats.optimize import Optimization
from ortkit.report.pages import common, compare_accuracy
from ortkit.timing.ratio import CONFIDENCE, Ratio

_LAYERS_IN_TEXT = 3


def compose(report: Optimization) -> Page:
    tone: Tone = "good" if report.output else "warning"
    setup = [
        *common.model_facts(report.model),
        LabelledText("Provider", [report.provider]),
        LabelledText("Machine", [common.describe_machine(report.environment)]),
        LabelledText("Samples", list(_describe_samples(report))),
        LabelledText("Limits", list(_describe_limits(report.limits))),
    ]
    result = [
        LabelledText("Result", [report.summary] if report.summary else [], tone, ~View.HTML),
        LabelledText("Size", list(_describe_size(report))),
        *common.problems(report),
    ]
    sections = [
        Section("Setup", setup),
        Section("Passes", [_attempts(report)], lambda: _charts(report)),
        Section(
            "Why",
            [LabelledText(each.name, [each.reason]) for each in report.attempts if each.reason],
        ),
        Section("Accuracy", [compare_accuracy.table(report.outputs)]),
        Section("Worst samples", [compare_accuracy.worst_samples(report.outputs)]),
        Section("Left in float32", _left_alone(report.left_alone)),
        Section("Result", result),
    ]
    conclusion = report.summary or "The search did not finish, and nothing was written."
    return Page(sections, conclusion, tone, [report.model.path], list(_stats(report)))


def _describe_samples(report: Optimization) -> Iterator[str]:
    yield report.samples
    if report.calibration_samples:
        yield (
            f"{report.calibration_samples:,} are for calibration, "
            f"and accuracy is judged on {report.judged_samples:,} others."
        )


def _describe_limits(limits: Mapping[str, Thresholds]) -> Iterator[str]:
    outputs = defaultdict(list)
    for name, each in limits.items():
        parts = []
        if each.min_agreement is not None:
            parts.append(f"the same top class in {format_share(each.min_agreement)} of the samples")
        if each.min_cosine is not None:
            parts.append(f"a cosine of {each.min_cosine} or more in every sample")
        if each.tolerance is not None:
            parts.append(f"no error above {each.tolerance:g}")
        outputs[", and ".join(parts) or "the same but for rounding"].append(name)
    return (f"{format_names(names)}: {limit}" for limit, names in outputs.items())


def _describe_size(report: Optimization) -> Iterator[str]:
    if report.output_bytes is not None:
        yield f"{format_bytes(report.output_bytes)}, from {format_bytes(report.original_bytes)}"


def _attempts(report: Optimization) -> Table:
    columns = [Column("pass"), Column("outcome"), Column("over the best before it", "number")]
    rows = [[each.name, each.status, str(each.speedup or "-")] for each in report.attempts]
    kept = (index for index, each in enumerate(report.attempts) if each.status == "kept")
    return Table(columns, rows, dict.fromkeys(kept, "good"))


def _left_alone(layers: Mapping[str, str]) -> list[LabelledText | Table]:
    names = defaultdict(list)
    for name, reason in layers.items():
        names[reason].append(name)
    lines = []
    for reason, some in names.items():
        more = f" and {len(some) - _LAYERS_IN_TEXT} more" * (len(some) > _LAYERS_IN_TEXT)
        lines.append(f"{format_names(some[:_LAYERS_IN_TEXT])}{more}: {reason}.")
    columns = [Column("layer", "name"), Column("why", "remark")]
    table = Table(columns, [list(each) for each in layers.items()], views=View.HTML)
    return [LabelledText("In float32", lines, views=~View.HTML), table]


def _stats(report: Optimization) -> Iterator[Stat]:
    if speedup := report.speedup:
        interval = f"{speedup.low:.2f} to {speedup.high:.2f}"
        yield Stat("Speed-up", f"{speedup.value:.2f}", "x", interval)
        before = f"from {format_number(speedup.before_ms)} ms"
        yield Stat("Time for a sample", format_number(speedup.after_ms), "ms", before)
    if report.output_bytes is not None:
        size, unit = format_bytes(report.output_bytes).split()
        yield Stat("Size", size, unit, f"from {format_bytes(report.original_bytes)}")
    for stat in compare_accuracy.stats(report.outputs):
        if stat.label != "Largest error":
            yield stat


def _charts(report: Optimization) -> Iterator[Chart]:
    from ortkit.report.charts.ratios import Interval, draw_ratios, how_to_read

    timed = {each.name: each.speedup for each in report.attempts} | {"together": report.speedup}
    ratios = {name: Ratio(1 / s.value, 1 / s.high, 1 / s.low) for name, s in timed.items() if s}
    if rows := [Interval(name, ratio, ratio.verdict) for name, ratio in ratios.items()]:
        svg = draw_ratios(rows, "time after, over time before")
        yield Chart("What each pass gained", svg, how_to_read(CONFIDENCE))
