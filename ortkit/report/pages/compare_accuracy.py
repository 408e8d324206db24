"""The part of `ortkit compare`'s page that says how B's outputs differ from A's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ortkit._util.text import fold_groups
from ortkit.measure.limits import format_cosine, format_share
from ortkit.measure.metric import MetricResult
from ortkit.report.blocks import Column, LabelledText, Note, Section, Stat, Table, View, numbers
from ortkit.report.formats.compare import Accuracy, BatchEffect, Comparison
from ortkit.report.wording import format_error

_LIMITS = ("tolerance", "min_cosine", "min_agreement", "min_kept")
_WORST_OF: dict[str, Any] = {
    **dict.fromkeys(("median_channel", "worst_channel", "worst_position"), max),
    **dict.fromkeys(("cosine", "mean_cosine", "top_agreement", "kept", "kept_away"), min),
}


def conclusions(report: Comparison) -> Iterator[str]:
    """Sentences to follow the verdict on speed."""
    if differing := _differing(report.outputs):
        within = ", within the limits" if _has_limits(report) and not report.failed else ""
        whose = "Its" if report.rows else "B's"
        yield f"{whose} outputs differ{within}: {_how_much(differing)}."
    if sides := sorted({each.side for each in report.batch_effects}):
        whose = " and ".join(f"{side}'s" for side in sides)
        yield f"{whose} answers depend on their batch."


def is_in_doubt(report: Comparison) -> bool:
    """Whether B departs from A in a way that no limit has allowed."""
    differing = _differing(report.outputs)
    if differing and not _has_limits(report):
        return True
    may_change = report.metric or any(report.settings.get(n) is not None for n in _LIMITS[2:])
    if _changed_classes(differing) and not may_change:
        return True
    return {each.side for each in report.batch_effects} == {"B"}


def sections(outputs: Sequence[Accuracy], metric: MetricResult | None) -> list[Section]:
    outputs, line = _folded(outputs), None
    if metric:
        score = "no finite score" if metric.score is None else f"{metric.score:.6g}"
        kept = format_share(metric.kept)
        line = f"{metric.name} gives {score}, from {metric.original:.6g}: {kept} kept"
    blocks = _differences(outputs), _default_measures(outputs), LabelledText("Metric", line)
    return [Section("Accuracy", blocks), Section("Worst samples", [_worst_samples(outputs)])]


def _folded(outputs: Sequence[Accuracy]) -> list[Accuracy]:
    """With the outputs of a cache's layers as one, which has the worst of each figure."""
    folded = []
    for case in dict.fromkeys(each.case for each in outputs):
        own = {each.name: each for each in outputs if each.case == case}
        agreements = {name: each.agreement for name, each in own.items()}
        for name, names in fold_groups(agreements).items():
            group, worst = [own[each] for each in names], {}
            for field, pick in _WORST_OF.items():
                values = (getattr(each, field) for each in group)
                worst[field] = pick((v for v in values if v is not None), default=None)
            most = max(group, key=lambda each: each.max_error or 0)
            folded.append(replace(most, name=name, **worst))
    return folded


def _default_measures(outputs: Sequence[Accuracy]) -> Table:
    """Error against spread, and accuracy kept."""
    outputs = [each for each in outputs if each.worst_channel is not None or each.kept is not None]
    outputs = [each for each in outputs if each.samples > 1 and each.agreement == "differs"]
    columns = numbers("median channel", "worst channel", "worst position")
    columns += numbers("kept", "rarer classes", is_optional=True)
    rows = []
    for each in outputs:
        errors = map(format_error, (each.median_channel, each.worst_channel, each.worst_position))
        rows.append([each.name, *errors, format_share(each.kept), format_share(each.kept_away)])
    return Table([Column("error against spread", "name"), *columns], rows)


def _differences(outputs: Sequence[Accuracy]) -> Table:
    has_set = any(each.samples > 1 for each in outputs)
    case = Column("samples", "number") if has_set else Column("case", "name")
    columns = [Column("output", "name"), case, Column("agreement")]
    columns += numbers("largest error", "worst cosine" if has_set else "cosine")
    columns += numbers("mean cosine", "same class", is_optional=True)
    rows = []
    for each in outputs:
        words = each.name, f"{each.samples:,}" if has_set else each.case, each.agreement
        cosines = map(format_cosine, (each.cosine, each.mean_cosine if has_set else None))
        rows.append([*words, format_error(each.max_error), *cosines, _same_class(each)])
    differing = (index for index, each in enumerate(outputs) if each.agreement == "differs")
    return Table(columns, rows, dict.fromkeys(differing, "warning"))


