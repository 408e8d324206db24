"""The requests that a command runs: the user's samples, or else those of each shape asked for."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ortkit._util.text import format_shape, printable
from ortkit.errors import InputError
from ortkit.model.source import ModelSource
from ortkit.samples.flags import InputFlags, each_shape
from ortkit.samples.plan import Plan
from ortkit.samples.search import default_specs, find_workload
from ortkit.samples.sets import SampleSet, read_samples
from ortkit.samples.workload import Workload
from ortkit.session import Session, analysis_of

_MOST_HELD, _MOST_HELD_BYTES = 256, 256 << 20
# A batching pool checks merged runs until it has seen enough different rows agree.
_FEWEST_REQUESTS = 128


@dataclass(frozen=True)
class Mix:
    """Each shape goes by a label such as "length=8". A lone shape's label is empty."""

    workloads: Mapping[str, Workload]
    shares: tuple[str, ...]
    """The labels, each as often as its sizes were listed."""

    @property
    def first(self) -> Workload:
        return self.workloads[self.shares[0]]

    @property
    def guesses(self) -> tuple[str, ...]:
        """The guesses of all shapes. One that only some shapes needed starts with their label."""
        shared = set.intersection(*(set(each.guesses) for each in self.workloads.values()))
        lines = (
            guess if guess in shared else f"{label}: {guess}"
            for label, workload in self.workloads.items()
            for guess in workload.guesses
        )
        return tuple(dict.fromkeys(lines))

    def save(self, path: Path | None) -> Self:
        """Writes --save-inputs, if it was given. Of a set, that is the median sample."""
        if path and len(self.workloads) > 1 and not isinstance(self, SampleMix):
            raise InputError("--save-inputs holds one shape. Give each --dim one size.")
        if path:
            self.first.save(path)
        return self

    def requests(self) -> list[dict[str, Any]]:
        """Feeds that differ in their values, with each shape in its share."""
        requests: list[dict[str, Any]] = []
        held, wanted = 0, max(_FEWEST_REQUESTS, 0 if self.first.generated else self.first.items)
        while len(requests) < wanted and held < _MOST_HELD_BYTES:
            for label in self.shares:
                requests.append(self.workloads[label].request(len(requests)))
                held += sum(getattr(value, "nbytes", 0) for value in requests[-1].values())
        return requests


@dataclass(frozen=True)
class SampleMix(Mix):
    """A set of samples. Its workloads are of the median sample, the smallest and the largest."""

    samples: SampleSet
    held: Sequence[Plan]
    """The samples to time, shuffled, so that any stretch of them is like the whole set."""

    def requests(self) -> list[dict[str, Any]]:
        return [plan.feeds() for plan in self.held] * -(-_FEWEST_REQUESTS // len(self.held))


def find_mix(model: ModelSource, session: Session, flags: InputFlags) -> Mix:
    """What the flags ask for, with each workload seen to run. Raises InputError otherwise."""
    samples = open_samples(model, session, flags)
    if samples and samples.whole is None:
        return mix_samples(session, samples).save(flags.save_to)
    return mix_shapes(session, flags, samples).save(flags.save_to)


def open_samples(model: ModelSource, session: Session, flags: InputFlags) -> SampleSet | None:
    if flags.path is None:
        return None
    analysis, defaults = analysis_of(session), default_specs(session)
    return read_samples(
        flags.path, model, analysis, tokenizer=flags.tokenizer, defaults=defaults, flags=flags
    )


def mix_shapes(session: Session, flags: InputFlags, samples: SampleSet | None) -> Mix:
    """Each of the shapes in --shape at each of the sizes in --dim. `samples` is one request."""
    shapes = each_shape(replace(flags, stored=samples.whole) if samples else flags)
    workloads = {label: find_workload(session, one) for label, one in dict(shapes).items()}
    if samples:
        for workload in workloads.values():
            workload.guesses = (samples.description, *workload.guesses)
    return Mix(workloads, tuple(label for label, _ in shapes))


def mix_samples(session: Session, samples: SampleSet) -> SampleMix:
    """Each sample as a request of its own."""
    with samples.naming(samples.first.label):
        first = find_workload(session, samples.flags_for(samples.first.feeds))
    samples = samples.completed_as(first.plan)
    held = _held(samples, first.plan)
    remarks = [samples.description]
    if len(held) < len(samples):
        remarks.append(f"Timings use {len(held):,} of them, spread evenly.")
    groups, workloads = _typical(held), {}
    for group in groups:
        label, plan = group[0]
        with samples.naming(label):
            workload = first.of_samples(label, [plan for _, plan in group], remarks)
        workloads[_what_differs(plan, [each[0][1] for each in groups])] = workload
    plans = [plan for _, plan in held]
    random.Random(first.plan.overrides.seed).shuffle(plans)
    return SampleMix(workloads, tuple(workloads), samples, plans)


def _held(samples: SampleSet, first: Plan) -> list[tuple[str, Plan]]:
    most = max(2, min(_MOST_HELD, _MOST_HELD_BYTES // _bytes(first)))
    held, total = [], 0
    for label, plan in samples.plans(most):
        held.append((label, plan))
        if (total := total + _bytes(plan)) > _MOST_HELD_BYTES:
            break
    return held


def _bytes(plan: Plan) -> int:
    inputs = plan.signature.inputs
    return max(1, sum(math.prod(plan.shape(each)) * each.port.dtype.itemsize for each in inputs))


def _typical(held: Sequence[tuple[str, Plan]]) -> list[list[tuple[str, Plan]]]:
    """The samples with the median one's shapes, those with the smallest's and the largest's."""
    groups = defaultdict(list)
    for label, plan in held:
        groups[tuple(plan.shapes().items())].append((label, plan))
    by_size = sorted(groups, key=lambda shapes: _bytes(groups[shapes][0][1]))
    each = [shapes for shapes in by_size for _ in groups[shapes]]
    return [groups[shapes] for shapes in dict.fromkeys((each[len(each) // 2], each[0], each[-1]))]


def _what_differs(plan: Plan, plans: Sequence[Plan]) -> str:
    """A label such as "length=8", which is empty if there is one plan."""

    def dims(each: Plan) -> Iterator[str]:
        return (f"{name}={size}" for name, size in each.sizes.items())

    def shapes(each: Plan) -> Iterator[str]:
        return (f"{name}={format_shape(shape)}" for name, shape in each.shapes().items())

    are_alike = all(a.signature is b.signature for a, b in itertools.pairwise(plans))
    facts = dims if are_alike else shapes
    shared = set.intersection(*(set(facts(each)) for each in plans))
    return printable(" ".join(fact for fact in facts(plan) if fact not in shared))
