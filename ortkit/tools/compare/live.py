"""Running two sides in turn on the same inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter

from ortkit._util.json_values import plain
from ortkit.bench.runner import Progress
from ortkit.bench.scenarios.base import END_TO_END
from ortkit.bench.settings import MOST_CALLERS, Settings
from ortkit.bench.stats import summarize
from ortkit.bench.target import Feeds, Target
from ortkit.device.selection import AUTO
from ortkit.engine import Engine
from ortkit.report.formats.compare import Accuracy, Comparison, Row
from ortkit.samples import InputFlags, Mix, Workload, find_mix
from ortkit.timing.ratio import CONFIDENCE, Ratio, paired_ratio, shared_among
from ortkit.timing.rounds import round_runner
from ortkit.tools.compare.accuracy import Answer, assess
from ortkit.tools.compare.contender import Contender
from ortkit.tools.compare.feeding import Adapter
from ortkit.tools.compare.limits import Limits
from ortkit.tools.compare.schedule import PLAIN_CONFIDENCE, Schedule
from ortkit.tools.compare.track import Entrant, Lap, Track

_MERGING_WARMUP = 10  # a new pool checks its first merged runs against solo ones


@dataclass(frozen=True)
class _Case:
    name: str
    items: int
    workload: Workload
    requests: Sequence[Feeds]
    laps: list[tuple[Lap, Lap]] = field(default_factory=list)

    def ratio(self, confidence: float) -> Ratio:
        return _ratio(self.laps, confidence)

    def row(self, confidence: float) -> Row:
        laps = list(self.laps)  # more may be on their way
        a, b = (
            summarize("compare", self.name, END_TO_END, self.items, [lap.round for lap in side])
            for side in zip(*laps, strict=True)
        )
        ratio = _ratio(laps, confidence)
        return Row(name=self.name, a=a, b=b, ratio=ratio, verdict=ratio.verdict)


@dataclass(frozen=True)
class _Race:
    """Both sides ready to be timed, and all of the report but for the timings."""

    a: Entrant
    b: Entrant
    cases: Sequence[_Case]
    report: Comparison


class LiveComparison:
    """A run whose finished rounds can be read from another thread at any moment."""

    def __init__(
        self,
        inputs: InputFlags,
        settings: Settings,
        limits: Limits,
        *,
        check_outputs: bool = True,
        save_inputs: Path | None = None,
        progress: Progress = lambda stage, done: None,
    ) -> None:
        self._inputs, self._settings, self._limits = inputs, settings, limits
        self._check_outputs = check_outputs
        self._save_inputs = save_inputs
        self._progress = progress
        self._race: _Race | None = None

    def run(self, a: Contender, b: Contender) -> Comparison:
        to_fill = min(max(a.callers_to_fill, b.callers_to_fill), MOST_CALLERS)
        callers, warmup = self._settings.callers or to_fill, self._settings.warmup
        if warmup is None and _merges(a, b):
            warmup = _MERGING_WARMUP
        with Engine() as engine, round_runner(callers) as run_round:
            track = Track(engine, run_round, callers, warmup)
            self._race = self._prepare(track, a, b)
            self._time(track, self._race)
        return self._report(self._race, stop_reason=None)

    def stopped(self, reason: str) -> Comparison | None:
        """The whole rounds so far, marked incomplete. None until both sides have run."""
        return self._report(self._race, reason) if self._race else None

    def _prepare(self, track: Track, a: Contender, b: Contender) -> _Race:
        self._progress("loading the models", 0)
        with b.loaded(track.engine, track.callers) as target:
            b_inputs = dict(target.session.inputs)
        with a.loaded(track.engine, track.callers) as target:
            self._progress("finding inputs", 0)
            adapter = Adapter(dict(target.session.inputs), b_inputs)
            mix = find_mix(a.model, target.session, adapter.fitting(self._inputs))
            cases = [_case(*each, varied=_merges(a, b)) for each in mix.workloads.items()]
            a_answers = self._answers(target, [case.workload.feeds() for case in cases])
            first = track.enter(a, target, [case.requests for case in cases])
        if self._save_inputs:
            mix.save(self._save_inputs)
        feeds = [adapter.adapt(case.workload.feeds()) for case in cases]
        with b.loaded(track.engine, track.callers) as target:
            b_answers = self._answers(target, feeds)
            second = track.enter(b, target, [[*map(adapter.adapt, c.requests)] for c in cases])
        report = replace(
            self._begin_report(track, first, second, mix),
            outputs=tuple(_assess(cases, a_answers, b_answers)),
            warnings=(*adapter.remarks(), *_doubts(first, second, track.callers)),
        )
        return _Race(first, second, cases, report)

    def _answers(self, target: Target, feeds: Sequence[Feeds]) -> list[Answer]:
        return [Answer.of(target, each) for each in feeds if self._check_outputs]

    def _time(self, track: Track, race: _Race) -> None:
        a, b, cases = race.a, race.b, race.cases
        paces = [(first + second) / 2 for first, second in zip(a.paces_ms, b.paces_ms, strict=True)]
        load_ms = (a.load_ms + b.load_ms) / 2
        schedule = Schedule(paces, load_ms, track.callers, self._settings.iterations, self._limits)
        start, rounds, done = perf_counter(), 0, 0.0
        while done < 1:
            self._progress("timing", done)
            counts, step = schedule.calls(rounds), -1 if rounds % 2 else 1
            turns = [track.take_turn(entrant, counts) for entrant in (a, b)[::step]][::step]
            for case, first, second in zip(cases, *turns, strict=True):
                case.laps.append((first, second))
            rounds += 1
            ratios = [case.ratio(shared_among(len(cases), PLAIN_CONFIDENCE)) for case in cases]
            done = schedule.done(rounds, perf_counter() - start, ratios)

    def _begin_report(self, track: Track, a: Entrant, b: Entrant, mix: Mix) -> Comparison:
        settings = {
            "iterations": self._settings.iterations,
            "warmup": self._settings.warmup,
            "callers": track.callers,
            "seed": self._inputs.seed,
            "check_outputs": self._check_outputs,
        }
        return Comparison(
            environment=a.side.environment,
            a=a.side,
            b=b.side,
            paired=True,
            measure=track.measure,
            confidence=CONFIDENCE,
            settings=settings | plain(self._limits),
            inputs=mix.first.notes,
            guesses=mix.guesses,
        )

    def _report(self, race: _Race, stop_reason: str | None) -> Comparison:
        rows = tuple(case.row(shared_among(len(race.cases))) for case in race.cases if case.laps)
        return self._limits.applied_to(
            replace(race.report, rows=rows, complete=stop_reason is None, stop_reason=stop_reason)
        )


def _merges(a: Contender, b: Contender) -> bool:
    return bool(a.options.batching or b.options.batching)


def _case(label: str, workload: Workload, *, varied: bool) -> _Case:
    """A pool only comes to trust its merged runs if the requests in them are `varied`."""
    requests = Mix({label: workload}, (label,)).requests() if varied else [workload.feeds()]
    rows = (requests[0][name].shape[axis] for name, axis in workload.batch_axes.items())
    items = next(rows, workload.items)
    return _Case(label or f"batch={items}", items, workload, requests)


def _ratio(laps: Sequence[tuple[Lap, Lap]], confidence: float) -> Ratio:
    return paired_ratio([a.ms for a, _ in laps], [b.ms for _, b in laps], confidence)


def _assess(cases: Sequence[_Case], a: list[Answer], b: list[Answer]) -> Iterator[Accuracy]:
    for case, first, second in zip(cases, a, b, strict=False):  # none, if outputs are not checked
        yield from assess(case.name, first, second, case.workload.padding())


def _doubts(a: Entrant, b: Entrant, callers: int) -> Iterator[str]:
    for entrant in (a, b):
        yield from (f"{entrant.contender.letter} {doubt}" for doubt in _doubts_of(entrant, callers))
    if a.side.model.path == b.side.model.path and a.side.options == b.side.options:
        yield "A and B are the same model with the same options, so this shows only the noise."


def _doubts_of(entrant: Entrant, callers: int) -> Iterator[str]:
    side, asked = entrant.side, entrant.contender.options
    if side.fallbacks and asked.provider != AUTO:
        yield f"fell back to {side.provider}, since {' and '.join(side.fallbacks)} could not run."
    if side.provider != "cpu" and (on_cpu := side.placement.get("cpu", 0)):
        yield f"ran {on_cpu:,} of {sum(side.placement.values()):,} nodes on the CPU."
    if side.device.software:
        yield "ran on a software adapter: its timings say nothing about a GPU."
    if entrant.solo_reason:
        yield f"does not merge requests: {entrant.solo_reason.rstrip('.')}."
    elif asked.batching and callers == 1:
        yield "has no requests to merge, with one caller. Raise --callers."
