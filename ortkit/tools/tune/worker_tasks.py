"""What runs in a worker: studying the default, and loading, checking and timing a candidate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from ortkit import runtime
from ortkit._util.workers import TaskFailed
from ortkit.bench.target import BenchTarget, Feeds, open_target
from ortkit.engine import Engine
from ortkit.measure.judge import Answer, Judge, Standard, describe_outputs, random_outputs
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.environment import describe_environment
from ortkit.report.formats.bench import ModelFacts
from ortkit.report.formats.tune import Tuning
from ortkit.samples import InputFlags, Mix, find_mix
from ortkit.samples.traffic import SampleMix
from ortkit.samples.trial import REJECTIONS
from ortkit.session import Session, model_of
from ortkit.timing.rounds import Round, round_runner, settle
from ortkit.tools.tune.goal import Goal

_MOST_ANSWERS, _MOST_ANSWER_BYTES = 32, 64 << 20
_SHARE_FOR_ANSWERS = 0.005  # of the budget: every candidate has to give them again

# One at most: it has to outlive the call that made it.
_loaded: list[tuple[Engine, BenchTarget, "Reference"]] = []


class Example(NamedTuple):
    feeds: Feeds
    outputs: Mapping[str, Any]


class Reference:
    """What the search has to know of the model and its traffic."""

    def __init__(self, model: ModelSource, default: Options, flags: InputFlags, goal: Goal) -> None:
        self.model = model
        with Engine() as engine:
            start = perf_counter()
            session = engine.session(model, default)
            self.load_seconds = perf_counter() - start
            mix = find_mix(model, session, flags)
            is_set = isinstance(mix, SampleMix)
            shares = ("",) if is_set else mix.shares  # a set's requests are in no order
            self.period = len(shares)
            """Any this many consecutive requests hold each shape in its proportion."""
            self.requests = mix.requests() if goal.serves_many or is_set else _whole_feeds(mix)
            start = perf_counter()
            self.examples = list(_answer(session, self.requests, self.period, goal.budget_s))
            """The first few requests, with their outputs."""
            self.seconds_per_request = (perf_counter() - start) / len(self.examples)
            self.variations = list(_vary(session, mix))
            """Other shapes and masks that the default accepts, and which are never timed."""
            self.random = random_outputs(session.run, self.examples)
            """The outputs in which the default differs from itself."""
            steady = {
                name: spec for name, spec in session.outputs.items() if name not in self.random
            }
            graph = model_of(session).original.graph
            self.judge = Judge(describe_outputs(session.inputs, steady, graph), Standard())
            self.judge.study(Answer(example.outputs) for example in self.examples)
            self.precision = model_of(session).config.precision
            self._named_dims = list(_named_dims(session))
        axes = mix.first.batch_axes
        self.can_batch = bool(axes)
        self.batch_dims = {dim for name, axis, dim in self._named_dims if axes.get(name) == axis}
        self.report = Tuning(
            environment=describe_environment(),
            model=ModelFacts.of(model),
            objective=goal.objective,
            max_p99_ms=goal.max_p99_ms,
            budget_s=goal.budget_s,
            inputs=mix.first.notes,
            shapes=tuple(filter(None, shares)),
            guesses=mix.guesses,
        )

    def sizes(self, requests: Sequence[Feeds]) -> dict[str, set[int]]:
        """The sizes that each named dim has in these requests."""
        sizes = defaultdict[str, set[int]](set)
        for name, axis, dim in self._named_dims:
            sizes[dim] |= {
                each[name].shape[axis] for each in requests if each.get(name) is not None
            }
        return sizes

    def variations_within(self, dims: Mapping[str, int]) -> Iterator[Example]:
        """Those that a model with these dims fixed is still meant to accept."""
        for example in self.variations:
            sizes = self.sizes([example.feeds])
            if all(sizes[dim] <= {dims[dim]} for dim in dims.keys() & sizes.keys()):
                yield example


def _whole_feeds(mix: Mix) -> list[Feeds]:
    return [mix.workloads[label].feeds() for label in mix.shares]


def _answer(
    session: Session, requests: Sequence[Feeds], fewest: int, budget_s: float
) -> Iterator[Example]:
    enough_at, held = perf_counter() + _SHARE_FOR_ANSWERS * budget_s, 0
    for count, feeds in enumerate(requests, 1):
        outputs = session.run(feeds)
        yield Example(feeds, outputs)
        held += sum(getattr(value, "nbytes", 0) for value in outputs.values())
        enough = count >= _MOST_ANSWERS or held > _MOST_ANSWER_BYTES or perf_counter() > enough_at
        if enough and count % fewest == 0:
            return


def _vary(session: Session, mix: Mix) -> Iterator[Example]:
    largest = max(
        mix.workloads.values(), key=lambda each: sum(math.prod(note.shape) for note in each.notes)
    )
    for feeds in largest.variations():
        with suppress(*REJECTIONS):
            yield Example(feeds, session.run(feeds))


def _named_dims(session: Session) -> Iterator[tuple[str, int, str]]:
    for name, spec in session.inputs.items():
        for axis, dim in enumerate(spec.shape or ()):
            if spec.kind == "tensor" and isinstance(dim, str):
                yield name, axis, dim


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
