"""Whether B gives what A gives, where it matters: not in padding, nor in what is random."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ortkit.accuracy.distance import distance
from ortkit.accuracy.tolerance import ROUNDING, differing
from ortkit.bench.target import BenchTarget, Feeds
from ortkit.memory.spec import TensorSpec
from ortkit.report.formats.compare import Accuracy
from ortkit.samples.padding import Padding
from ortkit.session import model_of

_REPEATS = 3  # a random label may well come up twice


@dataclass(frozen=True)
class Answer:
    """One side's outputs for one case."""

    values: Mapping[str, Any]
    specs: Mapping[str, TensorSpec]
    random: frozenset[str]
    """The outputs that changed when the same feeds ran again."""
    runs_with_nan: Counter[str]
    precision: str

    @classmethod
    def of(cls, target: BenchTarget, feeds: Feeds) -> Self:
        values = target.run(feeds)
        random, runs_with_nan = set[str](), Counter(_with_nan(values))
        for _ in range(_REPEATS):
            again = target.run(feeds)
            random.update(differing(values, again))
            runs_with_nan.update(_with_nan(again))
        precision = model_of(target.session).config.precision
        return cls(
            values, dict(target.session.outputs), frozenset(random), runs_with_nan, precision
        )


def _with_nan(values: Mapping[str, Any]) -> list[str]:
    return [name for name, value in values.items() if _has_nan(value)]


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(np.any(value != value))


def assess(case: str, a: Answer, b: Answer, padding: Sequence[Padding]) -> Iterator[Accuracy]:
    partners = _pair_names(list(a.values), list(b.values))
    for name in a.values:
        if name in partners:
            yield _assess_pair(case, name, partners[name], a, b, padding)
        else:
            yield Accuracy(name=name, case=case, agreement="differs", note="B has no such output")
    for name in b.values:
        if name not in partners.values():
            yield Accuracy(name=name, case=case, agreement="unpaired", note="only B has it")


def _pair_names(a: list[str], b: list[str]) -> dict[str, str]:
    """By name, and the rest in order if as many are left on each side."""
    only_a, only_b = [name for name in a if name not in b], [name for name in b if name not in a]
    renamed = dict(zip(only_a, only_b, strict=True)) if len(only_a) == len(only_b) else {}
    return {name: name for name in a if name in b} | renamed


def _assess_pair(
    case: str, name: str, b_name: str, a: Answer, b: Answer, padding: Sequence[Padding]
) -> Accuracy:
    notes = [] if name == b_name else [f"B calls it {b_name!r}"]
    sides = [
        side for side, random in (("A", name in a.random), ("B", b_name in b.random)) if random
    ]
    first, second = a.values[name], b.values[b_name]
    if (real := _real_values(first, second, a.specs[name], padding)) is not None:
        first, second = first[real], second[real]
    if sides:
        notes.append(f"it changes from run to run in {' and '.join(sides)}")
        only_in_b = b.runs_with_nan[b_name] > _REPEATS and not a.runs_with_nan[name]
        if only_in_b and _has_nan(second):  # chance does not explain that
            notes.insert(0, "NaN in every run of B and in none of A")
            return Accuracy(name=name, case=case, agreement="differs", note="; ".join(notes))
        return Accuracy(name=name, case=case, agreement="random", note="; ".join(notes))
    if real is not None:
        notes.append(f"padding left out ({1 - real.mean():.0%} of the values)")
    found = distance(first, second, ROUNDING.at(a.precision, b.precision))
    return Accuracy(
        name=name,
        case=case,
        agreement="same" if found.same else "differs",
        max_error=found.max_error,
        cosine=found.cosine,
        note="; ".join(filter(None, [found.note, *notes])),
    )


def _real_values(a: Any, b: Any, spec: TensorSpec, padding: Sequence[Padding]) -> Any:
    """True where the output is not at a padded position, or None if none of it is."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
        return None
    real = np.ones(a.shape, bool)
    for each, axis in _padded_axes(a.shape, spec, padding):
        others = [other for other in range(1, a.ndim) if other != axis]
        real &= np.expand_dims(each.real, others)
    return None if real.all() else real


def _padded_axes(
    shape: tuple[int, ...], spec: TensorSpec, padding: Sequence[Padding]
) -> list[tuple[Padding, int]]:
    """A mask that matches an axis by its dim's name overrules those that match only by length."""
    found = [(each, axis) for each in padding for axis in each.axes_in(shape, spec.shape)]
    dims = dict(enumerate(spec.shape or ()))
    named = [(each, axis) for each, axis in found if each.dim and dims.get(axis) == each.dim]
    return named or found
