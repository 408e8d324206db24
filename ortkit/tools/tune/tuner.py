"""One tuning from end to end: learn the model's traffic, search, and confirm the best."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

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
from ortkit.tools.tune.candidate import LoadedCandidate, SearchContext
from ortkit.tools.tune.devices import (
    DeviceKind,
    find_device_kinds,
    is_installed,
    providers_to_search,
)
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.pairing import BaselineFailed, PairedTiming
from ortkit.tools.tune.reference import ModelTraits, collect_model_info
from ortkit.tools.tune.search import Best, Search
from ortkit.tools.tune.space import Space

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
        self._workers: WorkerProcesses | None = None
        self._start = 0.0
        self.winner = self.default
        self._confirming_load = CpuLoad()
        self._begun: tuple[Tuning, Search] | None = None

    def run(self, model: ModelSource) -> Tuning:
        self._workers = workers = WorkerProcesses(worker_tasks.prepare)
        self._start = monotonic()
        try:
            return self._run(model, workers)
        except TaskFailed as failure:
            raise self._default_failed(failure) from None
        finally:
            workers.close()

    def stopped(self, reason: str) -> Tuning | None:
        """Ends the workers. Gives what was tried, or None until the default has been timed."""
        report = self._so_far() if self._begun else None
        if self._workers:
            self._workers.close()
        return report and replace(report, stop_reason=reason)

    def _run(self, model: ModelSource, workers: WorkerProcesses) -> Tuning:
        goal = self.goal
        spare = min(_SPARE_SHARE * goal.budget_s, _MOST_SPARE_SECONDS)
        deadline = self._start + goal.budget_s - spare
        self._show("finding inputs")
        task = partial(collect_model_info, model, self.default, self.inputs, goal)
        info = workers.call(task, "finding inputs", goal.budget_s, deadline)

        context = SearchContext(goal, info.reference, workers, deadline)
        # Ask now, while the worker that has already started is free.
        self._show("asking the providers")
        kinds, passed_over, absent = self._ask_providers(context)
        self._show("timing the default")
        default = LoadedCandidate(context, self.default, _choose_callers(goal, info))
        callers = default.callers
        default.start()
        search = Search(context, Space(goal, info, kinds, callers), default, self._show)
        warnings = conclusion.caveats(info.reference.random, default.unapplied)
        begun = replace(info.report, passed_over=passed_over, not_installed=absent)
        self._begun = replace(begun, warnings=warnings), search
        search.run()

        context.deadline = deadline
        best = search.best
        report, winner = (
            self._confirm(context, default, best) if best.index else (self._so_far(), 0)
        )
        report = conclusion.conclude(replace(report, untried=tuple(search.untried)), winner)
        self.winner = (best.loaded if winner else default).options
        return report

    def _ask_providers(
        self, context: SearchContext
    ) -> tuple[list[DeviceKind], dict[str, str], tuple[str, ...]]:
        """The devices found, why other providers have none, and which were never installed."""
        kinds, passed_over, absent = [], {}, []

        def call(task: Callable[[], Any]) -> Any:
            return context.workers.call(
                task, "looking for devices", context.timeout, context.deadline
            )

        for name, named in providers_to_search(self.default).items():
            task = partial(find_device_kinds, name, named=named)
            try:
                kinds += call(task)
            except TaskFailed as failure:
                passed_over[name] = str(failure)
                with suppress(TaskFailed):
                    if not named and not call(partial(is_installed, name)):
                        absent.append(name)
        return kinds, passed_over, tuple(absent)

    def _confirm(
        self, context: SearchContext, default: LoadedCandidate, best: Best
    ) -> tuple[Tuning, int]:
        """Time the best again, since picking it from noisy timings overstates its gain.

        Returns the report and the winner's index.
        """
        self._show("confirming the best")
        context.workers.stop_all()
        sides = [
            LoadedCandidate(context, each.options, each.callers) for each in (default, best.loaded)
        ]
        try:
            for side in sides:
                side.start()
            paired = PairedTiming(context, *sides)
            with self._confirming_load.measuring():
                wins = paired.confirm(until=context.deadline)
        except (TaskFailed, BaselineFailed) as error:
            is_late = isinstance(error, TaskFailed) and error.status == "unfinished"
            advice = " Raise --budget." if is_late else ""
            warning = f"The best candidate could not be confirmed. {error}{advice}"
            report = self._so_far()
            return replace(report, warnings=(*report.warnings, warning)), 0
        timings = paired.timings()
        confirmation = Confirmation(
            candidate=best.index,
            default=timings[0],
            challenger=timings[1],
            ratio=paired.ratio(),
            rounds=paired.rounds,
        )
        return replace(self._so_far(), confirmation=confirmation), best.index if wins else 0

    def _so_far(self) -> Tuning:
        assert self._begun is not None
        report, search = self._begun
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


def _choose_callers(goal: Goal, info: ModelTraits) -> int:
    """Enough to fill batches on every core, unless a slow model would use up the budget."""
    if goal.callers or not goal.serves_many:
        return goal.callers or 1
    callers, fewest = max(_USUAL_CALLERS, _CALLERS_PER_CORE * usable_cores()), usable_cores()
    while callers >= 2 * max(fewest, 2) and (
        callers * info.seconds_per_request > _WAVE_SHARE * goal.budget_s
    ):
        callers //= 2
    return callers
