"""Summarising what lies downstream of a value once, however many inputs lead to it."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from ortkit.model.graph import Graph

_Place = TypeVar("_Place", bound=Hashable)
_Summary = TypeVar("_Summary")


class Summaries(Generic[_Place, _Summary]):
    """A fold over places in a graph, whose results are kept for as long as the graph lives.

    Args:
        successors: The places that follow one.
        summarise: The summary of a place, given those made so far. A successor is missing from
            them only if it leads back to that place, as a body that reuses a name may.
    """

    def __init__(
        self,
        successors: Callable[[Graph, _Place], Iterable[_Place]],
        summarise: Callable[[Graph, _Place, dict[_Place, _Summary]], _Summary],
    ) -> None:
        self._successors, self._summarise = successors, summarise
        self._known: WeakKeyDictionary[Graph, dict[_Place, _Summary]] = WeakKeyDictionary()

    def of(self, graph: Graph, start: _Place) -> _Summary:
        known = self._known.setdefault(graph, {})
        pending, started = [(start, False)], set()
        while pending:
            place, is_ready = pending.pop()
            if is_ready:
                known[place] = self._summarise(graph, place, known)
            elif place not in known and place not in started:
                started.add(place)
                pending.append((place, True))
                pending += [(each, False) for each in self._successors(graph, place)]
        return known[start]
