"""The page of `ortkit profile`."""

from collections.abc import Iterator, Sequence

from ortkit._util.text import format_bytes, format_number, format_shape
from ortkit.report.blocks import Chart, Note, Page, Section, Stat, Table
from ortkit.report.charts.bars import Bar, draw_bars
from ortkit.report.charts.canvas import BLUE, ORANGE
from ortkit.report.formats.profile import Copy, NodeTime, OperatorTime, Profile
from ortkit.report.wording import common
from ortkit.report.wording import profile as wording

_MOST_BARS = 10
_MOST_ROWS = 25
_TIMES = ("calls", "ms", "share")


def compose(profile: Profile) -> Page:
    fell_back = [node for node in profile.nodes if node.fell_back]
    return Page(
        subjects=[f"{profile.model.path} on {profile.provider}"],
        conclusion=_conclusion(profile),
        stats=list(_stats(profile)),
        notes=[
            Note(
                "Fallback", wording.describe_fallback(profile), "warning" if fell_back else "plain"
            ),
            Note("Copies", wording.describe_copies(profile), "warning"),
        ],
        sections=[
            Section("Where the time goes", charts=list(_charts(profile))),
            _nodes("Nodes that fell back to the CPU", fell_back),
            _copies(profile.copies),
            _operators(profile.operators),
            _nodes("Nodes", profile.nodes),
            Section("Set-up", facts=_set_up(profile)),
        ],
    )


def _conclusion(profile: Profile) -> str:
    if not profile.operators:
        return "No node was timed"
    top = profile.operators[0]
    whose = "the host's" if profile.dispatch_only else "the nodes'"
    return f"{_name(top, profile)} takes {top.share:.0%} of {whose} time"


def _stats(profile: Profile) -> Iterator[Stat]:
    if profile.run_ms is not None:
        yield Stat(
            "A profiled run", format_number(profile.run_ms), "ms", f"mean of {profile.runs:,}"
        )
    if profile.unprofiled_run_ms is not None:
        yield Stat("Without the profiler", format_number(profile.unprofiled_run_ms), "ms")
    if profile.accounted is not None:
        yield Stat("Spent in nodes", f"{profile.accounted:.0%}", detail="of a profiled run")
    if profile.nodes:
        yield Stat("Nodes that ran", f"{len(profile.nodes):,}", detail="after optimisation")


def _charts(profile: Profile) -> Iterator[Chart]:
    tops: dict[str, Sequence[OperatorTime | NodeTime]] = {
        "Top operators": profile.operators,
        "Top nodes": profile.nodes,
    }
    for title, parts in tops.items():
        if bars := [_bar(part, profile) for part in parts[:_MOST_BARS]]:
            yield Chart(title, draw_bars(bars, "time in a run (ms)"))


def _bar(part: OperatorTime | NodeTime, profile: Profile) -> Bar:
    colour = BLUE if part.provider == profile.provider else ORANGE
    return Bar(_name(part, profile), part.ms, f"{part.share:.1%}", colour)


def _name(part: OperatorTime | NodeTime, profile: Profile) -> str:
    name = wording.node_label(part) if isinstance(part, NodeTime) else part.op_type
    return name if part.provider == profile.provider else f"{name} on {part.provider}"


def _operators(operators: Sequence[OperatorTime]) -> Section:
    rows = [
        [each.op_type, each.provider, f"{each.nodes:,}", *wording.time_cells(each)]
        for each in operators[:_MOST_ROWS]
    ]
    table = Table(("operator", "provider"), ("nodes", *_TIMES), rows)
    return Section("Operators", _lead(operators), table=table)


def _nodes(title: str, nodes: Sequence[NodeTime]) -> Section:
    rows = [
        [
            wording.node_label(node),
            node.op_type,
            node.provider,
            *wording.time_cells(node),
            " ".join(map(format_shape, node.input_shapes)),
        ]
        for node in nodes[:_MOST_ROWS]
    ]
    table = Table(("node", "operator", "provider"), _TIMES, rows, remarks=("input shapes",))
    return Section(title, _lead(nodes), table=table)


def _copies(copies: Sequence[Copy]) -> Section:
    rows = [
        [
            copy.value or wording.node_label(copy),
            copy.direction.replace("_", " "),
            format_bytes(copy.bytes),
            format_number(copy.ms),
            " → ".join(wording.copy_ends(copy)),
        ]
        for copy in copies[:_MOST_ROWS]
    ]
    table = Table(("value", "direction"), ("size", "ms"), rows, remarks=("from and to",))
    return Section("Copies between host and device", _lead(copies), table=table)


def _lead(parts: Sequence[OperatorTime | NodeTime | Copy]) -> str:
    lead = "Means for one run, slowest first."
    if rest := parts[_MOST_ROWS:]:
        ms = format_number(sum(part.ms for part in rest))
        lead += f" The JSON report has {len(rest):,} more, which take {ms} ms."
    return lead


def _set_up(profile: Profile) -> dict[str, Sequence[str]]:
    return {
        "Model": [profile.model.path],
        "SHA-256": [profile.model.sha256],
        "Provider": common.describe_provider(profile),
        "Options": common.describe_options(profile),
        "Profiler": wording.describe_slowdown(profile),
        "Inputs": common.describe_inputs(profile.inputs),
        "Guesses": profile.guesses,
    }
