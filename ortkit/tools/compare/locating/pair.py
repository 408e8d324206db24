"""A and B on one sample, with any choice of nodes computed as B does and the rest as A does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx import NodeProto

from ortkit._util.spool import Spool
from ortkit.accuracy.metrics import relative_error
from ortkit.accuracy.tolerance import Tolerance, difference
from ortkit.errors import OrtkitError
from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.tools.compare.locating.links import Link, link
from ortkit.tools.compare.locating.version import Values, Version, is_tensor


@dataclass(frozen=True, eq=False)
class Unit:
    """The smallest part that both sides can run: one node, unless B's graph was rewritten there."""

    values: tuple[str, ...]
    reads: frozenset[str]


class Error(NamedTuple):
    size: float = 0
    """Squared and relative, so that the errors of separate parts roughly add up."""
    is_real: bool = False
    """Whether it is more than rounding."""


@dataclass(frozen=True)
class Setting:
    """What the pairs of one search share."""

    a: Version
    b: Version
    links: Mapping[str, Link]
    rounding: Tolerance
    without_padding: Callable[[str, Any, Any], tuple[Any, Any]]
    spool: Spool[Any]


class Pair:
    """Values go by A's names and dtypes. A's own are the reference, and are kept in a file.

    Args:
        links: For `feeds`, `outputs` and whatever else both sides compute.
    """

    def __init__(
        self, setting: Setting, links: Mapping[str, Link], feeds: Values, outputs: Sequence[str]
    ) -> None:
        self.setting, self.a, self.b = setting, setting.a, setting.b
        self.links, self.outputs = dict(links), list(outputs)
        self._stored = {name: setting.spool.append(value) for name, value in feeds.items()}
        self.start = list(feeds)
        """The feeds, and the random numbers, which A draws once for both sides."""
        in_a = self.a.behind(outputs, feeds)
        for node in filter(self.a.is_random, in_a):
            self.start += self.reference([name for name in node.output if name in links])
            self.outputs += (name for name in flow.reads(node) if name in links)
        made = flow.producers(in_a).keys() - self.start
        self.links = {name: links[name] for name in {*made, *self.start} if name in links}
        self.outputs = [name for name in self.outputs if name in made]
        self.units = list(self._find_units())
        self._readers: defaultdict[str, set[Unit]] = defaultdict(set)
        for unit in self.units:
            for name in unit.reads:
                self._readers[name].add(unit)
            self._fit(unit)

    def reference(self, names: Collection[str]) -> dict[str, Any]:
        spool, stored = self.setting.spool, self._stored
        found = {name: spool[stored[name]] for name in names if name in stored}
        if missing := [name for name in names if name not in stored]:
            given = {name: spool[stored[name]] for name in self.a.needs(missing, stored)}
            found |= self.remember(self.a.run(missing, given))
        return found

    def remember(self, values: Values) -> Values:
        for name, value in values.items():
            if name not in self._stored and (is_tensor(value) or name in self.outputs):
                self._stored[name] = self.setting.spool.append(value)
        return values

    def edges(self, units: Collection[Unit]) -> tuple[list[str], list[str]]:
        """The values that these units take from others, and those that they give to others."""
        made, within = [name for unit in units for name in unit.values], set(units)
        taken = {name for unit in units for name in unit.reads}.difference(made)
        return sorted(taken), [n for n in made if n in self.outputs or self._readers[n] - within]

    def for_b(self, values: Values) -> dict[str, Any]:
        links = {name: self.links[name] for name in values if name in self.links}
        # Where B turns bytes back into floats, the nodes that read those get A's exact floats.
        widened = {
            n: values[n] for n, e in links.items() if e.zero is not None and n in self.b.made_by
        }
        return widened | {each.name: each.to_b(values[name]) for name, each in links.items()}

    def run_b(self, names: Sequence[str], given: Values) -> dict[str, Any]:
        found = self.b.run([self.links[name].name for name in names], self.for_b(given))
        return {name: self.links[name].to_a(found[self.links[name].name]) for name in names}

    def alone(self, units: Collection[Unit], *, show_all: bool = False) -> tuple[Values, Values]:
        """What A and B make of these units, given the same inputs. Nothing if B cannot run them."""
        taken, given = self.edges(units)
        inputs = self.reference(taken)
        shown = [name for unit in units for name in unit.values] if show_all else given
        try:
            actual = self.run_b(shown, inputs)
        except OrtkitError:
            return {}, {}
        return self.remember(self.a.run(given, inputs)), actual

    def can_run(self, units: Collection[Unit]) -> bool:
        """Whether B accepts these units as a model of their own."""
        return bool(self.alone(units)[1])

    def own_error(self, units: Collection[Unit], *, show_all: bool = False) -> Error:
        return self._error(*self.alone(units, show_all=show_all))

    def effect(self, on_b: Collection[Unit]) -> Error:
        """The error in the outputs, if these units are B's and all others are A's."""
        stages, values = self._stages(set(on_b)), dict[str, Any]()
        for level, units in stages.items():
            taken, given = self.edges(units)
            inputs = self.reference([name for name in taken if name not in values])
            inputs |= {name: values[name] for name in taken if name in values}
            try:
                values |= (self.run_b if level % 2 else self.a.run)(given, inputs)
            except OrtkitError:
                if len(on_b) == len(self.units):
                    raise
                if level % 2 and not self.can_run(units):  # which shows nothing about them
                    return Error()
                return Error(2 * len(self.outputs), True)  # B gave values that a later node refuses
            later = {n for at, some in stages.items() if at > level for e in some for n in e.reads}
            values = {n: value for n, value in values.items() if n in later or n in self.outputs}
        return self._error(self.reference(list(values)), values)

    def nodes(self, units: Collection[Unit]) -> tuple[list[NodeProto], list[NodeProto]]:
        """Those of A and those of B."""
        taken, made = set(self.edges(units)[0]), [name for unit in units for name in unit.values]
        return self.a.behind(made, taken), self.b.behind(self._in_b(made), self._in_b(taken))

    def inside(self, unit: Unit) -> Iterator[Pair]:
        """For an If, a Loop or a Scan, a pair for each run of its body."""
        first, second = (nodes[-1] for nodes in self.nodes([unit]))
        if first.op_type != second.op_type or not any(flow.bodies(first)):
            return
        given = self.reference(unit.reads)
        for name, feeds in self.a.body_runs(first, given):
            mine, theirs = attribute(first, name), attribute(second, name)
            ports = zip([*mine.input, *mine.output], [*theirs.input, *theirs.output], strict=False)
            links = {a.name: link(self.a, self.b, a.name, b.name) for a, b in ports}
            outputs = [port.name for port in mine.output]
            links |= {**self.setting.links, **self.links}
            yield Pair(self.setting, links, {**given, **feeds}, outputs)

    def _in_b(self, names: Iterable[str]) -> dict[str, str]:
        return {self.links[name].name: name for name in names if name in self.links}

    def _find_units(self) -> Iterator[Unit]:
        nodes = self.b.behind(self._in_b(self.outputs), start := self._in_b(self.start))
        made = flow.producers(nodes)
        in_b = {b: a for b, a in self._in_b(self.links).items() if b in made or b in start}
        # A graph is cut only at tensors, though an output may be a sequence or a map.
        kinds = {b: getattr(self.b.shapes.get(b), "kind", None) for b in in_b}
        cuts = {b: a for b, a in in_b.items() if b in start or kinds[b] in ("tensor", None)}
        cuts_in_a = {*cuts.values(), *self.start}
        for node in nodes:
            if own := [name for name in node.output if name in in_b and name not in start]:
                values = tuple(in_b[name] for name in own)
                reads = {cuts[name] for name in self.b.needs(own, cuts)}
                reads |= self.a.needs(values, cuts_in_a)
                yield Unit(values, frozenset(reads.difference(values)))

    def _fit(self, unit: Unit) -> None:
        for name in unit.values:
            if (found := self.links[name]).zero is not None and found.steps is None:
                stored = self.b.run([found.name], self.for_b(self.reference(unit.reads)))
                self.links[name] = found.fitted(self.reference([name])[name], stored[found.name])

    def _stages(self, on_b: set[Unit]) -> dict[int, list[Unit]]:
        """Runs that alternate between B (odd) and A (even). Stage 0 is left out, as it is known."""
        stages, levels = defaultdict[int, list[Unit]](list), dict[str, int]()
        for unit in self.units:
            level = max((levels.get(name, 0) for name in unit.reads), default=0)
            level += level % 2 != (unit in on_b)
            levels |= dict.fromkeys(unit.values, level)
            stages[level].append(unit)
        return {level: stages[level] for level in sorted(stages) if level}

    def _error(self, expected: Values, actual: Values) -> Error:
        setting = self.setting
        pairs = [setting.without_padding(name, expected[name], actual[name]) for name in expected]
        is_real = any(difference(*pair, setting.rounding) for pair in pairs)
        return Error(sum(relative_error(*pair) for pair in pairs), is_real)
