"""Pairing B's outputs with A's for the judge, and reporting those that it cannot judge."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ortkit._util.text import format_names
from ortkit.accuracy.tolerance import ROUNDING
from ortkit.measure.judge import Answer, Judge, Standard
from ortkit.measure.outputs import Output
from ortkit.measure.summary import Summary
from ortkit.report.formats.compare import Accuracy, Comparison
from ortkit.tools.compare.behaviour import Behaviour, has_nan

_MOST_DOUBTS = 3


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
        samples = self._summaries[case].samples
        for name in self._a.specs:
            base = Accuracy(name=name, case=case, agreement="differs", samples=samples)
            if name not in self._partners:
                yield replace(base, note="B has no such output")
                continue
            found = self._random(base) if self._random_in(name) else self._measured(base)
            renamed = f"B calls it {self._partners[name]!r}" * (self._partners[name] != name)
            yield replace(found, note="; ".join(filter(None, (found.note, renamed))))
        for name in self._b.specs:
            if name not in self._partners.values():
                yield Accuracy(
                    name=name,
                    case=case,
                    agreement="unpaired",
                    samples=samples,
                    note="only B has it",
                )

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
