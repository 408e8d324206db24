"""The part of `ortkit compare`'s page that shows what --locate found."""

import json
import shlex
from collections.abc import Iterator

from ortkit.report.blocks import Column, LabelledText, Section, Table, numbers
from ortkit.report.formats.compare import Cause, Comparison, Located, NonFinite
from ortkit.report.pages.common import facts
from ortkit.report.wording import format_error

_KINDS = {
    "wrong": "is wrong",
    "precision": "loses precision",
    "rounding": "only rounds differently",
    "tie": "breaks a tie differently",
    "suspect": "may be wrong",
}


def conclusions(report: Comparison) -> Iterator[str]:
    if report.causes:
        first, others = report.causes[0], len(report.causes) - 1
        more = f" and {others:,} more" if others else ""
        verb = "is among" if first.kind == "suspect" else "is"
        yield f"The cause {verb} node {first.node!r} ({first.op_type}){more}."
    elif report.located:
        yield "No node was found to cause a difference."


def sections(report: Comparison) -> Iterator[Section]:
    if (located := report.located) is None:
        return
    columns = [Column("cause", "name"), Column("operator"), Column("given A's inputs, it")]
    columns += numbers("largest error", "share of error")
    rows = [
        [each.node, each.op_type, _finding(each), format_error(each.max_error), f"{each.share:.0%}"]
        for each in report.causes
    ]
    yield Section("Causes", [Table(columns, rows)])
    saved = f"{located.case} holds the smallest failing model, with its inputs and A's outputs."
    texts = {
        "Causes": list(dict.fromkeys(_remarks(report, located))),
        "Not finite": list(map(_describe, located.non_finite)),
        "Case": located.case and saved,
    }
    yield Section("What to do", [*facts(texts), *_advice(report, located)])


def _finding(cause: Cause) -> str:
    return _KINDS[cause.kind] + (f" in group {cause.group}" if cause.group else "")


def _remarks(report: Comparison, located: Located) -> Iterator[str]:
    if report.causes:
        yield f"The search used {' and '.join(dict.fromkeys(e.sample for e in report.causes))}."
    elif any(each.agreement == "differs" for each in report.outputs):
        yield (
            f"No node stands out on {located.sample}. The error is spread thinly, comes from "
            "merging requests or carrying state, or is in an output that only one side has."
        )
    else:
        yield "There are none: B computes what A does, apart from rounding and random numbers."
    if any(each.kind == "suspect" for each in report.causes):
        yield "B refuses to run the nodes that may be wrong one at a time, so some may be right."
    if any(each.group and each.kind != "suspect" for each in report.causes):
        yield "The nodes of a group differ only when they run together, as when they are fused."
    for each in report.causes:
        subject = f"Group {each.group}" if each.group else f"Node {each.node!r}"
        if each.inside:
            yield f"{subject} is in the body of {each.inside!r}."
        if each.note:
            yield f"{subject}: {each.note}."


def _describe(origin: NonFinite) -> str:
    what = "a NaN" if origin.kind == "NaN" else "an infinity"
    if origin.op_type is None:
        return f"In {origin.side}, {what} is already in {origin.node!r}, before any node runs."
    return f"In {origin.side}, {what} first appears at node {origin.node!r} ({origin.op_type})."


def _advice(report: Comparison, located: Located) -> Iterator[LabelledText]:
    if located.error_left is not None:
        advice = ", so keeping a few in float32 would not help."
        if located.keep_float:
            advice = ". To keep them so, give these flags to ortkit optimize."
        left = f"{located.error_left:.0%} of the squared error is left"
        yield LabelledText("Checked", f"With these layers in float32, {left}{advice}")
        flags = " ".join(f"--keep-float {shlex.quote(name)}" for name in located.keep_float)
        yield LabelledText("Flags", flags, wrap=False)
    elif located.cpu_nodes:
        is_random = any(each.agreement == "random" for each in report.outputs)
        caveat = " Random outputs were checked on one sample only." * is_random
        yield LabelledText("Checked", f"With this option, B agrees with A on every sample.{caveat}")
        names = json.dumps(located.cpu_nodes, ensure_ascii=False)
        yield LabelledText("Option", f"cpu_nodes = {names}", wrap=False)
    elif report.causes and report.b.provider != "cpu":
        yield LabelledText("Checked", "Moving these nodes to the CPU did not make B agree.")
