"""The samples as requests, decoded once and kept on disk."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from ortkit._util.spool import Spool
from ortkit.analysis.state import Link
from ortkit.errors import InputError
from ortkit.measure.answers import Stream
from ortkit.measure.samples import Player, Sample, Stepping
from ortkit.model.source import ModelSource
from ortkit.samples import InputFlags, find_workload
from ortkit.samples.plan import Plan
from ortkit.samples.search import default_specs
from ortkit.samples.sets import SampleSet, given_samples
from ortkit.samples.traffic import mix_shapes, open_samples
from ortkit.samples.trial import REJECTIONS
from ortkit.session import Session, analysis_of

_MOST_SAMPLES, _MOST_BYTES = 10_000, 2 << 30
_FEWEST_STREAMS = 3  # one to calibrate on, and two to judge on
_EXAMPLE = "Give an iterable of feeds, such as [{'x': array}, {'x': another}]."


@dataclass(frozen=True)
class Requests:
    spool: Spool[Sample]
    streams: Sequence[Stream]
    description: str
    are_real: bool
    player: Callable[[Session], Player] = lambda session: Player(session.run)
    """Gives what runs the samples on a version."""
    links: Sequence[Link] = ()
    """The state that is carried from one run to the next."""
    timed: str = "a sample"
    generated: Sequence[str] = ()
    """The inputs that real samples lack, and that got made-up data."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The model's config.json."""
    outputs: Sequence[str] = ()
    """Those that are judged, if not all are."""
    are_decoded: bool = False
    """Whether each is an encoder's input, with all the steps of its decoder."""
    is_cut_by_budget: bool = False

    @property
    def how_to_get_more(self) -> str:
        return " A larger --budget allows more samples." * self.is_cut_by_budget


def read_requests(
    model: ModelSource,
    session: Session,
    flags: InputFlags,
    given: Any,
    links: Mapping[str, str] | None,
    into: Spool[Sample],
    most: int | None = None,
) -> Requests:
    """From the feeds `given`, or else from the flags. Repeats are left out, except in a stream."""
    most = min(most or _MOST_SAMPLES, _MOST_SAMPLES)
    with closing(Spool[dict[str, Any]]()) as kept:
        if given is None:
            samples = open_samples(model, session, flags)
        else:
            _keep(given, kept)
            samples = given_samples(kept, model, analysis_of(session), default_specs(session))
        if samples is None:
            return _generated(model, session, flags, into)
        plans, repeats = iter(_plans(session, samples, most)), list[str]()
        first = next(plans)
        stepping = Stepping(session, first[1], links)
        if stepping.has_streams:  # in which a gap or a dropped repeat would change the state
            used = _plans(session, samples, most, from_the_start=True)
        else:
            used = _distinct(chain([first], plans), repeats)
        streams = _store(stepping.samples(used, len(samples) // _FEWEST_STREAMS), into)
    remarks = [samples.how_read, *stepping.describe()]
    if repeats:
        remarks.append(f"Repeats left out: {len(repeats):,}.")
    if len(into) + len(repeats) < len(samples) and samples.whole is None:
        which = "from the start" if stepping.has_streams else "spread evenly"
        remarks.append(f"{len(into):,} of them were kept, {which}.")
    if with_nan := list(_holding_nan(into)):
        remarks.append(f"Samples that hold a NaN: {len(with_nan):,}, first {with_nan[0]}.")
    generated = stepping.generated(first[1])
    return Requests(
        into,
        streams,
        " ".join(remarks),
        True,
        lambda version: Player(version.run, stepping.links),
        stepping.links,
        "a step of decoding" if stepping.decodes else "a sample",
        generated,
        samples.model_config,
        is_cut_by_budget=len(into) + len(repeats) == most < min(len(samples), _MOST_SAMPLES),
    )


def _generated(
    model: ModelSource, session: Session, flags: InputFlags, into: Spool[Sample]
) -> Requests:
    workloads = mix_shapes(session, flags, None).workloads
    samples = (
        Sample(label or "generated", [each.feeds()], each.padding())
        for label, each in workloads.items()
    )
    return Requests(
        into, _store(samples, into), "None were given, so generated inputs were used.", False
    )


def _store(samples: Iterable[Sample], into: Spool[Sample]) -> list[Stream]:
    starts = []
    for sample in samples:
        index = into.append(sample)
        starts += [index] * (sample.empty_state is not None)
    return [range(*each) for each in pairwise([*starts, len(into)])]


def _holding_nan(samples: Iterable[Sample]) -> Iterator[str]:
    """Their labels. int8 has no NaN, so a layer that one reaches stays in float32."""
    for sample in samples:
        arrays = (v for step in sample.steps for v in step.values() if isinstance(v, np.ndarray))
        if any(each.dtype.kind == "f" and np.isnan(each).any() for each in arrays):
            yield sample.label


def _keep(given: Any, kept: Spool[dict[str, Any]]) -> None:
    """An iterable may be readable only once, may reuse its arrays, and may never end."""
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InputError(f"samples cannot be of type {type(given).__name__}. {_EXAMPLE}")
    for feeds in given:
        if not isinstance(feeds, Mapping):
            kind = type(feeds).__name__
            raise InputError(f"Sample {len(kept) + 1} is of type {kind}. {_EXAMPLE}")
        kept.append({n: np.asarray(v) if hasattr(v, "__array__") else v for n, v in feeds.items()})
        if len(kept) == _MOST_SAMPLES or kept.size > _MOST_BYTES:
            break


def _plans(
    session: Session, samples: SampleSet, most: int, *, from_the_start: bool = False
) -> Iterable[tuple[str, Plan]]:
    """Of more samples than fit, some are taken evenly, or else `from_the_start`."""

    def one_by_one() -> Iterator[tuple[str, Plan]]:
        with samples.naming(samples.first.label):
            first = find_workload(session, samples.flags_for(samples.first.feeds))
        fitting = _MOST_BYTES // len(pickle.dumps(first.plan.feeds()))
        count, completed = max(2, min(most, fitting)), samples.completed_as(first.plan)
        return islice(completed.plans(len(samples) if from_the_start else count), count)

    if samples.whole is None:
        return one_by_one()
    with suppress(*REJECTIONS):  # the flags, or the model, may need the file's rows together
        return one_by_one()
    return [("the whole file", find_workload(session, samples.flags_for(samples.whole)).plan)]


def _distinct(plans: Iterable[tuple[str, Plan]], repeats: list[str]) -> Iterator[tuple[str, Plan]]:
    """A repeat is no new evidence, and would put a calibration sample among those judged."""
    seen = set[bytes]()
    for label, plan in plans:
        if (digest := hashlib.sha256(pickle.dumps(plan.feeds())).digest()) in seen:
            repeats.append(label)
        else:
            seen.add(digest)
            yield label, plan
