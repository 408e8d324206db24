"""Running two sides in turn on the same inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from time import monotonic

from ortkit._util.json_values import plain
from ortkit.bench.runner import Progress
from ortkit.bench.scenarios.base import END_TO_END
from ortkit.bench.settings import MOST_CALLERS, Settings
from ortkit.bench.stats import summarize
from ortkit.engine import Engine
from ortkit.measure.metric import Metric
from ortkit.measure.race import Question, Race
from ortkit.measure.samples import Stepping
from ortkit.report.formats.compare import Comparison, Row
from ortkit.samples import InputFlags
from ortkit.session import Session
from ortkit.timing.ratio import CONFIDENCE
from ortkit.timing.rounds import Round, RunRound, round_runner
from ortkit.tools.compare.answers import OutputCheck
from ortkit.tools.compare.cases import Cases, SpeedCase, find_cases
from ortkit.tools.compare.feeding import Adapter
from ortkit.tools.compare.limits import PassCriteria
from ortkit.tools.compare.locating import locate
from ortkit.tools.compare.sides import SideSpec, SideTimer, calls_in_a_round, split_iterations

_MERGING_WARMUP = 10  # a new pool checks its first merged runs against solo ones
_USUAL_SECONDS, _SECONDS_WITH_LIMIT = 10, 30
_USUAL_ROUNDS, _LONGEST_SECONDS = 6, 60  # slow rounds get more time, to reach so many


@dataclass
class LiveComparison:
    """A run whose finished rounds can be read from another thread at any moment."""

    inputs: InputFlags
    settings: Settings
    limits: PassCriteria
    metric: Metric | None = None
    links: Mapping[str, str] | None = None
    check_outputs: bool = True
    locate_in: Path | None = None
    """With --locate, a folder for its working files."""
    save_case: Path | None = None
    progress: Progress = lambda stage, done: None

    def __post_init__(self) -> None:
        self._cases: Sequence[SpeedCase] = []
        self._race: Race[list[Round]] | None = None
        self._untimed: Comparison | None = None

    def run(self, a: SideSpec, b: SideSpec) -> Comparison:
        to_fill = min(max(a.callers_to_fill, b.callers_to_fill), MOST_CALLERS)
        callers = self.settings.callers or to_fill
        with Engine() as engine, round_runner(callers) as run_round:
            prepared, check, first, second = self._prepare(engine, run_round, callers, a, b)
            self._untimed = prepared
            self._untimed = report = prepared = self._scored(prepared, engine, a, b)
            for report in check.reports(prepared, a, b) if self.check_outputs else ():
                self._untimed = report
            if self.locate_in:
                self._untimed = report = locate(report, check, a, b, self.locate_in, self.save_case)
            if not self.locate_in or self.settings.iterations or self.limits.fail_above is not None:
                self._time(first, second)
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
            b_inputs, b_outputs = dict(target.session.inputs), set(target.session.outputs)
        with a.loaded(engine, callers) as target:
            self.progress("finding inputs", 0)
            adapter = Adapter(dict(target.session.inputs), b_inputs)
            flags = adapter.fitting(self.inputs)
            cases = find_cases(a.model, target.session, flags, adapter, varied=merges)
            self._cases, mix = cases.timed, cases.mix
            stepping = self._stepping(target.session, cases, {*b_inputs, *b_outputs})
            first = new_timer(a, target, [case.requests for case in cases.timed])
        mix.save(self.inputs.save_to)
        requests = [[*map(adapter.adapt, case.requests)] for case in cases.timed]
        with b.loaded(engine, callers) as target:
            second = new_timer(b, target, requests)
        settings = self.settings.for_report(callers, self.inputs.seed)
        report = Comparison(
            environment=first.facts.environment,
            a=first.facts,
            b=second.facts,
            paired=True,
            measure="latency" if callers == 1 else "throughput",
            confidence=CONFIDENCE,
            settings=settings | {"check_outputs": self.check_outputs} | plain(self.limits),
            inputs=mix.first.notes,
            guesses=(*mix.guesses, *stepping.describe()),
            warnings=(*adapter.remarks(), *_warnings(first, second)),
        )
        standard = self.limits.standard(has_metric=self.metric is not None)
        check = OutputCheck(engine, callers, cases, stepping, adapter, standard, self.progress)
        return report, check, first, second

    def _stepping(self, session: Session, cases: Cases, in_b: set[str]) -> Stepping:
        """State is carried through the user's samples, if B has the same."""
        first = next(cases.plans())[1]
        stepping = Stepping(session, first, self.links if cases.samples else {})
        is_shared = all(in_b >= {link.input, link.output} for link in stepping.links)
        return stepping if is_shared else Stepping(session, first, {})

    def _scored(self, report: Comparison, engine: Engine, a: SideSpec, b: SideSpec) -> Comparison:
        if self.metric is None:
            return report
        self.progress("running the metric", 0)
        with a.loaded(engine, 1) as target:
            original = self.metric.of_original(target.session)
        with b.loaded(engine, 1) as target:
            result = self.metric.compare(original, target.session)
        return replace(report, metric=result, failures=(result.failure,) if result.failure else ())

    def _time(self, a: SideTimer, b: SideTimer) -> None:
        callers, iterations = a.callers, self.settings.iterations
        load_ms = (a.load_ms + b.load_ms) / 2
        paces = list(map(fmean, zip(a.paces_ms, b.paces_ms, strict=True)))
        usual = [calls_in_a_round(pace, load_ms / len(paces), callers) for pace in paces]
        sizes = split_iterations(iterations, load_ms, callers) if iterations else []

        def time_side(side: SideTimer, number: int) -> list[Round]:
            return side.time_cases([sizes[number]] * len(paces) if sizes else usual)

        def costs(cases: list[Round]) -> list[float]:
            return [each.median_ms if callers == 1 else each.wall_ms_per_call for each in cases]

        self._race = race = Race([partial(time_side, a), partial(time_side, b)], costs)
        for number in range(len(sizes)):
            self.progress("timing", number / len(sizes))
            race.run_round()
        if not sizes:
            self._race_by_the_clock(race)

    def _race_by_the_clock(self, race: Race[list[Round]]) -> None:
        start, limit = monotonic(), self.limits.fail_above
        self.progress("timing", 0)
        race.run_round()
        usual = _USUAL_SECONDS if limit is None else _SECONDS_WITH_LIMIT
        seconds = max(usual, min((_USUAL_ROUNDS + 1) * race.longest_round_s, _LONGEST_SECONDS))
        race.run(
            Question(bar=1 + (limit or 0)),
            start + seconds,
            lambda: self.progress("timing", min((monotonic() - start) / seconds, 1)),
        )

    def _with_timings(self, report: Comparison, stop_reason: str | None) -> Comparison:
        rows, race = [], self._race
        for index, ratio in enumerate(race.ratios()) if race else ():
            case, sides = self._cases[index], race.by_side() if race else ()
            a, b = (
                summarize("compare", case.name, END_TO_END, case.items, [e[index] for e in side])
                for side in sides
            )
            rows.append(Row(name=case.name, a=a, b=b, ratio=ratio, verdict=ratio.verdict))
        return self.limits.applied_to(
            replace(report, rows=tuple(rows), complete=stop_reason is None, stop_reason=stop_reason)
        )


def _warnings(a: SideTimer, b: SideTimer) -> Iterator[str]:
    for side in (a, b):
        yield from (f"{side.spec.letter} {warning}" for warning in side.warnings())
    if a.facts.model.path == b.facts.model.path and a.facts.options == b.facts.options:
        yield "A and B are the same model with the same options, so this shows only the noise."
