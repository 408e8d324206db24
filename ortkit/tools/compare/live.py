"""Running two sides in turn on the same inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter

from ortkit._util.json_values import plain
from ortkit.bench.runner import Progress
from ortkit.bench.scenarios.base import END_TO_END
from ortkit.bench.settings import MOST_CALLERS, Settings
from ortkit.bench.stats import summarize
from ortkit.engine import Engine
from ortkit.report.formats.compare import Comparison, Measure, Row
from ortkit.samples import InputFlags
from ortkit.timing.alternation import Alternation
from ortkit.timing.ratio import CONFIDENCE, Ratio, paired_ratio, shared_among
from ortkit.timing.rounds import Round, RunRound, round_runner
from ortkit.tools.compare.answers import OutputCheck
from ortkit.tools.compare.cases import SpeedCase, find_cases
from ortkit.tools.compare.feeding import Adapter
from ortkit.tools.compare.limits import PassCriteria
from ortkit.tools.compare.schedule import EARLY_STOP_CONFIDENCE, Schedule
from ortkit.tools.compare.sides import SideSpec, SideTimer

_MERGING_WARMUP = 10  # a new pool checks its first merged runs against solo ones


@dataclass
class LiveComparison:
    """A run whose finished rounds can be read from another thread at any moment."""

    inputs: InputFlags
    settings: Settings
    limits: PassCriteria
    check_outputs: bool = True
    save_inputs: Path | None = None
    progress: Progress = lambda stage, done: None

    def __post_init__(self) -> None:
        self._cases: Sequence[SpeedCase] = []
        self._timings: Alternation[list[Round]] = Alternation([])
        self._untimed: Comparison | None = None

    def run(self, a: SideSpec, b: SideSpec) -> Comparison:
        to_fill = min(max(a.callers_to_fill, b.callers_to_fill), MOST_CALLERS)
        callers = self.settings.callers or to_fill
        with Engine() as engine, round_runner(callers) as run_round:
            prepared, check, first, second = self._prepare(engine, run_round, callers, a, b)
            self._untimed = report = prepared
            for report in check.reports(prepared, a, b) if self.check_outputs else ():
                self._untimed = report
            self._time(first, second, report.measure)
        return self._with_timings(report, stop_reason=None)

    def stopped(self, reason: str) -> Comparison | None:
        """The whole rounds so far, marked incomplete. None until both sides have run."""
        return self._untimed and self._with_timings(self._untimed, reason)

    def _prepare(
        self, engine: Engine, run_round: RunRound, callers: int, a: SideSpec, b: SideSpec
    ) -> tuple[Comparison, OutputCheck, SideTimer, SideTimer]:
        """Run every case on both sides. The report has everything but accuracy and timings."""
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
            flags = adapter.fitting(self.inputs)
            cases = find_cases(a.model, target.session, flags, adapter, varied=merges)
            self._cases, mix = cases.timed, cases.mix
            first = new_timer(a, target, [case.requests for case in cases.timed])
        if self.save_inputs:
            mix.save(self.save_inputs)
        requests = [[*map(adapter.adapt, case.requests)] for case in cases.timed]
        with b.loaded(engine, callers) as target:
            second = new_timer(b, target, requests)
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
            warnings=(*adapter.remarks(), *_warnings(first, second)),
        )
        check = OutputCheck(engine, callers, cases, adapter, self.limits, self.progress)
        return report, check, first, second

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


def _ratio(rounds: Sequence[Sequence[Round]], measure: Measure, confidence: float) -> Ratio:
    a, b = (
        [each.median_ms if measure == "latency" else each.wall_ms_per_call for each in side]
        for side in rounds
    )
    return paired_ratio(a, b, confidence)


def _warnings(a: SideTimer, b: SideTimer) -> Iterator[str]:
    for side in (a, b):
        yield from (f"{side.spec.letter} {warning}" for warning in side.warnings())
    if a.facts.model.path == b.facts.model.path and a.facts.options == b.facts.options:
        yield "A and B are the same model with the same options, so this shows only the noise."
