"""Whether B gives what A gives, where it matters: not in padding, nor in what is random."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ortkit._util.text import format_names
from ortkit.accuracy.summary import Summary, Thresholds
from ortkit.accuracy.tolerance import ROUNDING
from ortkit.report.formats.compare import Accuracy, Comparison
from ortkit.samples.padding import Padding, real_values
from ortkit.tools.compare.behaviour import Behaviour, has_nan


class Assessment:
    """Sums up each case's samples, and holds them to the limits."""

    def __init__(self, a: Behaviour, b: Behaviour, thresholds: Thresholds) -> None:
        self._a, self._b, self._thresholds = a, b, thresholds
        self._partners = _pair_names(list(a.specs), list(b.specs))
        self._tolerance = ROUNDING.at(a.precision, b.precision)
        self._summaries = defaultdict[str, Summary](Summary)
        # By case and output: all values, those at padding, and the samples with a NaN in B.
        self._values, self._padded, self._nans = (Counter[tuple[str, str]]() for _ in range(3))

    def add(
        self,
        case: str,
        label: str,
        expected: Mapping[str, Any],
        actual: Mapping[str, Any],
        padding: Sequence[Padding],
    ) -> None:
        summary = self._summaries[case]
        summary.samples += 1
        for name, b_name in self._partners.items():
            first, second = expected[name], actual[b_name]
            real = real_values(first, second, self._a.specs[name], padding)
            if self._random_in(name):
                self._nans[case, name] += has_nan(second if real is None else second[real])
                continue
            summary.output(name).add(label, first, second, self._tolerance, real)
            self._values[case, name] += getattr(first, "size", 0)
            self._padded[case, name] += 0 if real is None else int((~real).sum())

    def added_to(self, report: Comparison) -> Comparison:
        outputs = tuple(each for case in self._summaries for each in self._outputs(case))
        return replace(
            report,
            outputs=outputs,
            failures=tuple(self._failures(outputs)),
            warnings=(*report.warnings, *self._warnings(outputs)),
        )

    def _outputs(self, case: str) -> Iterator[Accuracy]:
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
        summary, key = self._summaries[base.case], (base.case, base.name)
        output = summary.outputs[base.name]
        notes = [output.note]
        if padded := self._padded[key]:
            notes.append(f"padding left out ({padded / self._values[key]:.0%} of the values)")
        is_asked = self._thresholds.min_agreement is not None
        has_classes = output.has_classes or (is_asked and output in summary.classified())
        found = Accuracy.of(output, base.case, has_classes=has_classes)
        return replace(found, note="; ".join(filter(None, notes)))

    def _failures(self, outputs: Sequence[Accuracy]) -> Iterator[str]:
        for summary in self._summaries.values():
            yield from self._thresholds.failures(summary)
        for each in outputs if self._thresholds else ():
            if each.agreement == "differs" and each.differing is None:
                yield f"Output {each.name!r} differs at {each.case}: {each.note}."
        is_settled = all(each.agreement != "random" for each in outputs)
        has_none = is_settled and all(each.top_agreement is None for each in outputs)
        if self._thresholds.min_agreement is not None and has_none:
            yield "No output has classes for --min-agreement. Use --min-cosine or --tolerance."

    def _warnings(self, outputs: Sequence[Accuracy]) -> Iterator[str]:
        random = dict.fromkeys(each.name for each in outputs if each.agreement == "random")
        if random and self._thresholds:
            yield f"No limit can be checked on a random output: {format_names(random)}."
        judged = (each for summary in self._summaries.values() for each in summary.classified())
        unlikely = dict.fromkeys(each.name for each in judged if not each.has_classes)
        if unlikely and self._thresholds.min_agreement is not None:
            yield (
                f"No output looks like class scores, but --min-agreement took "
                f"{format_names(unlikely)} for them. For embeddings, use --min-cosine."
            )


def _pair_names(a: list[str], b: list[str]) -> dict[str, str]:
    """By name, and the rest in order if as many are left on each side."""
    only_a, only_b = [name for name in a if name not in b], [name for name in b if name not in a]
    renamed = dict(zip(only_a, only_b, strict=True)) if len(only_a) == len(only_b) else {}
    return {name: name for name in a if name in b} | renamed
