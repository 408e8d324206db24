"""`compare --locate`: the nodes that make B's outputs differ from A's, and how to avoid them."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ortkit import ops
from ortkit._util.files import cache_moved_to
from ortkit._util.spool import Spool
from ortkit.accuracy.metrics import relative_error
from ortkit.accuracy.tolerance import ROUNDING
from ortkit.errors import OrtkitError
from ortkit.measure.samples import Player, Sample
from ortkit.memory.dtypes import ELEMENTS
from ortkit.model import flow
from ortkit.report.formats.compare import Accuracy, Cause, Comparison, Located, NonFinite
from ortkit.rewrite import bodies
from ortkit.rewrite.working import WorkingModel
from ortkit.samples.padding import real_values
from ortkit.session import Session, model_of
from ortkit.tools.compare.accuracy import pair_names
from ortkit.tools.compare.answers import OutputCheck
from ortkit.tools.compare.locating.explaining import LAYERS, explain, non_finite, origins
from ortkit.tools.compare.locating.links import find_links, link
from ortkit.tools.compare.locating.pair import Pair, Setting
from ortkit.tools.compare.locating.saving import save_smallest
from ortkit.tools.compare.locating.search import Suspect, find_suspects
from ortkit.tools.compare.locating.version import Values, Version
from ortkit.tools.compare.sides import SideSpec

_MOST_SAMPLES = 4  # each may show faults that the others do not
_NARROW = {each.code for each in ELEMENTS if each.bits < 32 and each.numpy_name != "bool"}
_MOST_LEFT_BY_KEEP_FLOAT = 0.5  # of the squared error


def locate(
    report: Comparison,
    check: OutputCheck,
    a: SideSpec,
    b: SideSpec,
    folder: Path,
    case: Path | None,
) -> Comparison:
    """`report`, whose outputs `check` has compared, with the causes.

    `folder` takes the working files, and is the caller's to remove. `case` is --save-case.
    """
    with (
        cache_moved_to(str(folder)),  # or hundreds of parts would push the user's models out of it
        closing(Spool[Any]()) as spool,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", RuntimeWarning)  # about parts, which the user never made
        return _Locator(check, a, b, folder, spool).add_to(report, case)


class _Locator:
    def __init__(
        self, check: OutputCheck, a: SideSpec, b: SideSpec, folder: Path, spool: Spool[Any]
    ) -> None:
        self._check, self._a, self._b, self._spool = check, a, b, spool
        self._models = [WorkingModel.copy_of(a.model, folder)] * 2
        if b.model != a.model:
            self._models[1] = WorkingModel.copy_of(b.model, folder)
        self._is_lowered = _narrow_weights(self._models[1]) > _narrow_weights(self._models[0])
        self._groups = count(1)

    def add_to(self, report: Comparison, case: Path | None) -> Comparison:
        label, pair = self._worst_sample(report.outputs, self._b)
        suspects = find_suspects(pair, is_lowered=self._is_lowered)
        causes = self._explain(suspects, label)
        located = Located(sample=label, non_finite=tuple(_non_finite(pair)))
        if suspects and self._is_lowered:
            located = _with_keep_float(located, suspects, causes)
        elif suspects and report.b.provider != "cpu":
            located = replace(located, cpu_nodes=self._cpu_nodes(report, suspects, causes))
        if case and save_smallest(suspects, case):
            located = replace(located, case=str(case))
        elif case:
            warning = "--save-case wrote nothing, as no part of the model fails alone."
            report = replace(report, warnings=(*report.warnings, warning))
        return replace(report, causes=tuple(causes), located=located)

    def _explain(self, suspects: Sequence[Suspect], label: str) -> list[Cause]:
        numbers = (next(self._groups) if len(each.units) > 1 else 0 for each in suspects)
        return [
            cause
            for each, number in zip(suspects, numbers, strict=True)
            for cause in explain(each, label, number, is_lowered=self._is_lowered)
        ]

    def _cpu_nodes(
        self, report: Comparison, suspects: list[Suspect], causes: list[Cause]
    ) -> tuple[str, ...]:
        """A setting with which B agrees on every sample, or nothing.

        Faults that other samples show on the way are appended to `suspects` and `causes`.
        """
        for _ in range(_MOST_SAMPLES):
            names = tuple(dict.fromkeys([*self._b.options.cpu_nodes, *_names_in_b(suspects)]))
            b = replace(self._b, options=self._b.options.replace(cpu_nodes=names))
            try:
                *_, again = self._check.reports(report, self._a, b)
                label, pair = self._worst_sample(again.outputs, b)
                more = find_suspects(pair, is_lowered=False)
            except OrtkitError:  # the provider cannot share the graph with the CPU in this way
                return ()
            if not more:
                return () if _differing(again.outputs) else names
            if set(names).issuperset(_names_in_b([*suspects, *more])):
                return ()
            suspects += more
            causes += self._explain(more, label)
        return ()

    def _worst_sample(self, outputs: Sequence[Accuracy], b: SideSpec) -> tuple[str, Pair]:
        """Its label, and both sides on its worst step. Only one side is loaded at a time."""
        check = self._check
        check.progress("locating the cause", 0)
        with self._a.loaded(check.engine, 1) as target:
            sample, steps = self._steps(target.session, outputs)
            first, specs = self._version(0, target.session), dict(target.session.outputs)
            precision = model_of(target.session).config.precision
        with b.loaded(check.engine, 1) as target:
            session = target.session
            second, partners = self._version(1, session), pair_names(specs, session.outputs)
            rounding = ROUNDING.at(precision, model_of(session).config.precision)

            def error(step: tuple[Values, Values]) -> float:
                actual = session.run(check.adapter.adapt(step[0]))
                return sum(relative_error(step[1][a], actual[b]) for a, b in partners.items())

            feeds = max(steps, key=error)[0]

        def without_padding(name: str, a: Any, b: Any) -> tuple[Any, Any]:
            real = real_values(a, b, specs[name], sample.padding) if name in specs else None
            return (a, b) if real is None else (a[real], b[real])

        sources = {in_a: in_b for in_b, in_a in check.adapter.sources.items()}
        ports = {name: name for name in feeds if name in second.weights} | sources | partners
        links = find_links(first, second)
        setting = Setting(first, second, links, rounding, without_padding, self._spool)
        at_ports = {name: link(first, second, name, in_b) for name, in_b in ports.items()}
        return sample.label, Pair(setting, links | at_ports, feeds, list(partners))

    def _version(self, side: int, session: Session) -> Version:
        return Version(self._check.engine, self._models[side], session.options)

    def _steps(
        self, session: Session, outputs: Sequence[Accuracy]
    ) -> tuple[Sample, list[tuple[Values, Values]]]:
        """A's runs of the sample that differs most, or else of one with a NaN, or the first."""
        worst = [each.worst[0] for each in _differing(outputs) if each.worst]
        worst.sort(key=lambda each: (each.max_error is not None, each.cosine or 0))
        label = worst[0].label if worst else None
        stepping, first = self._check.stepping, None
        player = Player(session.run, stepping.links)
        for sample in stepping.samples(self._check.cases.plans()):
            if label in (None, sample.label) or stepping.has_streams:
                steps = list(player.steps(sample))
                values = (value for _, found in steps for value in found.values())
                if label == sample.label or (label is None and any(map(non_finite, values))):
                    return sample, steps
                first = first or (sample, steps)
        assert first
        return first


