"""The timed runs, each call of a node within them, and the time that it took."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortkit.runtime.profiler import Event, NodeCall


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
    node: NodeCall


class Run(NamedTuple):
    span: Interval
    calls: list[TimedCall]


def whole_runs(
    spans: Sequence[Interval],
    pieces: Iterable[tuple[Iterable[Event], str | None]],
    providers: Mapping[str, str],
) -> list[Run]:
    """The runs in `spans` whose end every piece recorded. Other events are left out.

    Args:
        pieces: The events and the label of each piece of the model. Most models are one piece.
        providers: From the runtime's names to the ones to show.
    """
    runs, starts = {span: Run(span, []) for span in spans}, [span.start_ns for span in spans]
    for piece, (events, label) in enumerate(pieces):
        by_span = defaultdict(list)
        for event in events:
            index = bisect_right(starts, event.start_ns) - 1
            if index >= 0 and event.start_ns <= spans[index].end_ns:
                by_span[spans[index]].append(event)
        # An event without a node marks the end of a run.
        runs = {span: run for span, run in runs.items() if not all(e.node for e in by_span[span])}
        for span, run in runs.items():
            run.calls.extend(_nested(by_span.pop(span), piece, label, providers))
    return list(runs.values())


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
        owners.append(TimedCall(site, thread, start, end, end - start, node))
        calls.append(owners[-1])
    return calls


def calls_by_site(runs: Sequence[Run]) -> dict[Site, list[TimedCall]]:
    """The slowest node first."""
    grouped = defaultdict(list)
    for run in runs:
        for call in run.calls:
            grouped[call.site].append(call)
    return dict(sorted(grouped.items(), key=lambda item: -own_ms(item[1])))


def own_ms(calls: Iterable[TimedCall]) -> float:
    return sum(call.own_ns for call in calls) / 1e6
