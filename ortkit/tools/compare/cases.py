"""What both sides are timed on, and the samples on which their outputs are compared."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from ortkit.bench.target import Feeds
from ortkit.model.source import ModelSource
from ortkit.samples import InputFlags, Mix, Workload
from ortkit.samples.plan import Plan
from ortkit.samples.sets import SampleSet
from ortkit.samples.traffic import SampleMix, mix_samples, mix_shapes, open_samples
from ortkit.samples.trial import REJECTIONS
from ortkit.session import Session
from ortkit.tools.compare.feeding import Adapter

# A comparison runs each case dozens of times. Quicker rows are mostly the cost of a call, which a
# batch pays only once.
_SLOWEST_BATCH_SECONDS, _QUICKEST_ROW_SECONDS = 1, 0.001


class SpeedCase(NamedTuple):
    """A row of the table of speeds. Its calls take the requests in turn."""

    name: str
    items: int
    requests: Sequence[Feeds]


@dataclass(frozen=True)
class Cases:
    timed: Sequence[SpeedCase]
    mix: Mix
    """Where those come from."""
    samples: SampleSet | None
    """None if each workload of `mix` is the only sample of its case."""

    @property
    def count(self) -> int:
        return len(self.samples or self.timed)

    def plans(self) -> Iterator[tuple[str, Plan]]:
        """The requests whose outputs are compared, each with its label."""
        if self.samples:
            return self.samples.plans(self.count)
        pairs = zip(self.timed, self.mix.workloads.values(), strict=True)
        return ((case.name, workload.plan) for case, workload in pairs)

    def plans_after_a_survey(self, count: int) -> Iterator[tuple[str, Plan]]:
        """As `plans`, but the first `count` are spread through the samples, which may be sorted."""
        surveyed = Counter[str]()
        for label, plan in self.samples.plans(count) if self.samples and self.count > count else ():
            surveyed[label] += 1
            yield label, plan
        for label, plan in self.plans():
            if surveyed[label]:
                surveyed[label] -= 1
            else:
                yield label, plan

    def case_of(self, label: str) -> str:
        return _name(self.samples) if self.samples else label


def find_cases(
    model: ModelSource, session: Session, flags: InputFlags, adapter: Adapter, *, varied: bool
) -> Cases:
    """A pool can verify its merged runs only if the requests in them are `varied`."""
    samples, alone = open_samples(model, session, flags), None
    if samples and samples.whole is None:
        return _one_by_one(mix_samples(session, samples))
    if samples and samples.whole and len(samples) > 1:
        with suppress(*REJECTIONS):  # the flags, or either model, may need the whole batch
            rows = mix_samples(session, samples)
            adapter.adapt(rows.first.feeds())
            alone = rows
        if alone and (not adapter.admits(samples.whole) or _is_too_slow_together(session, alone)):
            return _one_by_one(alone)
    mix = mix_shapes(session, flags, samples)
    timed = [_case(*each, varied=varied) for each in mix.workloads.items()]
    return Cases(timed, mix, alone.samples if alone else None)


def _one_by_one(mix: SampleMix) -> Cases:
    return Cases([SpeedCase(_name(mix.samples), mix.first.items, mix.requests())], mix, mix.samples)


def _name(samples: SampleSet) -> str:
    return f"{len(samples):,} sample{'s' * (len(samples) > 1)}"


def _is_too_slow_together(session: Session, rows: SampleMix) -> bool:
    feeds, start = rows.first.feeds(), perf_counter()
    session.run(feeds)
    seconds = perf_counter() - start
    return seconds > max(_QUICKEST_ROW_SECONDS, _SLOWEST_BATCH_SECONDS / len(rows.samples))


def _case(label: str, workload: Workload, *, varied: bool) -> SpeedCase:
    requests = Mix({label: workload}, (label,)).requests() if varied else [workload.feeds()]
    rows = (requests[0][name].shape[axis] for name, axis in workload.batch_axes.items())
    items = next(rows, workload.items)
    return SpeedCase(label or f"batch={items}", items, requests)
