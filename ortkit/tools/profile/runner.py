"""One profile from end to end: load the model twice, find its inputs, run both, and sum up."""

import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ortkit._util.json_values import plain
from ortkit.bench.runner import Progress
from ortkit.bench.settings import Settings
from ortkit.bench.target import BenchTarget, Feeds, open_target
from ortkit.engine import Engine
from ortkit.errors import InputError, OrtkitError
from ortkit.model.source import ModelSource
from ortkit.model.wire import MalformedError
from ortkit.options import Options
from ortkit.report.formats.profile import Profile
from ortkit.runtime import RunControl
from ortkit.samples import InputFlags, Workload, find_mix
from ortkit.samples.traffic import SampleMix
from ortkit.session import Session, model_of, runner_of
from ortkit.timing.rounds import Call
from ortkit.tools.profile import copies, summary
from ortkit.tools.profile.paired_runs import PairedRuns
from ortkit.tools.profile.recording import Recording
from ortkit.tools.profile.timeline import Run, totals_by_site

_STOP_SECONDS = 2  # for a run that was told to stop, which it does only between nodes


@dataclass
class Profiler:
    """A run that another thread can stop, keeping its whole rounds."""

    options: Options
    inputs: InputFlags
    settings: Settings
    progress: Progress = lambda stage, done: None

    def __post_init__(self) -> None:
        self._controls: list[RunControl] = []
        self._stopping, self._runs_ended, self._summed_up = (threading.Event() for _ in range(3))
        self._so_far: Profile | None = None
        self.runs: list[Run] = []
        """What the report was summed from, for a trace."""

    def run(self, model: ModelSource, folder: Path) -> Profile:
        """`folder` takes the runtime's files, and is the caller's to remove."""
        with Engine() as engine:
            self.progress("loading the model", 0)
            target = open_target(engine, model, self.options, callers=1)
            session = target.session
            workload = self._find_workload(model, session)
            self._so_far = self._begin_report(model, target, workload)
            profile = self._measure(engine, model, session, workload.feeds(), folder)
            if profile.copies and not self._stopping.is_set():
                self.progress("naming the copies", 0)
                profile = self._name_copies(profile, engine, model, session.options, folder)
        return replace(profile, complete=True)

    def stop(self, reason: str) -> Profile | None:
        """End the runs, and give the report so far. None until the model has run once."""
        self._stopping.set()
        for control in self._controls:
            control.terminate = True
        # Only the thread that runs the model can safely end the profiler.
        if self._controls and self._runs_ended.wait(_STOP_SECONDS):
            self._summed_up.wait()
        return self._so_far and replace(self._so_far, stop_reason=reason)

    def _find_workload(self, model: ModelSource, session: Session) -> Workload:
        """On the session without the profiler, so that the trials leave no events.

        Of a set of samples, it is the median one.
        """
        self.progress("finding inputs", 0)
        mix = find_mix(model, session, self.inputs)
        if len(mix.workloads) > 1 and not isinstance(mix, SampleMix):
            raise InputError(
                "A profile is of one shape. Give each --dim one size, and each input one --shape."
            )
        return mix.first

    def _measure(
        self, engine: Engine, model: ModelSource, session: Session, feeds: Feeds, folder: Path
    ) -> Profile:
        self.progress("loading it with the profiler", 0)
        recording = Recording(engine, model, session.options, folder)
        calls = [self._stoppable(each, feeds) for each in (session, recording.session)]
        paired = PairedRuns(calls[0], calls[1], recording.clock)
        try:
            self.progress("profiling", 0)
            progress = partial(self.progress, "profiling")
            paired.run(self.settings.iterations, self.settings.warmup, progress)
        finally:
            self._runs_ended.set()
            try:
                self._sum_up(recording, paired)
            finally:
                self._summed_up.set()
        recording.session.close()
        assert self._so_far is not None
        return self._so_far

    def _stoppable(self, session: Session, feeds: Feeds) -> Call:
        """What `session.run` calls, with a way to end it from outside, as a Pool's workers have."""
        control = model_of(session).native.new_control()
        self._controls.append(control)
        if self._stopping.is_set():
            control.terminate = True
        return partial(runner_of(session).run, feeds, None, control)

    def _sum_up(self, recording: Recording, paired: PairedRuns) -> None:
        self.progress("reading the profile", 0)
        runs = recording.end([span for each in paired.rounds for span in each.profiled])
        assert self._so_far is not None
        if paired.rounds:
            self._so_far, self.runs = summary.summed_up(self._so_far, paired.rounds, runs), runs

    def _name_copies(
        self, profile: Profile, engine: Engine, model: ModelSource, options: Options, folder: Path
    ) -> Profile:
        try:
            graphs = copies.optimized_graphs(engine, model, options, folder)
        except (OrtkitError, OSError, MalformedError) as error:
            warning = f"The copies' values are unknown, as the graph cannot be saved. {error}"
            return replace(profile, warnings=(*profile.warnings, warning))
        found = copies.find_copies(totals_by_site(self.runs))
        named = (copies.with_ends(copy, site, graphs[site.piece]) for site, copy in found.items())
        return replace(profile, copies=tuple(named))

    def _begin_report(self, model: ModelSource, target: BenchTarget, workload: Workload) -> Profile:
        session = target.session
        return Profile(
            **target.describe(model) | {"options": plain(session.options)},  # one worker's
            settings=self.settings.for_report(1, self.inputs.seed),
            inputs=workload.notes,
            guesses=workload.guesses,
            dispatch_only=summary.is_dispatch_only(session),
            warnings=tuple(summary.caveats(session)),
        )
