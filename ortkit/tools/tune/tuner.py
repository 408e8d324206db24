"""One tuning from end to end: learn the model's traffic, search, and confirm the best."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

from ortkit._util.machine import usable_cores
from ortkit._util.workers import TaskFailed, WorkerProcesses
from ortkit.bench.runner import Progress
from ortkit.device.selection import is_named
from ortkit.errors import OrtkitError, RunError
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.formats.tune import Confirmation, Tuning
from ortkit.samples import InputFlags
from ortkit.timing.cpu_load import CpuLoad
from ortkit.tools.tune import conclusion, worker_tasks
from ortkit.tools.tune.candidate import LoadedCandidate, PairedTiming, SearchContext
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.search import Search, with_advice
from ortkit.tools.tune.space import DeviceKind, Space, find_device_kinds, providers_to_search
from ortkit.tools.tune.worker_tasks import Reference

_USUAL_CALLERS, _CALLERS_PER_CORE = 32, 4
_WAVE_SHARE = 1 / 150  # of the budget, for each caller to be answered once
_SPARE_SHARE, _MOST_SPARE_SECONDS = 0.1, 2  # for the command to start and end within the budget too


@dataclass
class Tuner:
    """A run whose finished part can be read from another thread at any moment."""

    default: Options
    inputs: InputFlags
    goal: Goal
    progress: Progress = lambda stage, done: None

    def __post_init__(self) -> None:
        self.winner = self.default
        """The Options to save, once `run` has returned."""
        self._workers: WorkerProcesses | None = None
        self._search: Search | None = None
        self._confirming_load = CpuLoad()

    def run(self, model: ModelSource) -> Tuning:
        self._workers, self._start = WorkerProcesses(worker_tasks.prepare), monotonic()
        try:
            with closing(self._workers) as workers:
                return self._run(model, workers)
        except TaskFailed as failure:
            raise self._default_failed(failure) from None

    def stopped(self, reason: str) -> Tuning | None:
        """Ends the workers. Gives what was tried, or None until the default has been timed."""
        report = self._so_far(self._search) if self._search else None
        if self._workers:
            self._workers.close()
        return report and replace(report, stop_reason=reason)

    def _run(self, model: ModelSource, workers: WorkerProcesses) -> Tuning:
        goal = self.goal
        spare = min(_SPARE_SHARE * goal.budget_s, _MOST_SPARE_SECONDS)
        deadline = self._start + goal.budget_s - spare
        self._show("finding inputs")
        task = partial(Reference, model, self.default, self.inputs, goal)
        reference = workers.call(task, "finding inputs", goal.budget_s, deadline)
        context, self._report = SearchContext(goal, reference, workers, deadline), reference.report
        kinds = self._ask_providers(context)  # now, while the worker that has started is free

        self._show("timing the default")
        space = Space(goal, reference, kinds, _choose_callers(goal, reference))
        default = LoadedCandidate(context, self.default, space.callers)
        default.start()
        self._warn(*conclusion.caveats(reference.random, default.unapplied))
        self._search = search = Search(context, space, default, self._show)
        search.run()

        context.deadline = deadline
        wins = search.best is not default and self._confirm(context, default, search)
        self.winner = (search.best if wins else default).options
        report = replace(self._so_far(search), untried=tuple(search.untried))
        return conclusion.conclude(report, search.best_index if wins else 0)

    def _ask_providers(self, context: SearchContext) -> list[DeviceKind]:
        """The devices found. The report says why other providers have none."""
        self._show("asking the providers")
        kinds, passed_over, absent = [], {}, []
        limits = context.timeout, context.deadline
        for name, named in providers_to_search(self.default).items():
            task = partial(find_device_kinds, name, named=named)
            try:
                kinds += context.workers.call(task, "looking for devices", *limits)
            except TaskFailed as failure:
                passed_over[name] = str(failure)
                if failure.status == "absent":
                    absent.append(name)
        self._report = replace(self._report, passed_over=passed_over, not_installed=tuple(absent))
        return kinds

    def _confirm(self, context: SearchContext, default: LoadedCandidate, search: Search) -> bool:
        """Whether the best wins again. Picking it from noisy timings overstates its gain."""
        self._show("confirming the best")
        context.workers.stop_all()
        sides = [
            LoadedCandidate(context, old.options, old.callers) for old in (default, search.best)
        ]
        try:
            for side in sides:
                side.start()
            paired = PairedTiming(context, *sides)
            with self._confirming_load.measuring():
                wins = paired.confirm(until=context.deadline)
        except TaskFailed as failure:
            self._warn(f"The best candidate could not be confirmed. {with_advice(failure)}")
            return False
        timings = paired.timings()
        confirmation = Confirmation(
            candidate=search.best_index,
            default=timings[0],
            challenger=timings[1],
            ratio=paired.ratio(),
            rounds=paired.rounds,
        )
        self._report = replace(self._report, confirmation=confirmation)
        return wins

    def _warn(self, *warnings: str) -> None:
        self._report = replace(self._report, warnings=(*self._report.warnings, *warnings))

    def _so_far(self, search: Search) -> Tuning:
        report = self._report
        if busy := self._confirming_load.warning() or search.cpu_load.warning():
            report = replace(report, warnings=(*report.warnings, busy))
        return replace(report, candidates=search.candidates, elapsed_s=monotonic() - self._start)

    def _show(self, stage: str) -> None:
        self.progress(stage, min(1, (monotonic() - self._start) / self.goal.budget_s))

    def _default_failed(self, failure: TaskFailed) -> OrtkitError:
        if failure.status == "failed":
            return OrtkitError(str(failure))
        # Choosing a provider loads other plugins too, and the fault may be theirs.
        is_chosen = not (is_named(self.default.provider) or self.default.devices)
        advice = " (To rule out a faulty plugin, name one --provider.)" if is_chosen else ""
        if failure.status in ("hung", "unfinished"):
            return RunError(
                f"A --budget of {self.goal.budget_s:g} s is too short to time the default. "
                f"{failure} Raise it, unless the model never ends on these inputs.{advice}"
            )
        return RunError(
            f"The default Options cannot be timed, so nothing can be tuned. {failure}{advice}"
        )


def _choose_callers(goal: Goal, reference: Reference) -> int:
    """Enough to fill batches on every core, unless a slow model would use up the budget."""
    if goal.callers or not goal.serves_many:
        return goal.callers or 1
    callers, fewest = max(_USUAL_CALLERS, _CALLERS_PER_CORE * usable_cores()), usable_cores()
    while callers >= 2 * max(fewest, 2) and (
        callers * reference.seconds_per_request > _WAVE_SHARE * goal.budget_s
    ):
        callers //= 2
    return callers
