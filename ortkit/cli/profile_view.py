"""A profile, laid out for people."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from ortkit._util.text import format_bytes, format_number, format_shape
from ortkit.cli.console import Page
from ortkit.report.wording import common
from ortkit.report.wording import profile as wording

if TYPE_CHECKING:
    from ortkit.report.formats.profile import Copy, NodeTime, OperatorTime, Profile

_Row = TypeVar("_Row", "OperatorTime", "NodeTime", "Copy")

_TIMES = ("calls", "ms", "share")
_OPERATOR_HEADERS = ("operator", "provider"), ("nodes", *_TIMES)
_NODE_HEADERS = ("node", "operator", "provider", "input shapes"), _TIMES
_COPY_HEADERS = ("value", "direction", "from", "to"), ("size", "ms")
_WIDEST_LIST = 40


def print_profile(profile: Profile, top: int) -> None:
    """Each table has the `top` slowest rows."""
    page = Page()
    page.field("Model", [profile.model.path])
    page.field("Provider", common.describe_provider(profile))
    page.field("Options", common.describe_options(profile))
    page.field("Machine", [common.describe_machine(profile.environment)])
    page.gap()
    page.field("Inputs", common.describe_inputs(profile.inputs))
    page.field("Guesses", profile.guesses)
    page.gap()
    page.field("Runs", wording.describe_runs(profile))
    page.field("Profiler", wording.describe_slowdown(profile))
    page.gap()
    _table(page, _OPERATOR_HEADERS, _operator_cells, profile.operators, top)
    _table(page, _NODE_HEADERS, _node_cells, profile.nodes, top)
    page.field("Fallback", wording.describe_fallback(profile))
    _table(page, _NODE_HEADERS, _node_cells, [n for n in profile.nodes if n.fell_back], top)
    page.field("Copies", wording.describe_copies(profile))
    _table(page, _COPY_HEADERS, _copy_cells, profile.copies, top)
    page.field("Warnings", profile.warnings, "bold yellow")
    page.field("Incomplete", [profile.stop_reason] if profile.stop_reason else [], "bold red")
    page.print()


def _table(
    page: Page,
    headers: tuple[Sequence[str], Sequence[str]],
    cells: Callable[[_Row], list[str]],
    rows: Sequence[_Row],
    top: int,
) -> None:
    if rows:
        page.table(*headers, [cells(row) for row in rows[:top]])
    if rest := rows[top:]:
        ms = format_number(sum(row.ms for row in rest))
        page.field("Not shown", [f"{len(rest):,} more, taking {ms} ms (see --top)"], "")
    page.gap()


def _operator_cells(operator: OperatorTime) -> list[str]:
    return [
        operator.op_type,
        operator.provider,
        f"{operator.nodes:,}",
        *wording.time_cells(operator),
    ]


def _node_cells(node: NodeTime) -> list[str]:
    shapes = _shortened(" ".join(map(format_shape, node.input_shapes)))
    return [
        wording.node_label(node),
        node.op_type,
        node.provider,
        shapes,
        *wording.time_cells(node),
    ]


def _copy_cells(copy: Copy) -> list[str]:
    source, targets = wording.copy_ends(copy)
    return [
        copy.value or wording.node_label(copy),
        copy.direction.replace("_", " "),
        source,
        _shortened(targets) if len(copy.consumers) > 1 else targets,
        format_bytes(copy.bytes),
        format_number(copy.ms),
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_LIST else f"{text[: _WIDEST_LIST - 3]}..."
