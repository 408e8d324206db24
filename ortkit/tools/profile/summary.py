"""The report's figures, and the warnings that go with them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from ortkit.errors import RunError
from ortkit.report.formats.profile import NodeTime, OperatorTime, Profile
from ortkit.report.wording import SOFTWARE_WARNING
from ortkit.runtime.profiler import MOST_EVENTS
from ortkit.session import Session
from ortkit.timing.ratio import paired_ratio
from ortkit.tools.profile.copies import find_copies
from ortkit.tools.profile.recording import CPU, SpanPair
from ortkit.tools.profile.timeline import Interval, Run, calls_by_site, own_ms

_MISLEADING_SLOWDOWN = 1.25
# Nothing marks a compiled subgraph, but providers number the operator types that they make up.
_COMPILED_TYPE = re.compile(r"_\d+$")
_EVENT_LIMIT = f"The runtime's profiler stops after {MOST_EVENTS:,} events, about one a node call"


def summed_up(profile: Profile, rounds: Sequence[SpanPair], runs: Sequence[Run]) -> Profile:
    """`runs` are those of the rounds' profiled runs that were recorded whole."""
    if not runs:
        raise RunError(
            f"No timed run was recorded whole. {_EVENT_LIMIT}, warm-up included. "
            "Lower --warmup, or give inputs on which the model's loops take fewer steps."
        )
    # Once it is full, the profiler costs less.
    recorded = [each for each in rounds if each.profiled[0].start_ns <= runs[-1].span.start_ns]
    nodes = _node_times(runs, fallback=None if profile.provider == CPU else CPU)
    profile = replace(
        profile,
        runs=len(runs),
        run_ms=_mean_ms([run.span for run in runs]),
        unprofiled_run_ms=_mean_ms([span for each in recorded for span in each.plain]),
        slowdown=paired_ratio(
            [_mean_ms(each.plain) for each in recorded],
            [_mean_ms(each.profiled) for each in recorded],
        ),
        accounted=_accounted(runs),
        operators=_operator_times(nodes),
        nodes=nodes,
        copies=tuple(find_copies(runs)),
    )
    timed = sum(len(each.profiled) for each in rounds)
    return replace(profile, warnings=(*profile.warnings, *_warnings(profile, timed)))


def caveats(session: Session) -> Iterator[str]:
    """The warnings that are known before any run."""
    name = session.provider
    if session.device.info.software:
        yield SOFTWARE_WARNING
    if is_dispatch_only(session):
        yield (
            f"A node's time on {name} is how long the host took to hand it over, not the "
            "device's work. That shows in whatever waits for it: a copy, or the end of the run."
        )
    elif name != CPU:
        yield f"If {name} queues work on a device, its nodes' times are only the host's part."
    if session.options.pool_size > 1 or session.options.batching:
        yield "The options describe a pool. This is one of its workers, alone and with no batching."


def is_dispatch_only(session: Session) -> bool:
    return not session.device.memory_info.host_readable


def _warnings(profile: Profile, timed: int) -> Iterator[str]:
    if profile.runs < timed:
        yield f"{_EVENT_LIMIT}, so only the first {profile.runs:,} of {timed:,} runs count."
    on_provider = (node for node in profile.nodes if node.provider == profile.provider != CPU)
    if compiled := next((n for n in on_provider if _COMPILED_TYPE.search(n.op_type)), None):
        yield (
            f"{profile.provider} compiles subgraphs into nodes such as {compiled.op_type}, which "
            "the profiler cannot see into. Use the provider's own tools, or profile on the CPU."
        )
    if not profile.nodes:
        yield "No node ran: the outputs are inputs or constants, or the device replayed a graph."
    elif (ratio := profile.slowdown) and (ratio.low or ratio.value) > _MISLEADING_SLOWDOWN:
        yield "The profiler adds time to every call, so small nodes and loops look too slow."


def _node_times(runs: Sequence[Run], fallback: str | None) -> tuple[NodeTime, ...]:
    """`fallback` is the provider that has the nodes which the session's own would not take."""
    all_ms = sum(own_ms(run.calls) for run in runs)
    return tuple(
        NodeTime(
            name=site.name,
            inside=site.inside,
            op_type=site.op_type,
            provider=site.provider,
            fell_back=site.provider == fallback,
            calls=len(calls) / len(runs),
            ms=own_ms(calls) / len(runs),
            share=own_ms(calls) / all_ms if all_ms else 0.0,
            input_shapes=calls[0].node.input_shapes,
        )
        for site, calls in calls_by_site(runs).items()
    )


def _operator_times(nodes: Iterable[NodeTime]) -> tuple[OperatorTime, ...]:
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


def _accounted(runs: Sequence[Run]) -> float:
    """The part of the runs' time with a node under way. Nodes that overlap count once."""
    busy_ns = 0
    for run in runs:
        reached = run.span.start_ns
        for call in sorted(run.calls, key=lambda call: call.start_ns):
            busy_ns += max(0, call.end_ns - max(call.start_ns, reached))
            reached = max(reached, call.end_ns)
    return busy_ns / 1e6 / sum(run.span.ms for run in runs)


def _mean_ms(spans: Sequence[Interval]) -> float:
    return fmean(span.ms for span in spans)
