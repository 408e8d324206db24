"""The part of `ortkit compare`'s page that says how B's outputs differ from A's."""

from collections.abc import Callable, Iterator, Sequence

from ortkit.accuracy.summary import format_share
from ortkit.report.blocks import Column, Note, Stat, Table, Tone, View, numbers
from ortkit.report.formats.compare import Accuracy, BatchEffect, Comparison
from ortkit.report.wording import format_cosine, format_error

_LIMITS = ("tolerance", "min_cosine", "min_agreement")


def conclusions(report: Comparison) -> Iterator[str]:
    """Sentences to follow the verdict on speed."""
    if differing := _differing(report.outputs):
        within = ", within the limits" if _has_limits(report) and not report.failed else ""
        yield f"Its outputs differ{within}: {_how_much(differing)}."
    if sides := sorted({each.side for each in report.batch_effects}):
        whose = " and ".join(f"{side}'s" for side in sides)
        yield f"{whose} answers depend on their batch."


def is_in_doubt(report: Comparison) -> bool:
    """Whether B departs from A in a way that no limit has allowed."""
    differing = _differing(report.outputs)
    if differing and not _has_limits(report):
        return True
    if _changed_classes(differing) and report.settings.get("min_agreement") is None:
        return True
    return {each.side for each in report.batch_effects} == {"B"}


def table(outputs: Sequence[Accuracy]) -> Table:
    figures: dict[str, Callable[[Accuracy], str]] = {
        "largest error": lambda each: format_error(each.max_error)
    }
    if has_set := any(each.samples > 1 for each in outputs):
        figures["worst cosine"] = lambda each: format_cosine(each.cosine)
        figures["mean cosine"] = lambda each: format_cosine(each.mean_cosine)
    else:
        figures["cosine"] = lambda each: format_cosine(each.cosine)
    if any(each.top_agreement is not None for each in outputs):
        figures["same class"] = _same_class
    rows = [
        [each.name, f"{each.samples:,}" if has_set else each.case, each.agreement]
        + [cell(each) for cell in figures.values()]
        for each in outputs
    ]
    tones: dict[int, Tone] = {
        index: "warning" for index, each in enumerate(outputs) if each.agreement == "differs"
    }
    case = Column("samples", "number") if has_set else Column("case", "name")
    words = (Column("output", "name"), case, Column("agreement"))
    return Table([*words, *numbers(*figures)], rows, tones)


def worst_samples(outputs: Sequence[Accuracy]) -> Table:
    listed = [(each, sample) for each in outputs if each.samples > 1 for sample in each.worst]
    columns = [Column("output", "name"), Column("worst samples", "name")]
    columns += numbers("largest error", "cosine")
    rows = [
        [each.name, sample.label, format_error(sample.max_error), format_cosine(sample.cosine)]
        for each, sample in listed
    ]
    if any(sample.top_changed for _, sample in listed):
        columns.append(Column("top class"))
        for row, (each, sample) in zip(rows, listed, strict=True):
            unchanged = "-" if each.top_agreement is None else "same"
            row.append("changed" if sample.top_changed else unchanged)
    return Table(columns, rows)


def notes(report: Comparison) -> list[Note]:
    remarks = dict.fromkeys(f"{each.name}: {each.note}." for each in report.outputs if each.note)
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
    return any(report.settings.get(name) is not None for name in _LIMITS)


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
    return "-" if output.top_agreement is None else format_share(output.top_agreement)


def _describe(effect: BatchEffect) -> str:
    amount = "" if effect.max_error is None else f" by up to {format_error(effect.max_error)}"
    cause = f": {effect.cause}" if effect.cause else ""
    return f"In {effect.side}, {effect.name!r} changes{amount} when rows run together{cause}."
