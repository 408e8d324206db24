"""One candidate inside its worker: loaded, checked against the default, and timed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortkit import runtime
from ortkit._util.text import format_names
from ortkit._util.workers import TaskFailed
from ortkit.accuracy import metrics
from ortkit.accuracy.tolerance import Tolerance, differing
from ortkit.bench.target import BenchTarget, open_target
from ortkit.engine import Engine
from ortkit.options import Options
from ortkit.session import model_of
from ortkit.timing.rounds import Round, round_runner, settle
from ortkit.tools.tune.reference import Example, ReferenceData


class CandidateFailed(TaskFailed):
    """A check rejected the candidate. `status` is the one that the report gives it."""


@dataclass(frozen=True)
class _Loaded:
    engine: Engine
    target: BenchTarget
    reference: ReferenceData


_loaded: list[_Loaded] = []  # one at most: it has to outlive the call that made it


def prepare() -> None:
    """Import this module and the runtime, so that no timeout has to cover that."""
    runtime.load()


def load(
    reference: ReferenceData, options: Options, callers: int
) -> tuple[Options, Mapping[str, str]]:
    """What took effect, and why the rest did not."""
    engine = Engine()
    target = open_target(engine, reference.model, options, callers)
    _loaded[:] = [_Loaded(engine, target, reference)]
    session, unapplied = target.session, dict(target.session.unapplied)
    if (placement := session.placement()) and not placement.get(session.provider):
        unapplied["provider"] = f"{session.provider} leaves every node to the CPU"
    return target.options, unapplied


def unload() -> None:
    while _loaded:
        _loaded.pop().engine.close()


def check(tolerance: Tolerance, *, with_variations: bool) -> None:
    """Raises CandidateFailed unless it answers as the default does."""
    target, reference = _loaded[0].target, _loaded[0].reference
    # Half precision is a loss that the user must ask for, with --lower-precision.
    own = model_of(target.session).config.precision
    tolerance = tolerance.at(reference.precision, own if own == "tf32" else "float32")
    requests = [example.feeds for example in reference.examples]
    # All at once, so that a batching pool merges them.
    answers = target.pool.map(requests) if target.pool else map(target.run, requests)
    _compare(reference.examples, answers, reference.random, tolerance, "")
    if with_variations:
        variations = reference.variations_within(target.options.dims)
        answers = (target.session.run(example.feeds) for example in variations)
        where = " on other shapes or masks than those timed"
        _compare(variations, answers, reference.random, tolerance, where)
    settle()


def time_round(first: int, count: int, callers: int) -> Round:
    """Times `count` requests, from number `first`. Returns once this process is idle."""
    call = _loaded[0].target.sending(_loaded[0].reference.requests, first)
    with round_runner(callers) as run_round:
        round_ = run_round(call, count)
    settle()
    return round_


def why_not_merging() -> str | None:
    pool = _loaded[0].target.pool
    return pool.stats().solo_reason if pool and pool.options.batching else None


def _compare(
    examples: Sequence[Example],
    answers: Iterable[Mapping[str, Any]],
    random: frozenset[str],
    tolerance: Tolerance,
    where: str,
) -> None:
    for (_, expected), actual in zip(examples, answers, strict=True):
        settled = {name: value for name, value in expected.items() if name not in random}
        if names := differing(settled, actual, tolerance):
            gap = _describe_gap(expected[names[0]], actual.get(names[0]))
            reason = f"It differs from the default in {format_names(names)}{where}{gap}."
            raise CandidateFailed("mismatch", reason)


def _describe_gap(expected: Any, actual: Any) -> str:
    """In the terms of --tolerance, where it can be."""
    arrays = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
    if not (arrays and expected.shape == actual.shape and metrics.is_float(expected)):
        return ""
    expected, actual, unlike = metrics.finite_parts(expected, actual)
    if unlike or not (size := metrics.largest(expected)):
        return ""
    return (
        f", by {metrics.largest(metrics.errors(expected, actual)) / size:.2g} of the largest value"
    )
