"""Running every sample on both sides, as each would serve it, in constant memory."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from ortkit.bench.runner import Progress
from ortkit.bench.target import BenchTarget, Feeds
from ortkit.engine import Engine
from ortkit.errors import InputError, OrtkitError
from ortkit.measure.judge import Answer, Standard, describe_outputs
from ortkit.measure.samples import Player, Sample, Stepping
from ortkit.report.formats.compare import BatchEffect, Comparison
from ortkit.session import model_of
from ortkit.tools.compare.accuracy import Assessment, Behaviour, batch_effects, observe
from ortkit.tools.compare.cases import Cases
from ortkit.tools.compare.feeding import Adapter
from ortkit.tools.compare.sides import SideSpec

_OBSERVED = 4  # samples
# A sample is measured against the spread and the commonest class so far. So a turn is long enough
# to show those, and the clock has no say in it.
_FEWEST_HELD, _FIRST_TURN, _MOST_HELD, _MOST_HELD_BYTES = 8, 256, 4096, 128 << 20

_Outputs = Mapping[str, Any]
_Adapt = Callable[[Feeds], Feeds]


@dataclass
class OutputCheck:
    """One side is loaded at a time: A answers some samples, then B the same ones, and so on."""

    engine: Engine
    callers: int
    cases: Cases
    stepping: Stepping
    adapter: Adapter
    standard: Standard
    progress: Progress

    def reports(self, report: Comparison, a: SideSpec, b: SideSpec) -> Iterator[Comparison]:
        """`report` with the accuracy so far, after each of B's turns."""
        self._runs, self._effects = 0, list[BatchEffect]()
        links, adapt = self.stepping.links, self.adapter.adapt
        in_order = self.stepping.has_streams
        plans = self.cases.plans() if in_order else self.cases.plans_after_a_survey(_FIRST_TURN)
        pending, assessment = self.stepping.samples(plans), None
        # Each side's state outlives its turns.
        of_a, of_b = (Player(lambda feeds: {}, links) for _ in "AB")
        while self._runs < 2 * self.cases.count:
            with a.loaded(self.engine, self.callers) as target:
                held = list(self._turn(target, of_a, pending))
                if not held:
                    raise InputError("--inputs changed while it was being read. Run again.")
                samples = [each for each, _ in held]
                if not assessment:
                    inputs, graph = target.session.inputs, model_of(target.session).original.graph
                    seen_in_a = self._observe(a, target, samples, dict)
            with b.loaded(self.engine, self.callers) as target:
                answers = list(self._serve(target, of_b, samples, adapt))
                if not assessment:
                    seen_in_b = self._observe(b, target, samples, adapt)
                    config = self.cases.samples.model_config if self.cases.samples else {}
                    outputs = describe_outputs(inputs, seen_in_a.specs, graph, config)
                    state = [link.output for link in links]
                    assessment = Assessment(seen_in_a, seen_in_b, outputs, self.standard, state)
            # The first few decide what kind each output is, and files are often sorted.
            assessment.judge.study(answer for _, answer in random.Random(0).sample(held, len(held)))
            for (each, expected), actual in zip(held, answers, strict=True):
                assessment.add(self.cases.case_of(each.label), each.label, expected, actual)
            del held, samples, answers
            yield replace(assessment.added_to(report), batch_effects=tuple(self._effects))

    def _observe(
        self, side: SideSpec, target: BenchTarget, samples: Sequence[Sample], adapt: _Adapt
    ) -> Behaviour:
        session, starts = target.session, (each for each in samples if each.empty_state is not None)
        feeds = [
            {**each.steps[0], **(each.empty_state or {})} for each in islice(starts, _OBSERVED)
        ]
        behaviour = observe(session, list(map(adapt, feeds)))
        workload = max(self.cases.mix.workloads.values(), key=lambda each: each.rows > 1)
        self._effects += batch_effects(side, session, workload, adapt, behaviour.random)
        return behaviour

    def _turn(
        self, target: BenchTarget, player: Player, pending: Iterator[Sample]
    ) -> Iterator[tuple[Sample, Answer]]:
        """A's answers to as many samples as may be held."""
        most = min(max(_FIRST_TURN, self._runs), _MOST_HELD)
        count = size = 0
        while group := list(islice(pending, self.callers)):
            for each, outputs in zip(group, self._serve(target, player, group, dict), strict=True):
                values = chain(outputs.values(), *(step.values() for step in each.steps))
                count, size = count + 1, size + sum(getattr(value, "nbytes", 0) for value in values)
                yield each, Answer(outputs, each.padding)
            if count >= most or (size > _MOST_HELD_BYTES and count >= _FEWEST_HELD):
                return

    def _serve(
        self, target: BenchTarget, player: Player, samples: Sequence[Sample], adapt: _Adapt
    ) -> Iterator[_Outputs]:
        """A pool that batches gets several at once, so that it merges them."""
        merges = target.options.batching and self.callers > 1 and not self.stepping.links
        answers: Iterator[_Outputs] = map(player.answer, samples)
        player.run = lambda feeds: target.run(adapt(feeds))
        if merges and target.pool:
            answers = target.pool.map(adapt(each.steps[0]) for each in samples)
        for each in samples:
            try:
                answer = next(answers)
            except OrtkitError as error:
                error.args = (f"{each.label}: {error}",) if self.cases.samples else error.args
                raise
            self._runs += 1
            self.progress("comparing outputs", self._runs / 2 / self.cases.count)
            yield answer
