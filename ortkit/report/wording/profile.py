"""A profile's facts in words."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ortkit._util.text import format_bytes, format_number

if TYPE_CHECKING:
    from ortkit.report.formats.profile import Copy, NodeTime, OperatorTime, Profile


def node_label(node: NodeTime | Copy) -> str:
    return " > ".join((*node.inside, node.name))


def time_cells(part: OperatorTime | NodeTime) -> list[str]:
    """Its calls, milliseconds and share."""
    calls = f"{part.calls:,.2f}".rstrip("0").rstrip(".")
    return [calls, format_number(part.ms), f"{part.share:.1%}"]


def describe_runs(profile: Profile) -> list[str]:
    if profile.run_ms is None:
        return []
    return [
        f"{profile.runs:,} timed, {format_number(profile.run_ms)} ms each; "
        f"nodes account for {profile.accounted:.0%} of that"
    ]


def describe_slowdown(profile: Profile) -> list[str]:
    if (ratio := profile.slowdown) is None or profile.unprofiled_run_ms is None:
        return []
    interval = "" if ratio.low is None else f" ({ratio.low:.2f} to {ratio.high:.2f})"
    return [
        f"makes a run take {ratio.value:.2f}x as long{interval}; "
        f"without it, {format_number(profile.unprofiled_run_ms)} ms"
    ]


def describe_fallback(profile: Profile) -> list[str]:
    """Nothing for a session on the CPU, which has nowhere to fall back from."""
    if profile.provider == "cpu" or not profile.nodes:
        return []
    fell_back = [node for node in profile.nodes if node.fell_back]
    if not fell_back:
        return ["no node ran on the CPU"]
    ran = len(profile.nodes) - len(profile.copies)
    return [f"{len(fell_back):,} of the {ran:,} nodes that ran were on the CPU, {_cost(fell_back)}"]


def describe_copies(profile: Profile) -> list[str]:
    if not profile.copies:
        return []
    size = format_bytes(sum(copy.bytes for copy in profile.copies))
    return [f"{len(profile.copies):,} between nodes, of {size} in all, {_cost(profile.copies)}"]


def copy_ends(copy: Copy) -> tuple[str, str]:
    """Where the value comes from, and where it goes."""
    if copy.value is None:
        return "?", "?"
    return copy.producer or "(input or weight)", ", ".join(copy.consumers) or "(output)"


def _cost(parts: Iterable[NodeTime | Copy]) -> str:
    return f"taking {format_number(sum(part.ms for part in parts))} ms a run"