def _differing(outputs: Sequence[Accuracy]) -> list[Accuracy]:
    return [each for each in outputs if each.agreement == "differs"]


def _narrow_weights(model: WorkingModel) -> int:
    """How many of its weights are numbers of fewer than 32 bits."""
    weights = (
        each for scope in bodies.scopes(model.proto.graph) for each in scope.graph.initializer
    )
    return sum(each.data_type in _NARROW for each in weights)


def _non_finite(pair: Pair) -> Iterator[NonFinite]:
    start = pair.reference(pair.start)
    in_b = [pair.links[name].name for name in pair.outputs]
    for side, version, outputs, given in (
        ("A", pair.a, pair.outputs, start),
        ("B", pair.b, in_b, pair.for_b(start)),
    ):
        if any(map(non_finite, version.run(outputs, given).values())):
            with suppress(OrtkitError):  # the causes still stand if a side refuses these parts
                yield from origins(side, version, outputs, given)


def _names_in_b(suspects: Sequence[Suspect]) -> list[str]:
    """The suspects' names for `cpu_nodes`.

    A node in a body is named by the outermost If, Loop or Scan, since those move as a whole. If
    every node of one operator is wrong, the operator's name stands for them all.
    """
    b, nodes = suspects[0].pair.b, dict[str, str]()
    for each in suspects:
        own = [each.owners[0][1]] if each.owners else each.pair.nodes(each.units)[1]
        nodes |= {flow.node_name(node): node.op_type for node in own if node.op_type != "Constant"}
    wrong, present = Counter(nodes.values()), Counter(node.op_type for node in b.model.nodes)
    whole = {op_type for op_type, number in wrong.items() if 1 < number == present[op_type]}
    return list(dict.fromkeys(kind if kind in whole else name for name, kind in nodes.items()))


def _with_keep_float(
    located: Located, suspects: Sequence[Suspect], causes: Sequence[Cause]
) -> Located:
    """With the layers to keep, if computing them as A does removes enough of the error."""
    left = 1.0
    for each in {id(each.pair): each.pair for each in suspects}.values():
        own = [suspect for suspect in suspects if suspect.pair is each]
        kept = {unit for suspect in own for unit in suspect.units}
        before, after = (each.effect([u for u in each.units if u not in out]) for out in ((), kept))
        left -= (1 - after.size / before.size) * own[0].pair_share
    left = max(left, 0)
    # Products that read one value, such as a query's and a key's, are lowered as one.
    nodes = (node for each in suspects for node in each.pair.nodes(each.units)[0])
    layers = (flow.node_name(node) for node in nodes if ops.has(node, LAYERS))
    names = tuple(dict.fromkeys([*(cause.node for cause in causes), *layers]))
    return replace(located, keep_float=names * (left <= _MOST_LEFT_BY_KEEP_FLOAT), error_left=left)
