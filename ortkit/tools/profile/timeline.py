"""The timed runs, each call of a node within them, and each node's totals."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortkit.runtime.profiler import Event


class Interval(NamedTuple):
    start_ns: int
    end_ns: int

    @property
    def ms(self) -> float:
        return (self.end_ns - self.start_ns) / 1e6


class Site(NamedTuple):
    """A node's identity. Its name is unique only within one graph."""

    piece: int
    piece_label: str | None
    owners: tuple[str, ...]
    """The Ifs and loops that hold it, outermost first."""
    name: str
    position: int
    op_type: str
    provider: str

    @property
    def inside(self) -> tuple[str, ...]:
        return (self.piece_label, *self.owners) if self.piece_label else self.owners


@dataclass(slots=True)
class TimedCall:
    site: Site
    thread: int
    start_ns: int
    end_ns: int
    own_ns: int
    """Without the calls in the node's bodies."""
    input_shapes: tuple[tuple[int, ...], ...]
    output_bytes: int


class Run(NamedTuple):
    span: Interval
    calls: list[TimedCall]


class PieceEvents(NamedTuple):
    """The events of one piece of the model. Most models are one piece."""

    events: Iterable[Event]
    label: str | None = None


def whole_runs(
    spans: Sequence[Interval], pieces: Iterable[PieceEvents], providers: Mapping[str, str]
) -> list[Run]:
    """The runs in `spans` whose end every piece recorded. Other events are left out.

    `providers` maps the runtime's names to the ones to show.
    """
    runs = {span: Run(span, []) for span in spans}
    for piece, (events, label) in enumerate(pieces):
        by_span = _by_span(events, spans)
        runs = {span: run for span, run in runs.items() if _has_ended(by_span[span])}
        for span, run in runs.items():
            run.calls.extend(_nested(by_span.pop(span), piece, label, providers))
    return list(runs.values())


def _by_span(
    events: Iterable[Event], spans: Sequence[Interval]
) -> defaultdict[Interval, list[Event]]:
    starts = [span.start_ns for span in spans]
    found = defaultdict(list)
    for event in events:
        index = bisect_right(starts, event.start_ns) - 1
        if index >= 0 and event.start_ns <= spans[index].end_ns:
            found[spans[index]].append(event)
    return found


def _has_ended(events: Iterable[Event]) -> bool:
    return any(event.node is None for event in events)


def _nested(
    events: Iterable[Event], piece: int, label: str | None, providers: Mapping[str, str]
) -> list[TimedCall]:
    """The profiler names no parents, but a body runs on its owner's thread, within its time."""
    calls = []
    under_way: defaultdict[int, list[TimedCall]] = defaultdict(list)
    for start, end, thread, node in sorted(events, key=lambda e: (e.start_ns, -e.end_ns)):
        if node is None:
            continue
        owners = under_way[thread]
        while owners and owners[-1].end_ns <= start:
            owners.pop()
        if owners:
            end = min(end, owners[-1].end_ns)  # each was rounded to a microsecond
            owners[-1].own_ns -= end - start
        names = tuple(owner.site.name for owner in owners)
        provider = providers.get(node.provider, node.provider)
        site = Site(piece, label, names, node.name, node.position, node.op_type, provider)
        owners.append(
            TimedCall(site, thread, start, end, end - start, node.input_shapes, node.output_bytes)
        )
        calls.append(owners[-1])
    return calls


class Total(NamedTuple):
    """One node's means per run, and its shapes at its first call."""

    calls: float
    ms: float
    output_bytes: int
    input_shapes: tuple[tuple[int, ...], ...]


def totals_by_site(runs: Sequence[Run]) -> dict[Site, Total]:
    """The slowest first."""
    grouped = defaultdict(list)
    for run in runs:
        for call in run.calls:
            grouped[call.site].append(call)
    totals = {site: _total(calls, len(runs)) for site, calls in grouped.items()}
    return dict(sorted(totals.items(), key=lambda item: -item[1].ms))


def _total(calls: Sequence[TimedCall], runs: int) -> Total:
    return Total(
        len(calls) / runs,
        sum(call.own_ns for call in calls) / 1e6 / runs,
        round(sum(call.output_bytes for call in calls) / runs),
        calls[0].input_shapes,
    )
