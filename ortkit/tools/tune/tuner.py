"""One tuning from end to end: learn the model's traffic, search, and confirm the best."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from ortkit._util.machine import usable_cores
from ortkit.bench.runner import Progress
from ortkit.device.selection import is_named
from ortkit.errors import OrtkitError, RunError
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.formats.tune import Confirmation, Tuning
from ortkit.samples import InputFlags
from ortkit.tools.tune import conclusion
from ortkit.tools.tune.contender import Contender, Track
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.offers import Offer, find_offers, providers_to_search
from ortkit.tools.tune.race import HolderLost, Race
from ortkit.tools.tune.reference import Survey, survey
from ortkit.tools.tune.search import Search
from ortkit.tools.tune.space import Space
from ortkit.tools.tune.worker import CandidateFailed, WorkerProcesses

_USUAL_CALLERS, _CALLERS_PER_CORE = 32, 4
_WAVE_SHARE = 1 / 150  # of the budget, for each caller to be answered once
_SPARE_SHARE, _MOST_SPARE_SECONDS = 0.1, 2  # for the command to start and end within the budget too


class Tuner:
    """A run whose finished part can be read from another thread at any moment."""

    def __init__(
        self,
        default: Options,
        inputs: InputFlags,
        goal: Goal,
        *,
        save_inputs: Path | None = None,
        progress: Progress = lambda stage, done: None,
    ) -> None:
        self._default, self._inputs, self._goal, self._progress = default, inputs, goal, progress
        self._save_inputs = save_inputs
        self._crew: WorkerProcesses | None = None
        self._start = 0.0
        self._begun: tuple[Tuning, Search] | None = None

    def run(self, model: ModelSource) -> tuple[Tuning, Options]:
        """The report, and the winner."""
        self._crew = crew = WorkerProcesses()
        self._start = monotonic()
        try:
            return self._run(model, crew)
        except CandidateFailed as unfit:
            raise self._default_failed(unfit) from None
        finally:
            crew.close()

    def stopped(self, reason: str) -> Tuning | None:
        """Ends the workers. Gives what was tried, or None until the default has been timed."""
        report = self._so_far() if self._begun else None
        if self._crew:
            self._crew.close()
        return report and replace(report, stop_reason=reason)

    def _run(self, model: ModelSource, crew: WorkerProcesses) -> tuple[Tuning, Options]:
        goal = self._goal
        spare = min(_SPARE_SHARE * goal.budget_s, _MOST_SPARE_SECONDS)
        deadline = self._start + goal.budget_s - spare
        self._tell("finding inputs")
        worker = crew.take()
        work = partial(survey, model, self._default, self._inputs, goal, self._save_inputs)
        found = worker.call(work, "finding inputs", goal.budget_s, deadline)
        crew.give_back(worker)

        track = Track(goal, found.reference, crew, deadline)
        # Before the default takes the one worker that has started.
        self._tell("asking the providers")
        offers, passed_over = self._ask_providers(track)
        self._tell("timing the default")
        default = Contender(track, self._default, _choose_callers(goal, found))
        callers = default.callers
        default.start()
        search = Search(track, Space(goal, found, offers, callers), default, self._tell)
        self._begun = _begin_report(goal, found, default, passed_over), search
        search.run()

        track.deadline = deadline
        report, wins = self._confirm(track, default, search)
        winner = search.best if wins else None
        report = conclusion.conclude(report, winner.index if winner else 0)
        return report, (winner.contender if winner else default).options

    def _ask_providers(self, track: Track) -> tuple[list[Offer], dict[str, str]]:
        offers, passed_over = [], {}
        for name, named in providers_to_search(self._default).items():
            worker = track.crew.take()
            try:
                work = partial(find_offers, name, named=named)
                offers += worker.call(work, "looking for devices", track.patience, track.deadline)
            except CandidateFailed as unfit:
                passed_over[name] = str(unfit)
            track.crew.give_back(worker)
        return offers, passed_over

    def _confirm(self, track: Track, default: Contender, search: Search) -> tuple[Tuning, bool]:
        """The best of many noisy races is flattered by them, so it has to win once more."""
        best, untried = search.best, tuple(search.untried)
        if best.index == 0:
            return replace(self._so_far(), untried=untried), False
        self._tell("confirming the best")
        track.crew.dismiss_all()
        sides = [Contender(track, each.options, each.callers) for each in (default, best.contender)]
        try:
            for side in sides:
                side.start()
            race = Race(track, *sides)
            wins = race.confirm(until=track.deadline)
        except (CandidateFailed, HolderLost) as error:
            is_late = isinstance(error, CandidateFailed) and error.status == "unfinished"
            advice = " Raise --budget." if is_late else ""
            warning = f"The best candidate could not be confirmed. {error}{advice}"
            report = self._so_far()
            return replace(report, untried=untried, warnings=(*report.warnings, warning)), False
        timings = race.timings()
        confirmation = Confirmation(
            candidate=best.index,
            default=timings[0],
            challenger=timings[1],
            ratio=race.ratio(),
            rounds=race.rounds,
        )
        return replace(self._so_far(), untried=untried, confirmation=confirmation), wins

    def _so_far(self) -> Tuning:
        assert self._begun is not None
        report, search = self._begun
        return replace(report, candidates=search.candidates, elapsed_s=monotonic() - self._start)

    def _tell(self, stage: str) -> None:
        self._progress(stage, min(1, (monotonic() - self._start) / self._goal.budget_s))

    def _default_failed(self, unfit: CandidateFailed) -> OrtkitError:
        if unfit.status == "failed":
            return OrtkitError(str(unfit))
        # Choosing a provider loads every plugin, and asks those before the one that it takes.
        is_chosen = not (is_named(self._default.provider) or self._default.devices)
        advice = " (To rule out a faulty plugin, name one --provider.)" if is_chosen else ""
        if unfit.status in ("hung", "unfinished"):
            return RunError(
                f"A --budget of {self._goal.budget_s:g} s is too short to time the default. "
                f"{unfit} Raise it, unless the model never ends on these inputs.{advice}"
            )
        return RunError(
            f"The default Options cannot be timed, so nothing can be tuned. {unfit}{advice}"
        )


def _choose_callers(goal: Goal, found: Survey) -> int:
    """Enough to fill batches on every core, unless a slow model would use up the budget."""
    if goal.callers or not goal.serves_many:
        return goal.callers or 1
    callers, fewest = max(_USUAL_CALLERS, _CALLERS_PER_CORE * usable_cores()), usable_cores()
    while callers >= 2 * max(fewest, 2) and (
        callers * found.seconds_per_request > _WAVE_SHARE * goal.budget_s
    ):
        callers //= 2
    return callers


def _begin_report(
    goal: Goal, found: Survey, default: Contender, passed_over: dict[str, str]
) -> Tuning:
    return Tuning(
        environment=found.environment,
        model=found.model,
        objective=goal.objective,
        max_p99_ms=goal.max_p99_ms,
        budget_s=goal.budget_s,
        inputs=found.inputs,
        shapes=found.shapes,
        guesses=found.guesses,
        passed_over=passed_over,
        warnings=conclusion.caveats(found.reference.random, default.unapplied),
    )
