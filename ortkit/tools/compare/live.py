"""Running two sides in turn on the same inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from ortkit._util.json_values import plain
from ortkit.bench.runner import Progress
from ortkit.bench.scenarios.base import END_TO_END
from ortkit.bench.settings import MOST_CALLERS, Settings
from ortkit.bench.stats import summarize
from ortkit.bench.target import BenchTarget, Feeds
from ortkit.engine import Engine
from ortkit.report.formats.compare import Accuracy, Comparison, Measure, Row
from ortkit.samples import InputFlags, Mix, Workload, find_mix
from ortkit.timing.alternation import Alternation
from ortkit.timing.ratio import CONFIDENCE, Ratio, paired_ratio, shared_among
from ortkit.timing.rounds import Round, RunRound, round_runner
from ortkit.tools.compare.accuracy import Answer, assess
from ortkit.tools.compare.feeding import Adapter
from ortkit.tools.compare.limits import Limits
from ortkit.tools.compare.schedule import EARLY_STOP_CONFIDENCE, Schedule
from ortkit.tools.compare.sides import SideSpec, SideTimer

_MERGING_WARMUP = 10  # a new pool checks its first merged runs against solo ones


class _Case(NamedTuple):
    name: str
    items: int
    workload: Workload
    requests: Sequence[Feeds]


@dataclass
class LiveComparison:
    """A run whose finished rounds can be read from another thread at any moment."""

    inputs: InputFlags
    settings: Settings
    limits: Limits
    check_outputs: bool = True
    save_inputs: Path | None = None
    progress: Progress = lambda stage, done: None

    def __post_init__(self) -> None:
        self._cases: list[_Case] = []
        self._timings: Alternation[list[Round]] = Alternation([])
        self._untimed: Comparison | None = None

    def run(self, a: SideSpec, b: SideSpec) -> Comparison:
        to_fill = min(max(a.callers_to_fill, b.callers_to_fill), MOST_CALLERS)
        callers = self.settings.callers or to_fill
        with Engine() as engine, round_runner(callers) as run_round:
            report, first, second = self._prepare(engine, run_round, callers, a, b)
            self._untimed = report
            self._time(first, second, report.measure)
        return self._with_timings(report, stop_reason=None)

    def stopped(self, reason: str) -> Comparison | None:
        """The whole rounds so far, marked incomplete. None until both sides have run."""
        return self._untimed and self._with_timings(self._untimed, reason)

    def _prepare(
        self, engine: Engine, run_round: RunRound, callers: int, a: SideSpec, b: SideSpec
    ) -> tuple[Comparison, SideTimer, SideTimer]:
        """Run every case on both sides. The report has everything but the timings."""
        merges, warmup = bool(a.options.batching or b.options.batching), self.settings.warmup
        if warmup is None and merges:
            warmup = _MERGING_WARMUP
        new_timer = partial(SideTimer, engine, run_round, warmup)
        self.progress("loading the models", 0)
        with b.loaded(engine, callers) as target:
            b_inputs = dict(target.session.inputs)
        with a.loaded(engine, callers) as target:
            self.progress("finding inputs", 0)
            adapter = Adapter(dict(target.session.inputs), b_inputs)
            mix = find_mix(a.model, target.session, adapter.fitting(self.inputs))
            self._cases = cases = [_case(*each, varied=merges) for each in mix.workloads.items()]
            a_answers = self._answers(target, [case.workload.feeds() for case in cases])
            first = new_timer(a, target, [case.requests for case in cases])
        if self.save_inputs:
            mix.save(self.save_inputs)
        feeds = [adapter.adapt(case.workload.feeds()) for case in cases]
        with b.loaded(engine, callers) as target:
            b_answers = self._answers(target, feeds)
            second = new_timer(b, target, [[*map(adapter.adapt, c.requests)] for c in cases])
        settings = {
            **self.settings.for_report(callers, self.inputs.seed),
            "check_outputs": self.check_outputs,
            **plain(self.limits),
        }
        report = Comparison(
            environment=first.facts.environment,
            a=first.facts,
            b=second.facts,
            paired=True,
            measure="latency" if callers == 1 else "throughput",
            confidence=CONFIDENCE,
            settings=settings,
            inputs=mix.first.notes,
            guesses=mix.guesses,
            outputs=tuple(_assess(cases, a_answers, b_answers)),
            warnings=(*adapter.remarks(), *_warnings(first, second)),
        )
        return report, first, second

    def _answers(self, target: BenchTarget, feeds: Sequence[Feeds]) -> list[Answer]:
        return [Answer.of(target, each) for each in feeds if self.check_outputs]

    def _time(self, a: SideTimer, b: SideTimer, measure: Measure) -> None:
        paces = [(first + second) / 2 for first, second in zip(a.paces_ms, b.paces_ms, strict=True)]
        load_ms = (a.load_ms + b.load_ms) / 2
        schedule = Schedule(paces, load_ms, a.callers, self.settings.iterations, self.limits)
        self._timings = Alternation(
            [lambda n: a.time_cases(schedule.calls(n)), lambda n: b.time_cases(schedule.calls(n))]
        )
        confidence = shared_among(len(self._cases), EARLY_STOP_CONFIDENCE)
        start, done = perf_counter(), 0.0
        while done < 1:
            self.progress("timing", done)
            self._timings.run_round()
            ratios = [_ratio(rounds, measure, confidence) for rounds in self._rounds_by_case()]
            done = schedule.done(self._timings.rounds, perf_counter() - start, ratios)

    def _rounds_by_case(self) -> Iterator[Sequence[Sequence[Round]]]:
        """A's rounds and B's for each case, or nothing before the first whole round."""
        return zip(*(zip(*side, strict=True) for side in self._timings.by_side()), strict=True)

    def _with_timings(self, report: Comparison, stop_reason: str | None) -> Comparison:
        rows = []
        for case, rounds in zip(self._cases, self._rounds_by_case(), strict=False):
            a, b = (summarize("compare", case.name, END_TO_END, case.items, s) for s in rounds)
            ratio = _ratio(rounds, report.measure, shared_among(len(self._cases)))
            rows.append(Row(name=case.name, a=a, b=b, ratio=ratio, verdict=ratio.verdict))
        return self.limits.applied_to(
            replace(report, rows=tuple(rows), complete=stop_reason is None, stop_reason=stop_reason)
        )


def _case(label: str, workload: Workload, *, varied: bool) -> _Case:
    """A pool can verify its merged runs only if the requests in them are `varied`."""
    requests = Mix({label: workload}, (label,)).requests() if varied else [workload.feeds()]
    rows = (requests[0][name].shape[axis] for name, axis in workload.batch_axes.items())
    items = next(rows, workload.items)
    return _Case(label or f"batch={items}", items, workload, requests)


def _ratio(rounds: Sequence[Sequence[Round]], measure: Measure, confidence: float) -> Ratio:
    a, b = (
        [each.median_ms if measure == "latency" else each.wall_ms_per_call for each in side]
        for side in rounds
    )
    return paired_ratio(a, b, confidence)


def _assess(cases: Sequence[_Case], a: list[Answer], b: list[Answer]) -> Iterator[Accuracy]:
    for case, first, second in zip(cases, a, b, strict=False):  # none, if outputs are not checked
        yield from assess(case.name, first, second, case.workload.padding())


def _warnings(a: SideTimer, b: SideTimer) -> Iterator[str]:
    for side in (a, b):
        yield from (f"{side.spec.letter} {warning}" for warning in side.warnings())
    if a.facts.model.path == b.facts.model.path and a.facts.options == b.facts.options:
        yield "A and B are the same model with the same options, so this shows only the noise."
