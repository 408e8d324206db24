"""One candidate inside its worker: loaded, checked against the default, and timed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ortkit import runtime
from ortkit._util.workers import TaskFailed
from ortkit.bench.target import BenchTarget, open_target
from ortkit.engine import Engine
from ortkit.measure.judge import Judge, Standard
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


def check(standard: Standard, *, with_variations: bool) -> None:
    """Raises CandidateFailed unless it answers as the default does."""
    target, reference = _loaded[0].target, _loaded[0].reference
    # Half precision is a loss that the user must ask for, with --lower-precision.
    own = model_of(target.session).config.precision
    rounding = standard.rounding.at(reference.precision, own if own == "tf32" else "float32")
    judge = reference.judge.holding_to(replace(standard, rounding=rounding))
    requests = [example.feeds for example in reference.examples]
    # All at once, so that a batching pool merges them.
    answers = target.pool.map(requests) if target.pool else map(target.run, requests)
    _hold(judge, reference.examples, answers, "")
    if with_variations:
        variations = reference.variations_within(target.options.dims)
        answers = (target.session.run(example.feeds) for example in variations)
        where = " on other shapes or masks than those timed"
        # The spread of the examples says nothing of other shapes.
        exact = Judge(
            {n: each.unstudied() for n, each in judge.outputs.items()},
            replace(judge.standard, has_defaults=False),
        )
        _hold(exact, variations, answers, where)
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


def _hold(
    judge: Judge, examples: Sequence[Example], answers: Iterable[Mapping[str, Any]], where: str
) -> None:
    summary = judge.summary()
    for number, (example, actual) in enumerate(zip(examples, answers, strict=True), 1):
        summary.add(f"request {number}", example.outputs, actual)
    if failures := judge.failures(summary):
        raise CandidateFailed("mismatch", f"It differs from the default{where}. {failures[0]}")
