"""What one side does by itself: which outputs are random, and which depend on their batch."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortkit.accuracy.tolerance import ROUNDING
from ortkit.analysis.coupling import Coupling, prove
from ortkit.bench.target import Feeds
from ortkit.measure.distance import distance
from ortkit.measure.judge import random_outputs
from ortkit.memory.spec import TensorSpec
from ortkit.report.formats.compare import BatchEffect
from ortkit.samples import Workload
from ortkit.samples.trial import REJECTIONS
from ortkit.session import Session, analysis_of, model_of
from ortkit.tools.compare.sides import SideSpec

_ROWS, _ROWS_IF_SLOW, _SLOW_MS = 4, 2, 1000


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
