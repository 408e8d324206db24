"""Running every sample on both sides, as each would serve it, in constant memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from time import perf_counter
from typing import Any

from ortkit.bench.runner import Progress
from ortkit.bench.target import BenchTarget, Feeds
from ortkit.engine import Engine
from ortkit.errors import InputError, OrtkitError
from ortkit.report.formats.compare import BatchEffect, Comparison
from ortkit.samples.padding import find_padding
from ortkit.tools.compare.accuracy import Assessment
from ortkit.tools.compare.behaviour import Behaviour, batch_effects, observe
from ortkit.tools.compare.cases import Cases, Checked
from ortkit.tools.compare.feeding import Adapter
from ortkit.tools.compare.limits import PassCriteria
from ortkit.tools.compare.sides import SideSpec

_OBSERVED = 4  # samples
_MOST_HELD_BYTES, _MOST_HELD = 128 << 20, 4096
_TURN_SECONDS, _TURN_LOADS = 10, 10  # a turn may take the longer of these

_Outputs = Mapping[str, Any]
_Adapt = Callable[[Feeds], Feeds]


@dataclass
class OutputCheck:
    """One side is loaded at a time: A answers some samples, then B the same ones, and so on."""

    engine: Engine
    callers: int
    cases: Cases
    adapter: Adapter
    limits: PassCriteria
    progress: Progress

    def reports(self, report: Comparison, a: SideSpec, b: SideSpec) -> Iterator[Comparison]:
        """`report` with the accuracy so far, after each of B's turns."""
        self._runs, self._effects = 0, list[BatchEffect]()
        pending, assessment = self.cases.checked(), None
        while self._runs < 2 * self.cases.count:
            with a.loaded(self.engine, self.callers) as target:
                held = list(self._turn(target, pending))
                if not held:
                    raise InputError("--inputs changed while it was being read. Run again.")
                first = [each for each, _ in held[:_OBSERVED]]
                if not assessment:
                    of_a = self._observe(a, target, first, dict)
            with b.loaded(self.engine, self.callers) as target:
                answers = list(self._serve(target, [each for each, _ in held], self.adapter.adapt))
                if not assessment:
                    of_b = self._observe(b, target, first, self.adapter.adapt)
                    assessment = Assessment(of_a, of_b, self.limits.thresholds)
            for (each, expected), actual in zip(held, answers, strict=True):
                padding = list(find_padding(each.plan))
                assessment.add(each.case, each.label, expected, actual, padding)
            del held, answers
            yield replace(assessment.added_to(report), batch_effects=tuple(self._effects))

    def _observe(
        self, side: SideSpec, target: BenchTarget, samples: Sequence[Checked], adapt: _Adapt
    ) -> Behaviour:
        session = target.session
        behaviour = observe(session, [adapt(each.plan.feeds()) for each in samples])
        workload = max(self.cases.mix.workloads.values(), key=lambda each: each.rows > 1)
        self._effects += batch_effects(side, session, workload, adapt, behaviour.random)
        return behaviour

    def _turn(
        self, target: BenchTarget, pending: Iterator[Checked]
    ) -> Iterator[tuple[Checked, _Outputs]]:
        """A's answers to as many samples as may be held."""
        end = perf_counter() + max(_TURN_SECONDS, _TURN_LOADS * target.load_ms / 1000)
        count = size = 0
        while group := list(islice(pending, self.callers)):
            for each, outputs in zip(group, self._serve(target, group, dict), strict=True):
                values = (*outputs.values(), *each.plan.overrides.given.values())
                count, size = count + 1, size + sum(getattr(value, "nbytes", 0) for value in values)
                yield each, outputs
            if count >= _MOST_HELD or size > _MOST_HELD_BYTES or perf_counter() > end:
                return

    def _serve(
        self, target: BenchTarget, samples: Sequence[Checked], adapt: _Adapt
    ) -> Iterator[_Outputs]:
        """A pool that batches gets several at once, so that it merges them."""
        requests = (adapt(each.plan.feeds()) for each in samples)
        pool = target.pool if target.options.batching and self.callers > 1 else None
        answers = pool.map(requests) if pool else map(target.run, requests)
        for each in samples:
            try:
                answer = next(answers)
            except OrtkitError as error:
                error.args = (f"{each.label}: {error}",) if self.cases.samples else error.args
                raise
            self._runs += 1
            self.progress("comparing outputs", self._runs / 2 / self.cases.count)
            yield answer
