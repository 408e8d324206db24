"""Finding the parts of a graph in which B departs from A, by cutting it in half again and again.

Nothing inside a part is made an output, so a provider fuses it as it would in the whole model.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from onnx import NodeProto

from ortkit.tools.compare.locating.pair import Error, Pair, Unit

Units: TypeAlias = Sequence[Unit]

_LARGEST_FUSION = 64  # units
_MOST_LAYERS, _LEAST_SHARE = 10, 0.02  # that are listed for a lower precision


class Suspect(NamedTuple):
    pair: Pair
    units: Units
    share: float
    """Of the error in the model's outputs."""
    pair_share: float = 1
    """The share of all of `pair`. It is below 1 for a body that is one cause among several."""
    owners: tuple[tuple[NodeProto, NodeProto], ...] = ()
    """The If, Loop and Scan nodes around it, in A and in B, outermost first."""


def find_suspects(pair: Pair, *, is_lowered: bool) -> list[Suspect]:
    """Those with most effect on the outputs come first.

    If B `is_lowered` to int8 or float16, every layer differs, and only the worst are of interest.
    """
    total = pair.effect(pair.units)
    if not total.is_real:
        return []
    wrong = [] if is_lowered else _Faults(pair).find()
    effects = [(units, pair.effect(units)) for units in wrong]
    found = [(units, effect) for units, effect in effects if effect.is_real]
    excluded = {unit for units in wrong for unit in units}
    rest = [unit for unit in pair.units if unit not in excluded]
    if (left := pair.effect(rest) if wrong else total).is_real:
        least, most = (total.size * _LEAST_SHARE, _MOST_LAYERS) if is_lowered else (0, 1)
        found += _by_effect(pair, rest, left, least, most)
    suspects = [
        inner
        for units, effect in found or effects
        for inner in _within(Suspect(pair, units, effect.size / (total.size or 1)), is_lowered)
    ]
    return sorted(suspects, key=lambda each: -each.share)


class _Faults:
    """Finds the parts that are wrong even when they are given the reference's inputs."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._found: list[Units] = []
        self._seen: set[Unit] = set()

    def find(self) -> list[Units]:
        self._search(self._pair.units)
        return self._found

    def _fails(self, units: Units) -> bool:
        return self._pair.own_error(units).is_real

    def _search(self, units: Units) -> None:
        if not self._fails(units):
            return
        if len(units) == 1:
            self._found.append(units)
            self._seen.update(units)
            return
        middle = len(units) // 2
        self._search(units[:middle])
        self._search(units[middle:])
        # The cut may have gone through a faulty fusion, which then shows in neither half.
        seen = [index for index, unit in enumerate(units) if unit in self._seen]
        start = max((index + 1 for index in seen if index < middle), default=0)
        end = min((index for index in seen if index >= middle), default=len(units))
        if start < middle < end and (not seen or self._fails(units[start:end])):
            self._seen.update(group := _smallest(units[start:end], self._fails))
            # A group also fails if one node magnifies another's rounding. Only a faulty fusion
            # is cured by making every value an output.
            is_small = len(group) <= _LARGEST_FUSION
            if is_small and not self._pair.own_error(group, show_all=True).is_real:
                self._found.append(group)


def _by_effect(
    pair: Pair, units: Units, effect: Error, least: float, most: int
) -> Iterator[tuple[Units, Error]]:
    """At most `most` smallest parts that change the outputs, by at least `least` each."""
    pending = [(units, effect)]
    while pending and most:
        pending.sort(key=lambda each: each[1].size)
        units, effect = pending.pop()
        middle = len(units) // 2
        halves = [(e, pair.effect(e)) for e in (units[:middle], units[middle:])] if middle else []
        if kept := [each for each in halves if each[1].is_real and each[1].size >= least]:
            pending += kept
        elif not least or sum(error.size for _, error in halves) < effect.size / 4:

            def fails(some: Units, enough: float = effect.size / 4) -> bool:
                return (error := pair.effect(some)).is_real and error.size >= enough

            most -= 1
            yield _smallest(units, fails), effect


def _smallest(units: Units, fails: Callable[[Units], bool]) -> Units:
    """The fewest of these that still fail: cut from both ends, and then one at a time."""
    sizes = range(1, len(units))
    units = units[: 1 + bisect_left(sizes, True, key=lambda size: fails(units[:size]))]
    sizes = range(1, len(units))
    units = units[-1 - bisect_left(sizes, True, key=lambda size: fails(units[-size:])) :]
    for unit in reversed(units[1:-1] if len(units) <= _LARGEST_FUSION else ()):
        if fails(others := [each for each in units if each is not unit]):
            units = others
    return units


def _within(suspect: Suspect, is_lowered: bool) -> list[Suspect]:
    """Those in its body, if it has one that differs when it runs alone. Otherwise, itself."""
    unit, *others = suspect.units
    for body in () if others else suspect.pair.inside(unit):
        if found := find_suspects(body, is_lowered=is_lowered):
            first, second = suspect.pair.nodes(suspect.units)
            return [
                each._replace(
                    share=each.share * suspect.share,
                    pair_share=each.pair_share * suspect.share,
                    owners=((first[-1], second[-1]), *each.owners),
                )
                for each in found
            ]
    return [suspect]
