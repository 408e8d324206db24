"""The page of `ortkit optimize`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from ortkit._util.text import fold_names, format_bytes, format_names, format_number
from ortkit.measure.limits import Limits, format_cosine, format_share
from ortkit.report import charts
from ortkit.report.blocks import (
    Chart,
    Column,
    LabelledText,
    Page,
    Section,
    Stat,
    Table,
    Tone,
    View,
    numbers,
)
from ortkit.report.formats.optimize import Attempt, Optimization, TriedVersion
from ortkit.report.pages import common, compare_accuracy
from ortkit.report.wording import format_error
from ortkit.timing.ratio import Ratio

_LAYERS_IN_TEXT = 3


def compose(report: Optimization) -> Page:
    tone: Tone = "good" if report.output else "warning"
    setup = {
        "Provider": report.provider,
        "Machine": common.describe_machine(report.environment),
        "Samples": _describe_samples(report),
        "Limits": list(_describe_limits(report)),
    }
    size = report.output_bytes
    written = {
        "Size": size and f"{format_bytes(size)}, from {format_bytes(report.original_bytes)}",
        "Rewritten": ", ".join(report.rewritten),
        "Only copied": ", ".join(report.copied),
    }
    summary = LabelledText("Result", report.summary, tone, ~View.HTML)
    reasons = [LabelledText(e.name, _in_part(e, e.reason)) for e in report.attempts if e.reason]
    sections = [
        common.set_up(report.model, setup),
        Section("Passes", [_attempts(report), *_gains(report)]),
        Section("Why", reasons),
        Section("Versions tried", [*_versions(report), *_tradeoffs(report.versions)]),
        *compare_accuracy.sections(report.outputs, report.metric),
        Section("Left in float32", _left_alone(report.left_alone)),
        Section("Result", [summary, *common.facts(written), *common.problems(report)]),
    ]
    conclusion = report.summary or "The search did not finish, and nothing was written."
    return Page(sections, conclusion, tone, [report.model.path], list(_stats(report)))


def _in_part(tried: Attempt | TriedVersion, text: str) -> str:
    return f"{tried.part}: {text}" if tried.part else text


def _describe_samples(report: Optimization) -> list[str]:
    split = (
        f"{report.calibration_samples:,} are for calibration, "
        f"and accuracy is judged on {report.judged_samples:,} others."
    )
    return [report.samples, split] if report.calibration_samples else [report.samples]


def _describe_limits(report: Optimization) -> Iterator[str]:
    metrics = (each.metric for each in report.versions if each.metric)
    if metric := min(metrics, key=lambda each: each.min_kept, default=None):  # not an encoder's
        yield f"{metric.name}: {format_share(metric.min_kept)} of the original's score"
    outputs = defaultdict(list)
    for name, limits in fold_names(report.limits):
        if limits or not metric:
            outputs["; ".join(_in_words(limits)) or "the same but for rounding"].append(name)
    yield from (f"{format_names(names)}: {limit}" for limit, names in outputs.items())


def _in_words(limits: Limits) -> Iterator[str]:
    if limits.min_kept is not None:
        yield f"{format_share(limits.min_kept)} of its accuracy kept"
    if limits.min_agreement is not None:
        yield f"the same top class in {format_share(limits.min_agreement)} of the samples"
    if limits.min_cosine is not None:
        yield f"a cosine of {limits.min_cosine} or more in every sample"
    if limits.tolerance is not None:
        yield f"no error above {limits.tolerance:g}"
    spreads = {
        "median channel": limits.max_median_channel,
        "worst channel": limits.max_worst_channel,
        "worst position": limits.max_worst_position,
    }
    if parts := [f"{limit:g} in the {where}" for where, limit in spreads.items() if limit]:
        yield f"an error against spread of at most {', '.join(parts)}"


def _versions(report: Optimization) -> list[LabelledText | Table]:
    versions, limits = report.versions, report.limits.values()
    shows_agreement = any(each.min_agreement is not None for each in limits)
    shows_cosine = any(each.min_cosine is not None for each in limits)
    headers = "speed", "metric", "kept", "channel", "position", "same class", "cosine"
    figures = numbers(*headers, is_optional=True)
    columns = [Column("#", "number", View.HTML), Column("version"), *figures]
    columns += Column("outcome"), Column("to select it", "name")
    rows = [
        [
            str(number),
            _in_part(each, each.name),
            f"{each.speedup.value:.2f}x" if each.speedup else "-",
            format_share(each.metric.kept if each.metric else None),
            format_share(each.kept),
            format_error(each.worst_channel, digits=2),
            format_error(each.worst_position, digits=2),
            format_share(each.agreement if shows_agreement else None),
            format_cosine(each.cosine if shows_cosine else None),
            _outcome_in_full(each, report.judged_samples),
            each.flags,
        ]
        for number, each in enumerate(versions, 1)
    ]
    written = (index for index, each in enumerate(versions) if each.written)
    timed = "a run of that file" if any(each.part for each in versions) else report.timed
    key = (
        f"Speed is over the original, for {timed}. The other figures come from "
        f"{report.judged_samples:,} samples. Channel and position are "
        "the worst errors against spread."
    )
    table = Table(columns, rows, dict.fromkeys(written, "good"))
    return [table, LabelledText("Figures", key)] if rows else []


def _outcome_in_full(version: TriedVersion, judged: int) -> str:
    is_cut_short = version.failure and 0 < version.samples < judged
    return f"fails after {version.samples:,} samples" if is_cut_short else _outcome(version)


def _outcome(version: TriedVersion) -> str:
    return "written" if version.written else "fails" if version.failure else "passes"


def _tradeoffs(versions: Sequence[TriedVersion]) -> list[Chart]:
    measures: dict[str, Callable[[TriedVersion], float | None]] = {
        "metric lost (%)": lambda each: 100 * (1 - each.metric.kept) if each.metric else None,
        "accuracy lost (%)": lambda each: None if each.kept is None else 100 * (1 - each.kept),
        "error against spread, worst position": lambda each: each.worst_position,
    }
    for across, loss in measures.items():
        points = [
            charts.Point(number, max(lost, 0), each.speedup.value, _outcome(each))
            for number, each in enumerate(versions, 1)
            if each.speedup and (lost := loss(each)) is not None
        ]
        if points:
            caption = "Up and to the left is better. The numbers are those in the table."
            up = "speed over the original"
            return charts.scatter("Speed against accuracy", points, across, up, caption)
    return []


def _attempts(report: Optimization) -> Table:
    columns = [Column("pass"), Column("outcome"), Column("over the best before it", "number")]
    shown = [each for each in report.attempts if each.status != "inapplicable" or each.reason]
    rows = [[_in_part(each, each.name), each.status, str(each.speedup or "-")] for each in shown]
    kept = (index for index, each in enumerate(shown) if each.status == "kept")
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
        yield Stat(f"Time for {report.timed}", format_number(speedup.after_ms), "ms", before)
    if report.output_bytes is not None:
        size, unit = format_bytes(report.output_bytes).split()
        yield Stat("Size", size, unit, f"from {format_bytes(report.original_bytes)}")
    yield from (s for s in compare_accuracy.stats(report.outputs) if s.label != "Largest error")


def _gains(report: Optimization) -> Iterator[Chart]:
    timed = {_in_part(e, e.name): e.speedup for e in report.attempts} | {"together": report.speedup}
    ratios = {name: Ratio(1 / s.value, 1 / s.high, 1 / s.low) for name, s in timed.items() if s}
    rows = [(name, ratio, ratio.verdict) for name, ratio in ratios.items()]
    return charts.ratios("What each pass gained", rows, "time after, over time before")
