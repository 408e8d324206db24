"""One benchmark from end to end: open the model, find its inputs, run the scenarios."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeAlias

from ortkit.bench.budget import Budget
from ortkit.bench.environment import describe_environment, peak_rss_bytes
from ortkit.bench.inputs import InputFlags, NotApplicable, Workload, find_workload
from ortkit.bench.report import DeviceFacts, ModelFacts, Report, Skip, plain
from ortkit.bench.scenarios import Context, Outcome, Scenario, select
from ortkit.bench.settings import Settings
from ortkit.bench.stats import doubts
from ortkit.bench.target import Target, open_target
from ortkit.engine import Engine
from ortkit.errors import InputError, RunError
from ortkit.model.source import ModelSource, locate
from ortkit.options import Options

Progress: TypeAlias = Callable[[str, float], None]
"""Told the name of the stage in hand and how much of it is done, from 0 to 1."""

_SOFTWARE_WARNING = "The device is a software adapter: these timings say nothing about a GPU."


class Benchmark:
    """A run whose finished part can be read from another thread at any moment."""

    def __init__(
        self,
        options: Options,
        inputs: InputFlags,
        settings: Settings,
        *,
        save_inputs: Path | None = None,
        extra_scenarios: Sequence[Scenario] = (),
        progress: Progress = lambda stage, done: None,
    ) -> None:
        self._options = options
        self._inputs = inputs
        self._settings = settings
        self._save_inputs = save_inputs
        self._scenarios = select(settings.scenarios, extra_scenarios)
        self._progress = progress
        self._so_far: tuple[Report, int] | None = None  # replaced whole, never changed

    def run(self, model: ModelSource) -> Report:
        with Engine() as engine:
            self._progress("loading the model", 0)
            target = open_target(engine, model, self._options, self._settings.callers)
            coarse_target = self._open_coarse_model(engine)

            self._progress("finding inputs", 0)
            workload = find_workload(model, target.session, self._inputs)
            if self._save_inputs:
                workload.save(self._save_inputs)
            report = self._begin_report(model, target, workload)
            self._so_far = report, target.callers

            budget = self._budget(target, workload)
            context_for = partial(Context, target, coarse_target, workload, self._settings, budget)
            for scenario in self._scenarios:
                self._progress(scenario.name, 0)
                context = context_for(scenario.name, partial(self._progress, scenario.name))
                report = _extended(report, self._run_scenario(scenario, context))
                self._so_far = report, target.callers
        return _finished(report, target.callers, stop_reason=None)

    def stopped(self, reason: str) -> Report | None:
        """The scenarios finished so far, marked incomplete. None until the model has run once."""
        return self._so_far and _finished(*self._so_far, stop_reason=reason)

    def _open_coarse_model(self, engine: Engine) -> Target | None:
        if self._settings.coarse_model is None:
            return None
        options = self._options.replace(dims={})  # they name the other model's dims
        model = locate(self._settings.coarse_model)
        return open_target(engine, model, options, self._settings.callers)

    def _budget(self, target: Target, workload: Workload) -> Budget:
        """Also refuses at once a size that was asked for and cannot fit."""
        budget = Budget(
            lambda items: target.session.run(workload.feeds(items)),
            workload.items,
            workload.first_run_ms,
            len(target.sessions),
        )
        running = {scenario.name for scenario in self._scenarios}
        if "batch" in running and self._settings.batch_sizes:
            _require_room(budget, "--batch-sizes", max(self._settings.batch_sizes))
        if "coarse" in running and self._settings.candidates:
            _require_room(budget, "--candidates", self._settings.candidates)
        return budget

    def _run_scenario(self, scenario: Scenario, context: Context) -> Outcome:
        try:
            return scenario.run(context)
        except NotApplicable as reason:
            if scenario.name in self._settings.scenarios:
                raise NotApplicable(
                    f"The {scenario.name} scenario cannot apply: {str(reason).rstrip('.')}."
                ) from reason
            return Outcome([], skipped=[Skip(scenario.name, str(reason))])

    def _begin_report(self, model: ModelSource, target: Target, workload: Workload) -> Report:
        session = target.session
        device = DeviceFacts(session.device.info.name, session.device.info.software)
        return Report(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=ModelFacts(model.label, model.sha256()),
            provider=session.provider,
            device=device,
            placement=dict(session.placement()),
            fallbacks=dict(session.fallbacks),
            options=plain(target.options),
            unapplied=dict(session.unapplied),
            settings=plain(self._settings) | {"callers": target.callers, "seed": self._inputs.seed},
            environment=describe_environment(),
            inputs=workload.notes,
            guesses=workload.guesses,
            load_ms=target.load_ms,
            first_run_ms=workload.first_run_ms,
            peak_rss_bytes=peak_rss_bytes(),
            warnings=(_SOFTWARE_WARNING,) if device.software else (),
        )


def _require_room(budget: Budget, flag: str, items: int) -> None:
    try:
        excess = budget.excess_memory(items, asked_for=True)
    except (NotApplicable, RunError):
        return  # the scenario will find this too, and say why
    if excess:
        raise InputError(f"{excess}. Lower {flag}.")


def _extended(report: Report, outcome: Outcome) -> Report:
    return replace(
        report,
        results=(*report.results, *outcome.results),
        findings=(*report.findings, *outcome.findings),
        skipped=(*report.skipped, *outcome.skipped),
        warnings=(*report.warnings, *outcome.warnings),
    )


def _finished(report: Report, callers: int, stop_reason: str | None) -> Report:
    return replace(
        report,
        complete=stop_reason is None,
        stop_reason=stop_reason,
        peak_rss_bytes=peak_rss_bytes(),
        warnings=(*report.warnings, *doubts(report.results, callers)),
    )
