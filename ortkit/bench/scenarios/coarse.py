"""`coarse`: the model scores every candidate, against a Cascade with a cheap first stage."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit._util.text import format_names
from ortkit.bench.scenarios.base import Case, Context, Outcome, or_not_applicable
from ortkit.bench.settings import DEFAULT_CANDIDATES
from ortkit.bench.stats import speedup
from ortkit.bench.target import BenchTarget, Feeds
from ortkit.report.formats.bench import Finding, Result
from ortkit.samples import NotApplicable, Workload
from ortkit.serving import Cascade


def run_coarse(context: Context) -> Outcome:
    settings, axes = context.settings, context.workload.batch_axes
    count = settings.candidates or DEFAULT_CANDIDATES
    context.require_batch_dim()
    _cheap_inputs(context, context.workload.feeds())  # a reason found here costs least
    context.admit(
        count,
        count + count // 4 + settings.keep,
        asked_for=settings.candidates is not None,
        flag="--candidates",
    )
    with or_not_applicable(f"the model fails on {count} candidates"):
        rows = context.workload.feeds(count + 1)  # the last is the query
        fine = _Stage(context.target, rows, axes, count)
        scores = fine.score(fine.candidates)
    cheap_rows, cheap_label = _cheap_inputs(context, rows)
    with or_not_applicable(f"the cheap stage ({cheap_label}) fails on {count} candidates"):
        cheap = _Stage(context.coarse_target or context.target, cheap_rows, axes, count)
        cascade = Cascade(
            # The cheap stage's inputs were made beforehand, like every other case's.
            lambda _: cheap.score(cheap.candidates),
            fine.score,
            keep=settings.keep,
            threshold=settings.keep,
            batch_axes=axes,
        )
        kept = cascade.rank(fine.candidates).indices

    full, cascaded = context.measure(
        [
            Case("full", count, lambda: np.argsort(-fine.score(fine.candidates))),
            Case("cascade", count, partial(cascade.rank, fine.candidates)),
        ]
    )
    finding = _finding(context, full, cascaded, cheap_label, scores, kept)
    return Outcome([full, cascaded], [finding])


def _cheap_inputs(context: Context, feeds: Feeds) -> tuple[Feeds, str]:
    """The cheap stage's form of `feeds`, and what makes it cheap."""
    if context.coarse_target is None:
        try:
            return context.workload.shorten(feeds)
        except NotApplicable as reason:
            raise NotApplicable(f"{reason}; give --coarse-model") from reason
    specs = context.coarse_target.session.inputs
    missing = [name for name, spec in specs.items() if name not in feeds and not spec.optional]
    if missing:
        raise NotApplicable(
            f"--coarse-model needs {format_names(missing)}, but the model's inputs are "
            f"{format_names(feeds)}"
        )
    return {name: feeds[name] for name in specs if name in feeds}, "--coarse-model"


def _take(feeds: Feeds, axes: Mapping[str, int], rows: list[int]) -> Feeds:
    return {
        name: np.take(value, rows, axes[name]) if name in axes else value
        for name, value in feeds.items()
    }


def _finding(
    context: Context,
    full: Result,
    cascaded: Result,
    cheap_label: str,
    scores: NDArray[Any],
    kept: NDArray[Any],
) -> Finding:
    count, keep, generated = len(scores), len(kept), context.workload.generated
    best = np.argsort(-scores, kind="stable")[:keep]
    # By score, not by index: of two rows that tie, either one will do.
    found = int(np.sum(scores[kept] >= scores[best[-1]]))
    same_best = bool(scores[kept[0]] >= scores[best[0]])
    ranked = bool(scores.min() < scores.max())

    speed, values = speedup(full, cascaded, "the cascade")
    summary = f"{speed} (cheap stage: {cheap_label}). "
    if ranked:
        summary += (
            f"It kept {found} of the model's best {keep} (chance: {keep * keep / count:.1f}) "
            f"and {'ranked the same one' if same_best else 'ranked another'} first"
        )
        summary += _caveat(context.workload, count)
    else:
        summary += "Every candidate scored the same, so there is no ranking to agree with."
    values |= {
        "cheap_stage": cheap_label,
        "keep": keep,
        "agreement": found / keep if ranked else None,
        "same_best": same_best if ranked else None,
        "generated_inputs": generated,
    }
    return Finding(context.scenario, summary, values)


