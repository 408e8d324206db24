"""One candidate inside its worker: loaded, checked against the default, and timed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ortkit import runtime
from ortkit._util.workers import TaskFailed
from ortkit.bench.target import BenchTarget, open_target
from ortkit.engine import Engine
from ortkit.measure.judge import Judge, Standard
from ortkit.options import Options
from ortkit.session import model_of
from ortkit.timing.rounds import Round, round_runner, settle
from ortkit.tools.tune.reference import Example, Reference

# One at most: it has to outlive the call that made it.
_loaded: list[tuple[Engine, BenchTarget, Reference]] = []


def prepare() -> None:
    """Import this module and the runtime, so that no timeout has to cover that."""
    runtime.load()


def load(reference: Reference, options: Options, callers: int) -> tuple[Options, Mapping[str, str]]:
    """What took effect, and why the rest did not."""
    engine = Engine()
    target = open_target(engine, reference.model, options, callers)
    _loaded[:] = [(engine, target, reference)]
    session, unapplied = target.session, dict(target.session.unapplied)
    if (placement := session.placement()) and not placement.get(session.provider):
        unapplied["provider"] = f"{session.provider} leaves every node to the CPU"
    return target.options, unapplied


def unload() -> None:
    while _loaded:
        _loaded.pop()[0].close()


def check(standard: Standard, *, with_variations: bool) -> None:
    """Raises TaskFailed unless it answers as the default does."""
    [(_, target, reference)] = _loaded
    # Half precision is a loss that the user must ask for, with --lower-precision.
    own = model_of(target.session).config.precision
    rounding = standard.rounding.at(reference.precision, own if own == "tf32" else "float32")
    judge = reference.judge.holding_to(replace(standard, rounding=rounding))
    requests = [example.feeds for example in reference.examples]
    # All at once, so that a batching pool merges them.
    answers = target.pool.map(requests) if target.pool else map(target.run, requests)
    _hold(judge, reference.examples, answers, "")
    if with_variations:
        variations = list(reference.variations_within(target.options.dims))
        answers = (target.session.run(example.feeds) for example in variations)
        where = " on other shapes or masks than those timed"
        # The spread of the examples says nothing of other shapes.
        exact = Judge(
            {n: each.unstudied() for n, each in judge.outputs.items()},
            replace(judge.standard, has_defaults=False),
        )
        _hold(exact, variations, answers, where)
    settle()


def time_round(first: int, count: int, callers: int) -> tuple[Round, str | None]:
    """Times `count` requests, from number `first`. Returns once this process is idle.

    It also gives the reason, if a pool that should merge requests has stopped doing so.
    """
    [(_, target, reference)] = _loaded
    with round_runner(callers) as run_round:
        round_ = run_round(target.sending(reference.requests, first), count)
    settle()
    return round_, target.solo_reason()


def _hold(
    judge: Judge, examples: Sequence[Example], answers: Iterable[Mapping[str, Any]], where: str
) -> None:
    summary = judge.summary()
    for number, (example, actual) in enumerate(zip(examples, answers, strict=True), 1):
        summary.add(f"request {number}", example.outputs, actual)
    if failures := judge.failures(summary):
        raise TaskFailed("mismatch", f"It differs from the default{where}. {failures[0]}")