def _worst_samples(outputs: Sequence[Accuracy]) -> Table:
    listed = [(each, sample) for each in outputs if each.samples > 1 for sample in each.worst]
    has_changes = any(sample.top_changed for _, sample in listed)
    columns = [Column("output", "name"), Column("worst samples", "name")]
    columns += *numbers("largest error", "cosine"), Column("top class", is_optional=True)
    rows = []
    for each, sample in listed:
        same = "same" if has_changes and each.top_agreement is not None else "-"
        figures = format_error(sample.max_error), format_cosine(sample.cosine)
        rows.append([each.name, sample.label, *figures, "changed" if sample.top_changed else same])
    return Table(columns, rows)


def notes(report: Comparison) -> list[Note]:
    remarks = {f"{each.name}: {each.note}.": None for each in _folded(report.outputs) if each.note}
    firsts = {each.side: each for each in reversed(report.batch_effects)}
    return [
        Note("Outputs", list(remarks), label_in={View.MARKDOWN: "Output"}),
        Note("Batches", [_describe(firsts[side]) for side in sorted(firsts)], "warning"),
    ]


def stats(outputs: Sequence[Accuracy]) -> Iterator[Stat]:
    """Random outputs are left out: they say nothing about B."""
    if unlike := _unmeasurable(outputs):  # the others' figures would make B look right
        count = f"{len(unlike)} of {len(outputs)}"
        yield Stat("Outputs too unlike to measure", count, detail=unlike[0].note)
        return
    outputs = [output for output in outputs if output.agreement != "random"]
    if errors := [output.max_error for output in outputs if output.max_error is not None]:
        yield Stat("Largest error", format_error(max(errors)), detail="of B from A")
    if cosines := [output.cosine for output in outputs if output.cosine is not None]:
        yield Stat("Lowest cosine", format_cosine(min(cosines)), detail="1 is the same")
    if scored := [output for output in outputs if output.kept is not None and output.samples > 1]:
        least = min(scored, key=lambda output: output.kept or 0)
        yield Stat("Accuracy kept", format_share(least.kept), detail=least.case)
    if classified := [output for output in outputs if output.top_agreement is not None]:
        least = min(classified, key=lambda output: output.top_agreement or 0)
        yield Stat("Same top class", _same_class(least), detail=least.case)


def _differing(outputs: Sequence[Accuracy]) -> list[Accuracy]:
    return [output for output in outputs if output.agreement == "differs"]


def _unmeasurable(outputs: Sequence[Accuracy]) -> list[Accuracy]:
    """Those that differ with no figure to say by how much, such as by a NaN or in shape."""
    return [
        each
        for each in _differing(outputs)
        if each.max_error is None and (each.top_agreement in (None, 1) or each.samples == 1)
    ]


def _changed_classes(outputs: Sequence[Accuracy]) -> list[Accuracy]:
    return [each for each in outputs if each.top_agreement is not None and each.top_agreement < 1]


def _has_limits(report: Comparison) -> bool:
    return bool(report.metric) or any(report.settings.get(name) is not None for name in _LIMITS)


def _how_much(differing: Sequence[Accuracy]) -> str:
    if unlike := _unmeasurable(differing):
        return f"{len(unlike)} too unlike to measure"
    parts = []
    if changed := _changed_classes(differing):
        least = min(changed, key=lambda each: each.top_agreement or 0)
        parts.append(f"the top class is the same in {_same_class(least)}")
    if cosines := [each.cosine for each in differing if each.cosine is not None]:
        parts.append(f"the worst cosine is {format_cosine(min(cosines))}")
    if errors := [each.max_error for each in differing if each.max_error is not None]:
        parts.append(f"the largest error is {format_error(max(errors))}")
    return ", and ".join(parts[:2])


def _same_class(output: Accuracy) -> str:
    return format_share(output.top_agreement)


def _describe(effect: BatchEffect) -> str:
    amount = "" if effect.max_error is None else f" by up to {format_error(effect.max_error)}"
    cause = f": {effect.cause}" if effect.cause else ""
    return f"In {effect.side}, {effect.name!r} changes{amount} when rows run together{cause}."