def _caveat(workload: Workload, count: int) -> str:
    if workload.generated:
        return ", on generated inputs, which say little about real ones."
    if workload.items <= count:
        return f", on repeats of {workload.items} rows. Give {count + 1} rows in --inputs."
    return "."


class _Stage:
    """Any model as a ranking stage. `rows` has `count` candidates, and then the query.

    A row's score is its output if that is one number, else its cosine, pooled, to the query's.
    The output is the model's first one that holds numbers.
    """

    def __init__(
        self, target: BenchTarget, rows: Feeds, axes: Mapping[str, int], count: int
    ) -> None:
        axes = {name: axis for name, axis in axes.items() if name in rows}
        if not axes:
            raise NotApplicable("none of the inputs has a row for each candidate")
        query, self.candidates = _take(rows, axes, [count]), _take(rows, axes, list(range(count)))
        self._run = target.run
        self._counted_input = next(iter(axes.items()))
        self._output = _first_numeric_output(target)
        self._declared = target.session.outputs[self._output].shape or ()
        self._query = np.asarray(self._run(query)[self._output], np.float32)
        if not self._query.size:
            raise NotApplicable(f"the output {self._output!r} is empty, so it gives no score")

    def score(self, feeds: Feeds) -> NDArray[np.float32]:
        name, input_axis = self._counted_input
        output = np.asarray(self._run(feeds)[self._output], np.float32)
        axis = self._batch_axis(output, feeds[name].shape[input_axis])
        if output.size == output.shape[axis]:
            return np.nan_to_num(output.reshape(-1))
        with np.errstate(all="ignore"):
            return _cosines(self._pooled(output, axis), self._pooled(self._query, axis)[0])

    def _batch_axis(self, output: NDArray[Any], rows: int) -> int:
        if output.ndim == self._query.ndim and output.size:
            for axis, sizes in enumerate(zip(self._query.shape, output.shape, strict=True)):
                if sizes == (1, rows):
                    return axis
        raise NotApplicable(f"the output {self._output!r} has no row for each item to score")

    def _pooled(self, output: NDArray[np.float32], batch_axis: int) -> NDArray[np.float32]:
        """[rows, features]: the mean over every other axis."""
        others = [axis for axis in range(output.ndim) if axis != batch_axis]
        # Free dims are places, such as tokens or pixels. The last fixed one holds the features.
        fixed = [axis for axis in others if self._is_fixed(axis) and output.shape[axis] > 1]
        features = (fixed or others)[-1]
        pooled = output.mean(tuple(axis for axis in others if axis != features), np.float32)
        return np.asarray(pooled if batch_axis < features else pooled.T)

    def _is_fixed(self, axis: int) -> bool:
        return axis < len(self._declared) and isinstance(self._declared[axis], int)


def _cosines(rows: NDArray[np.float32], query: NDArray[np.float32]) -> NDArray[np.float32]:
    width = min(rows.shape[1], len(query))  # outputs such as audio vary in length
    rows, query = rows[:, :width], query[:width]
    # Not a matrix product: BLAS would start threads that compete with the runtime's.
    dots = (rows * query).sum(axis=1)
    norms = np.sqrt(np.square(rows).sum(axis=1) * np.square(query).sum())
    return np.asarray(np.nan_to_num(dots / norms), np.float32)


def _first_numeric_output(target: BenchTarget) -> str:
    for name, spec in target.session.outputs.items():
        if spec.kind == "tensor" and spec.dtype != np.dtype(object):
            return name
    raise NotApplicable("no output is a tensor of numbers, so there is no score to rank by")
