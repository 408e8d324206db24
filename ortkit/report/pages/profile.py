"""The page of `ortkit profile`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

from ortkit._util.text import format_bytes, format_number, format_shape
from ortkit.report import charts
from ortkit.report.blocks import (
    Chart,
    Column,
    LabelledText,
    Listing,
    Note,
    Page,
    Section,
    Stat,
    Table,
    numbers,
)
from ortkit.report.formats.profile import Copy, NodeTime, OperatorTime, Profile
from ortkit.report.pages import common

_MOST_BARS = 10
_HTML_ROWS = 25
_TIMES = numbers("calls", "ms", "share")
_OPERATOR = Column("operator", "name"), Column("provider")
_OPERATOR_COLUMNS = (*_OPERATOR, *numbers("nodes"), *_TIMES)
_NODE_COLUMNS = (Column("node", "name"), *_OPERATOR, Column("input shapes", "remark"), *_TIMES)
_ENDS = Column("from", "remark"), Column("to", "remark")
_COPY_COLUMNS = (Column("value", "name"), Column("direction"), *_ENDS, *numbers("size", "ms"))
_Part: TypeAlias = OperatorTime | NodeTime | Copy


def compose(profile: Profile, top: int | None = None) -> Page:
    """`top` is the number of rows in each table, from --top. The HTML page has its own limit."""
    fell_back = [node for node in profile.nodes if node.fell_back]
    fallback = Note("Fallback", _describe_fallback(profile, fell_back))
    copies = Note("Copies", _describe_copies(profile.copies))
    slowest = partial(_slowest, top)
    return Page(
        [
            common.set_up(profile.model, common.session_facts(profile)),
            common.inputs_section(profile.inputs, profile.guesses),
            Section("Timing", list(_timing(profile))),
            Section("Where the time goes", list(_charts(profile))),
            slowest("Operators", _OPERATOR_COLUMNS, profile.operators),
            slowest("Nodes", _NODE_COLUMNS, profile.nodes),
            slowest("Nodes that fell back to the CPU", _NODE_COLUMNS, fell_back, fallback),
            slowest("Copies between host and device", _COPY_COLUMNS, profile.copies, copies),
            Section("Problems", common.problems(profile)),
        ],
        _conclusion(profile),
        subjects=[f"{profile.model.path} on {profile.provider}"],
        stats=list(_stats(profile)),
    )


def _timing(profile: Profile) -> Iterator[LabelledText]:
    if profile.run_ms is not None:
        timed = f"{profile.runs:,} timed, {format_number(profile.run_ms)} ms each"
        yield LabelledText("Runs", f"{timed}; nodes account for {profile.accounted:.0%} of that")
    if (ratio := profile.slowdown) and profile.unprofiled_run_ms is not None:
        interval = "" if ratio.low is None else f" ({ratio.low:.2f} to {ratio.high:.2f})"
        cost = f"makes a run take {ratio.value:.2f}x as long{interval}"
        without = f"without it, {format_number(profile.unprofiled_run_ms)} ms"
        yield LabelledText("Profiler", f"{cost}; {without}")


def _slowest(
    top: int | None, title: str, columns: Sequence[Column], parts: Sequence[_Part], *notes: Note
) -> Section:
    limit, see = (top, "--top") if top else (_HTML_ROWS, "the JSON report")
    table, rest = Table(columns, list(map(_row, parts[:limit]))), parts[limit:]
    more = f"{len(rest):,} more, {_cost(rest)} (see {see})" if rest else ""
    hidden, lead = LabelledText("Not shown", more, "muted"), "Means for one run, slowest first."
    return Section(title, [*notes, table, hidden], lead, "warning" if notes and parts else "plain")


def _row(part: _Part) -> list[str]:
    if isinstance(part, Copy):
        return _copy_row(part)
    calls = f"{part.calls:,.2f}".rstrip("0").rstrip(".")
    times = [calls, format_number(part.ms), f"{part.share:.1%}"]
    if isinstance(part, OperatorTime):
        return [part.op_type, part.provider, f"{part.nodes:,}", *times]
    shapes = Listing(" ".join(map(format_shape, part.input_shapes)))
    return [_label(part), part.op_type, part.provider, shapes, *times]


def _copy_row(copy: Copy) -> list[str]:
    targets = Listing(", ".join(copy.consumers)) if copy.consumers[1:] else "".join(copy.consumers)
    ends = (copy.producer or "(input or weight)", targets or "(output)")
    return [
        copy.value or _label(copy),
        copy.direction.replace("_", " "),
        *(("?", "?") if copy.value is None else ends),
        format_bytes(copy.bytes),
        format_number(copy.ms),
    ]


def _label(node: NodeTime | Copy) -> str:
    return " > ".join((*node.inside, node.name))


def _describe_fallback(profile: Profile, nodes: Sequence[NodeTime]) -> str:
    if profile.provider == "cpu" or not profile.nodes:
        return ""
    ran = len(profile.nodes) - len(profile.copies)
    some = f"{len(nodes):,} of the {ran:,} nodes that ran were on the CPU, {_cost(nodes)} a run"
    return some if nodes else "no node ran on the CPU"


def _describe_copies(copies: Sequence[Copy]) -> str:
    size = format_bytes(sum(copy.bytes for copy in copies))
    text = f"{len(copies):,} between nodes, of {size} in all, {_cost(copies)} a run"
    return text if copies else ""


def _cost(parts: Sequence[_Part]) -> str:
    return f"taking {format_number(sum(part.ms for part in parts))} ms"


def _conclusion(profile: Profile) -> str:
    if not profile.operators:
        return "No node was timed"
    top = profile.operators[0]
    whose = "the host's" if profile.dispatch_only else "the nodes'"
    return f"{_name(top, profile)} takes {top.share:.0%} of {whose} time"


def _stats(profile: Profile) -> Iterator[Stat]:
    if profile.run_ms is not None:
        runs = f"mean of {profile.runs:,}"
        yield Stat("A profiled run", format_number(profile.run_ms), "ms", runs)
    if profile.unprofiled_run_ms is not None:
        yield Stat("Without the profiler", format_number(profile.unprofiled_run_ms), "ms")
    if profile.accounted is not None:
        yield Stat("Spent in nodes", f"{profile.accounted:.0%}", detail="of a profiled run")
    if profile.nodes:
        yield Stat("Nodes that ran", f"{len(profile.nodes):,}", detail="after optimisation")


def _charts(profile: Profile) -> Iterator[Chart]:
    def bar(part: OperatorTime | NodeTime) -> charts.Bar:
        colour = charts.BLUE if part.provider == profile.provider else charts.ORANGE
        return charts.Bar(_name(part, profile), f"{part.share:.1%}", part.ms, colour)

    for title, parts in (("Top operators", profile.operators), ("Top nodes", profile.nodes)):
        yield from charts.bars(title, list(map(bar, parts[:_MOST_BARS])), "time in a run (ms)")


def _name(part: OperatorTime | NodeTime, profile: Profile) -> str:
    name = _label(part) if isinstance(part, NodeTime) else part.op_type
    return name if part.provider == profile.provider else f"{name} on {part.provider}"
