"""The requests that every candidate gets, and the default's outputs. Made in a worker."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from ortkit.bench.target import Feeds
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
from ortkit.tools.tune.goal import Goal

_MOST_ANSWERS, _MOST_ANSWER_BYTES = 32, 64 << 20
_SHARE_FOR_ANSWERS = 0.005  # of the budget: every candidate has to give them again


class Example(NamedTuple):
    feeds: Feeds
    outputs: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReferenceData:
    model: ModelSource
    requests: Sequence[Feeds]
    period: int
    """Any this many consecutive requests hold each shape in its proportion."""
    examples: Sequence[Example]
    """The first few requests, with their outputs."""
    variations: Sequence[Example]
    """Other shapes and masks that the default accepts, and which are never timed."""
    random: frozenset[str]
    """The outputs in which the default differs from itself."""
    judge: Judge
    """It has studied the examples."""
    precision: str
    """That in which the default's provider computes."""
    load_seconds: float
    """What the default's first load took."""
    named_dims: Sequence[tuple[str, int, str]]
    """An input, an axis of it, and the name of that dim."""

    def variations_within(self, dims: Mapping[str, int]) -> list[Example]:
        """Those that a model with these dims fixed is still meant to accept."""
        return [
            example
            for example in self.variations
            if all(
                example.feeds[name].shape[axis] == dims[dim]
                for name, axis, dim in self.named_dims
                if dim in dims and example.feeds.get(name) is not None
            )
        ]


@dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """What the search has to know of the model and its traffic."""

    reference: ReferenceData
    report: Tuning
    """So far it has only the goal, the model and its inputs."""
    seconds_per_request: float
    can_batch: bool
    sizes: Mapping[str, frozenset[int]]
    """The sizes that each named dim has in the requests."""
    batch_dims: frozenset[str]


def collect_model_info(
    model: ModelSource, default: Options, flags: InputFlags, goal: Goal
) -> ModelTraits:
    with Engine() as engine:
        start = perf_counter()
        session = engine.session(model, default)
        load_seconds = perf_counter() - start
        mix = find_mix(model, session, flags)
        is_set = isinstance(mix, SampleMix)
        requests = mix.requests() if goal.serves_many or is_set else _whole_feeds(mix)
        shares = ("",) if is_set else mix.shares  # a set's requests are in no order
        start = perf_counter()
        examples = list(_answer(session, requests, len(shares), goal.budget_s))
        seconds_per_request = (perf_counter() - start) / len(examples)
        random = random_outputs(session.run, examples)
        steady = {name: spec for name, spec in session.outputs.items() if name not in random}
        graph = model_of(session).original.graph
        judge = Judge(describe_outputs(session.inputs, steady, graph), Standard())
        judge.study(Answer(example.outputs) for example in examples)
        reference = ReferenceData(
            model=model,
            requests=requests,
            period=len(shares),
            examples=examples,
            variations=list(_vary(session, mix)),
            random=random,
            judge=judge,
            precision=model_of(session).config.precision,
            load_seconds=load_seconds,
            named_dims=list(_named_dims(session)),
        )
        axes = mix.first.batch_axes
        report = Tuning(
            environment=describe_environment(),
            model=ModelFacts.of(model),
            objective=goal.objective,
            max_p99_ms=goal.max_p99_ms,
            budget_s=goal.budget_s,
            inputs=mix.first.notes,
            shapes=tuple(filter(None, shares)),
            guesses=mix.guesses,
        )
        return ModelTraits(
            reference=reference,
            report=report,
            seconds_per_request=seconds_per_request,
            can_batch=bool(axes),
            sizes=_sizes(session, requests),
            batch_dims=frozenset(
                dim for name, axis, dim in reference.named_dims if axes.get(name) == axis
            ),
        )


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


def _sizes(session: Session, requests: Sequence[Feeds]) -> dict[str, frozenset[int]]:
    sizes: dict[str, frozenset[int]] = {}
    for name, axis, dim in _named_dims(session):
        seen = {feeds[name].shape[axis] for feeds in requests if feeds.get(name) is not None}
        sizes[dim] = sizes.get(dim, frozenset()) | seen
    return sizes
