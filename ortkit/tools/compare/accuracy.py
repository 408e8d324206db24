"""What each side does by itself, and how B's outputs are paired with A's for the judge."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ortkit._util.text import format_names
from ortkit.accuracy.tolerance import ROUNDING
from ortkit.analysis.coupling import Coupling, prove
from ortkit.bench.target import Feeds
from ortkit.measure.distance import distance
from ortkit.measure.judge import Answer, Judge, Standard, random_outputs
from ortkit.measure.outputs import Output
from ortkit.measure.summary import Summary
from ortkit.memory.spec import TensorSpec
from ortkit.report.formats.compare import Accuracy, BatchEffect, Comparison
from ortkit.samples import Workload
from ortkit.samples.trial import REJECTIONS
from ortkit.session import Session, analysis_of, model_of
from ortkit.tools.compare.sides import SideSpec

_ROWS, _ROWS_IF_SLOW, _SLOW_MS = 4, 2, 1000
_MOST_DOUBTS = 3


@dataclass(frozen=True)
class Behaviour:
    specs: Mapping[str, TensorSpec]
    precision: str
    random: frozenset[str]
    nan_by_run: Sequence[set[str]]
    """For each of several runs, the outputs that had a NaN."""


def observe(session: Session, requests: Sequence[Feeds]) -> Behaviour:
    nan_by_run = []

    def run(feeds: Feeds) -> Mapping[str, Any]:
        outputs = session.run(feeds)
        nan_by_run.append({name for name, value in outputs.items() if has_nan(value)})
        return outputs

    random = random_outputs(run, [(feeds, run(feeds)) for feeds in requests])
    return Behaviour(dict(session.outputs), model_of(session).config.precision, random, nan_by_run)


def has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(np.any(value != value))


def batch_effects(
    side: SideSpec,
    session: Session,
    workload: Workload,
    adapt: Callable[[Feeds], Feeds],
    random: Collection[str],
) -> Iterator[BatchEffect]:
    """The outputs in which a row's answer changes with the rows beside it.

    It is measured if the workload has different rows, and otherwise read from the graph.
    """
    axes = workload.batch_axes
    if not axes:
        return
    errors: dict[str, float | None] = {}
    is_measured = workload.generated or workload.rows > 1
    if is_measured:
        count = _ROWS if workload.first_run_ms < _SLOW_MS * workload.items else _ROWS_IF_SLOW
        try:
            feeds = workload.feeds(count)
            together = session.run(adapt(feeds))
            rows = [
                feeds | {name: np.take(feeds[name], [row], axis) for name, axis in axes.items()}
                for row in range(count)
            ]
            alone = [session.run(adapt(each)) for each in rows]
        except REJECTIONS:
            return  # it takes no batches
        tolerance = ROUNDING.at(model_of(session).config.precision)
        for name in together.keys() - set(random):
            joined = _joined([each[name] for each in alone], together[name])
            if joined is not None and not (gap := distance(joined, together[name], tolerance)).same:
                errors[name] = gap.max_error
    causes = _causes(session) if errors or not is_measured else {}
    for name in session.outputs:
        if name in (errors if is_measured else causes) and name not in random:
            yield BatchEffect(
                side=side.letter, name=name, max_error=errors.get(name), cause=causes.get(name, "")
            )


def _joined(alone: Sequence[Any], together: Any) -> Any:
    """The rows' outputs laid out as the batch's is, or None if that has no part for each row."""
    if isinstance(together, list):
        items = [item for each in alone for item in each]
        return items if len(items) == len(together) == len(alone) else None
    shape = together.shape if isinstance(together, np.ndarray) else ()
    for axis, size in enumerate(shape):
        one = (*shape[:axis], 1, *shape[axis + 1 :])
        if size == len(alone) and all(np.shape(each) == one for each in alone):
            return np.concatenate(alone, axis)
    return None


def _causes(session: Session) -> dict[str, str]:
    analysis = analysis_of(session)
    inputs = analysis.signature.inputs
    axes = {each.name: each.batch_axis for each in inputs if each.batch_axis is not None}
    faults = prove(analysis, axes, {}).faults if axes and analysis.graph else {}
    return {name: str(fault) for name, fault in faults.items() if isinstance(fault, Coupling)}


class Assessment:
    """Sums up each case's samples, and holds them to the limits.

    Args:
        outputs: A's, none of which has been studied.
        state: Those that each side feeds back to itself.
    """

    def __init__(
        self,
        a: Behaviour,
        b: Behaviour,
        outputs: Mapping[str, Output],
        standard: Standard,
        state: Sequence[str],
    ) -> None:
        self._a, self._b, self._outputs, self._given = a, b, outputs, standard.given
        self._partners = pair_names(a.specs, b.specs)
        steady = {name: outputs[name] for name in self._partners if not self._random_in(name)}
        standard = replace(standard, rounding=ROUNDING.at(a.precision, b.precision))
        self.judge = Judge(steady, standard, state)
        self._summaries: dict[str, Summary] = {}
        self._nans = Counter[tuple[str, str]]()  # in B's random outputs, by case and output

    def add(self, case: str, label: str, expected: Answer, actual: Mapping[str, Any]) -> None:
        if case not in self._summaries:
            self._summaries[case] = self.judge.summary()
        paired = {name: actual[b_name] for name, b_name in self._partners.items()}
        self._summaries[case].add(label, expected.outputs, paired, expected.padding)
        for name in paired.keys() - self.judge.outputs.keys():
            real = self._outputs[name].real(value := paired[name], expected.padding)
            self._nans[case, name] += has_nan(value if real is None else value[real])

    def added_to(self, report: Comparison) -> Comparison:
        outputs = tuple(each for case in self._summaries for each in self._accuracies(case))
        return replace(
            report,
            outputs=outputs,
            failures=(*report.failures, *self._failures(outputs)),
            warnings=(*report.warnings, *self._warnings(outputs), *self._doubts(report)),
        )

    def _accuracies(self, case: str) -> Iterator[Accuracy]:
        accuracy = partial(Accuracy, case=case, samples=self._summaries[case].samples)
        for name in self._a.specs:
            base = accuracy(name=name, agreement="differs")
            if name not in self._partners:
                yield replace(base, note="B has no such output")
                continue
            found = self._random(base) if self._random_in(name) else self._measured(base)
            renamed = f"B calls it {self._partners[name]!r}" * (self._partners[name] != name)
            yield replace(found, note="; ".join(filter(None, (found.note, renamed))))
        for name in self._b.specs:
            if name not in self._partners.values():
                yield accuracy(name=name, agreement="unpaired", note="only B has it")

    def _random_in(self, name: str) -> str:
        sides = ("A", name in self._a.random), ("B", self._partners[name] in self._b.random)
        return " and ".join(side for side, is_random in sides if is_random)

    def _random(self, base: Accuracy) -> Accuracy:
        name, b_name = base.name, self._partners[base.name]
        note = f"it changes from run to run in {self._random_in(name)}"
        in_a = any(name in each for each in self._a.nan_by_run)
        in_b = all(b_name in each for each in self._b.nan_by_run) and self._nans[base.case, name]
        if in_b and not in_a:  # chance does not explain that
            return replace(base, note=f"NaN in every run of B and in none of A; {note}")
        return replace(base, agreement="random", note=note)

    def _measured(self, base: Accuracy) -> Accuracy:
        output = self._summaries[base.case].outputs[base.name]
        notes = [output.note]
        if output.padded:
            notes.append(f"padding left out ({output.padded / output.values:.0%} of the values)")
        found = Accuracy.of(output, base.case, self.judge.limits[base.name])
        return replace(found, note="; ".join(filter(None, notes)))

    def _failures(self, outputs: Sequence[Accuracy]) -> Iterator[str]:
        for summary in self._summaries.values():
            yield from self.judge.failures(summary)
        limits = self.judge.limits
        for each in outputs if self._given else ():
            if each.agreement == "differs" and each.differing is None:
                yield f"Output {each.name!r} differs at {each.case}: {each.note}."
            elif (
                each.differing
                and limits[each.name].max_worst_channel
                and each.worst_channel is None
            ):
                yield (
                    f"Output {each.name!r} differs, on too few samples to measure its spread. "
                    "Give more with --inputs."
                )
        is_settled = all(each.agreement != "random" for each in outputs)
        if self._given.min_agreement is not None and is_settled and not self.judge.classified:
            yield "No output has classes for --min-agreement. Use --min-cosine or --tolerance."

    def _warnings(self, outputs: Sequence[Accuracy]) -> Iterator[str]:
        random = dict.fromkeys(each.name for each in outputs if each.agreement == "random")
        if random and self._given:
            yield f"No limit can be checked on a random output: {format_names(random)}."
        unlikely = [name for name in self.judge.classified if not self._outputs[name].has_classes]
        if unlikely and self._given.min_agreement is not None:
            yield (
                f"No output looks like class scores, but --min-agreement took "
                f"{format_names(unlikely)} for them. For embeddings, use --min-cosine."
            )

    def _doubts(self, report: Comparison) -> Iterator[str]:
        """What the default limits would say, or that the samples are too few for the user's."""
        summaries = [each for each in self._summaries.values() if each.samples > 1]
        if not any(output.differing for each in summaries for output in each.outputs.values()):
            return
        if self._given and self.judge.samples < (needed := self.judge.samples_needed):
            yield (
                f"These {self.judge.samples:,} samples are too few to show that other data keeps "
                f"to the limits too. That takes {needed:,}."
            )
        if not (self._given or report.metric):
            judge = self.judge.holding_to(replace(self.judge.standard, has_defaults=True))
            for failure in judge.failures(summaries[0])[:_MOST_DOUBTS]:
                yield f"{failure} To make that a failure, give --min-kept 0.99."


def pair_names(a: Collection[str], b: Collection[str]) -> dict[str, str]:
    """By name, and the rest in order if as many are left on each side."""
    only_a, only_b = [name for name in a if name not in b], [name for name in b if name not in a]
    renamed = dict(zip(only_a, only_b, strict=True)) if len(only_a) == len(only_b) else {}
    return {name: name for name in a if name in b} | renamed
