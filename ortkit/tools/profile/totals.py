"""Summing the timeline by node and by operator type."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ortkit.report.formats.profile import NodeTime, OperatorTime
from ortkit.tools.profile.timeline import Run, Site, TimedCall


class Total(NamedTuple):
    """One node's means per run, and its shapes at its first call."""

    calls: float
    ms: float
    output_bytes: int
    input_shapes: tuple[tuple[int, ...], ...]


def by_site(runs: Sequence[Run]) -> dict[Site, Total]:
    """The slowest first."""
    grouped = defaultdict(list)
    for run in runs:
        for call in run.calls:
            grouped[call.site].append(call)
    totals = {site: _total(calls, len(runs)) for site, calls in grouped.items()}
    return dict(sorted(totals.items(), key=lambda item: -item[1].ms))


def node_times(totals: Mapping[Site, Total], fallback: str | None) -> tuple[NodeTime, ...]:
    """`fallback` is the provider that has the nodes which the session's own would not take."""
    all_ms = sum(total.ms for total in totals.values())
    return tuple(
        NodeTime(
            name=site.name,
            inside=site.inside,
            op_type=site.op_type,
            provider=site.provider,
            fell_back=site.provider == fallback,
            calls=total.calls,
            ms=total.ms,
            share=total.ms / all_ms if all_ms else 0.0,
            input_shapes=total.input_shapes,
        )
        for site, total in totals.items()
    )


def operator_times(nodes: Iterable[NodeTime]) -> tuple[OperatorTime, ...]:
    grouped = defaultdict(list)
    for node in nodes:
        grouped[node.op_type, node.provider].append(node)
    operators = (
        OperatorTime(
            op_type=op_type,
            provider=provider,
            nodes=len(alike),
            calls=sum(node.calls for node in alike),
            ms=sum(node.ms for node in alike),
            share=sum(node.share for node in alike),
        )
        for (op_type, provider), alike in grouped.items()
    )
    return tuple(sorted(operators, key=lambda operator: -operator.ms))


def accounted(runs: Sequence[Run]) -> float:
    """The part of the runs' time with a node under way. Nodes that overlap count once."""
    busy_ns = 0
    for run in runs:
        reached = run.span.start_ns
        for call in sorted(run.calls, key=lambda call: call.start_ns):
            busy_ns += max(0, call.end_ns - max(call.start_ns, reached))
            reached = max(reached, call.end_ns)
    return busy_ns / 1e6 / sum(run.span.ms for run in runs)


def _total(calls: Sequence[TimedCall], runs: int) -> Total:
    return Total(
        len(calls) / runs,
        sum(call.own_ns for call in calls) / 1e6 / runs,
        round(sum(call.output_bytes for call in calls) / runs),
        calls[0].input_shapes,
    )
