"""One profile from end to end: load the model twice, find its inputs, run both, and sum up."""

import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ortkit._util.json_values import plain
from ortkit.bench.runner import Progress
from ortkit.bench.settings import Settings
from ortkit.bench.target import Feeds, open_target
from ortkit.engine import Engine
from ortkit.errors import InputError
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.formats.profile import Profile
from ortkit.runtime import RunControl
from ortkit.samples import InputFlags, Workload, find_mix
from ortkit.samples.traffic import SampleMix
from ortkit.session import Session, model_of, runner_of
from ortkit.timing.rounds import Call
from ortkit.tools.profile import copies, summary
from ortkit.tools.profile.recording import Recording
from ortkit.tools.profile.timeline import Run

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
        self._stopping, self._runs_ended = threading.Event(), threading.Event()
        self._summing_up = threading.Lock()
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
            self._so_far = profile = Profile(
                **target.describe(model) | {"options": plain(session.options)},  # one worker's
                settings=self.settings.for_report(1, self.inputs.seed),
                inputs=workload.notes,
                guesses=workload.guesses,
                dispatch_only=summary.is_dispatch_only(session),
                warnings=tuple(summary.caveats(session)),
            )
            self.progress("loading it with the profiler", 0)
            recording = Recording(engine, model, session.options, folder)
            with recording.session:
                profile = self._measure(profile, session, recording, workload.feeds())
            if profile.copies and not self._stopping.is_set():
                self.progress("naming the copies", 0)
                profile = copies.named(profile, self.runs, engine, model, session.options, folder)
        return replace(profile, complete=True)

    def stop(self, reason: str) -> Profile | None:
        """End the runs, and give the report so far. None until the model has run once."""
        self._stopping.set()
        for control in self._controls:
            control.terminate = True
        if self._controls:  # only the thread that runs the model can safely end the profiler
            self._runs_ended.wait(_STOP_SECONDS)
        with self._summing_up:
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
        self, profile: Profile, session: Session, recording: Recording, feeds: Feeds
    ) -> Profile:
        bare, profiled = (self._stoppable(each, feeds) for each in (session, recording.session))
        try:
            self.progress("profiling", 0)
            recording.run(bare, profiled, self.settings, partial(self.progress, "profiling"))
        finally:
            with self._summing_up:
                self._runs_ended.set()
                self.progress("reading the profile", 0)
                self.runs = recording.end()
                if recording.rounds:
                    self._so_far = profile = summary.summed_up(profile, recording.rounds, self.runs)
        return profile

    def _stoppable(self, session: Session, feeds: Feeds) -> Call:
        """What `session.run` calls, with a way to end it from outside, as a Pool's workers have."""
        control = model_of(session).native.new_control()
        self._controls.append(control)
        if self._stopping.is_set():
            control.terminate = True
        return partial(runner_of(session).run, feeds, None, control)
