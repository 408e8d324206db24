"""The samples as requests, decoded once and kept on disk, and their division into two sets."""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ortkit._util.spool import Spool
from ortkit.errors import InputError, OrtkitError
from ortkit.model.source import ModelSource
from ortkit.samples import InputFlags, find_workload
from ortkit.samples.padding import Padding, find_padding
from ortkit.samples.plan import Plan
from ortkit.samples.sets import SampleSet, given_samples
from ortkit.samples.traffic import default_specs, mix_shapes, open_samples
from ortkit.samples.trial import REJECTIONS
from ortkit.session import Session

_MOST_SAMPLES, _MOST_BYTES = 10_000, 2 << 30
_CALIBRATION_SHARE, _MOST_FOR_CALIBRATION = 1 / 3, 256
_FEWEST_JUDGED, _PACED = 16, 4
_MOST_TIMED, _TIMED_SECONDS = 32, 1
_EXAMPLE = "Give an iterable of feeds, such as [{'x': array}, {'x': another}]."


class StoredSample(NamedTuple):
    label: str
    feeds: dict[str, Any]
    padding: Sequence[Padding]


@dataclass(frozen=True)
class Requests:
    spool: Spool[StoredSample]
    description: str
    are_real: bool
    calibration: Sequence[int] = ()
    """The indices of those to calibrate on."""
    judged: Sequence[int] = ()
    timed: Sequence[int] = ()

    def divided(self, session: Session, seconds: float, *, calibrates: bool) -> Requests:
        """At random, since files are often sorted. Running all those judged takes `seconds`."""
        count = len(self.spool)
        order = random.Random(0).sample(range(count), count)
        pace = max(fmean(_seconds(session, self.spool[index]) for index in order[:_PACED]), 1e-6)
        most = max(_FEWEST_JUDGED, int(seconds / pace))
        taken = min(round(count * _CALIBRATION_SHARE), _MOST_FOR_CALIBRATION, most) * calibrates
        judged = order[taken:][:most]
        timed = judged[: max(1, min(_MOST_TIMED, int(_TIMED_SECONDS / pace)))]
        return replace(self, calibration=order[:taken], judged=judged, timed=timed)

    def feeds(self, indices: Iterable[int]) -> Iterator[dict[str, Any]]:
        return (self.spool[index].feeds for index in indices)


def read_requests(
    model: ModelSource, session: Session, flags: InputFlags, given: Any, into: Spool[StoredSample]
) -> Requests:
    """From the feeds `given`, or else from the flags. Repeats are left out."""
    with closing(Spool[dict[str, Any]]()) as kept:
        if given is None:
            samples = open_samples(model, session, flags)
        else:
            _keep(given, kept)
            samples = given_samples(kept, model, session.inputs, default_specs(session))
        if samples is None:
            workloads = mix_shapes(model, session, flags, None).workloads
            _add(((label or "generated", each.plan) for label, each in workloads.items()), into)
            return Requests(into, "None were given, so generated inputs were used.", are_real=False)
        repeats = _add(_plans(model, session, samples), into)
    remarks = [samples.description]
    if repeats:
        remarks.append(f"Repeats left out: {repeats:,}.")
    if len(into) + repeats < len(samples) and samples.whole is None:
        remarks.append(f"{len(into):,} of them were kept, spread evenly.")
    if with_nan := list(_holding_nan(into)):
        remarks.append(f"Samples that hold a NaN: {len(with_nan):,}, first {with_nan[0]}.")
    return Requests(into, " ".join(remarks), are_real=True)


def run_original(session: Session, request: StoredSample) -> dict[str, Any]:
    """An error here is the sample's fault, so it names the sample."""
    try:
        return session.run(request.feeds)
    except OrtkitError as error:
        error.args = (f"The model fails on {request.label}: {error}",)
        raise


def _holding_nan(requests: Spool[StoredSample]) -> Iterator[str]:
    """Their labels. int8 has no NaN, so a layer that one reaches stays in float32."""
    for label, feeds, _ in (requests[index] for index in range(len(requests))):
        arrays = (each for each in feeds.values() if isinstance(each, np.ndarray))
        if any(each.dtype.kind == "f" and np.isnan(each).any() for each in arrays):
            yield label


def _seconds(session: Session, request: StoredSample) -> float:
    run_original(session, request)  # the first run of a shape is slower
    started = perf_counter()
    session.run(request.feeds)
    return perf_counter() - started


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


def _plans(model: ModelSource, session: Session, samples: SampleSet) -> Iterable[tuple[str, Plan]]:
    if samples.whole is None:
        return _one_by_one(model, session, samples)
    with suppress(*REJECTIONS):  # the flags, or the model, may need the file's rows together
        return _one_by_one(model, session, samples)
    return [
        ("the whole file", find_workload(model, session, samples.flags_for(samples.whole)).plan)
    ]


def _one_by_one(
    model: ModelSource, session: Session, samples: SampleSet
) -> Iterator[tuple[str, Plan]]:
    with samples.naming(samples.first.label):
        first = find_workload(model, session, samples.flags_for(samples.first.feeds))
    fitting = _MOST_BYTES // len(pickle.dumps(first.plan.feeds()))
    return samples.completed_as(first.plan).plans(max(2, min(_MOST_SAMPLES, fitting)))


def _add(plans: Iterable[tuple[str, Plan]], into: Spool[StoredSample]) -> int:
    """Returns the number of repeats. They would put calibration's samples among those judged."""
    seen, repeats = set[bytes](), 0
    for label, plan in plans:
        feeds = plan.feeds()
        if (digest := hashlib.sha256(pickle.dumps(feeds)).digest()) in seen:
            repeats += 1
        else:
            seen.add(digest)
            into.append(StoredSample(label, feeds, list(find_padding(plan))))
    return repeats
