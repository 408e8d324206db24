"""One benchmark from end to end: open the model, find its inputs, run the scenarios."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from ortkit._util.json_values import plain
from ortkit.bench.budget import Budget, Clock, peak_rss_bytes
from ortkit.bench.compiling import load_times, with_fixed_dims
from ortkit.bench.scenarios import Context, Outcome, Scenario
from ortkit.bench.scenarios.generate import advice
from ortkit.bench.scenarios.selection import BUILT_IN, GENERATE, select
from ortkit.bench.settings import ALL_SCENARIOS, Settings
from ortkit.bench.stats import timing_warnings
from ortkit.bench.target import BenchTarget, open_target
from ortkit.engine import Engine, parts_of
from ortkit.errors import InputError, OptionsError, RunError
from ortkit.model.source import ModelSource, locate
from ortkit.options import Options
from ortkit.report.formats.bench import Report, Skip
from ortkit.report.wording import SOFTWARE_WARNING
from ortkit.samples import InputFlags, Mix, NotApplicable, Workload, find_mix

Progress: TypeAlias = Callable[[str, float], None]
"""Called with the current stage's name and how much of it is done, from 0 to 1."""


class _SoFar(NamedTuple):
    report: Report
    callers: int
    under_way: Callable[[], Outcome] = lambda: Outcome([])
    """The whole rounds of the current scenario."""


@dataclass
class Benchmark:
    """A run whose finished part can be read from another thread at any moment."""

    options: Options
    inputs: InputFlags
    settings: Settings
    progress: Progress = lambda stage, done: None

    def __post_init__(self) -> None:
        if self.settings.rates:
            # Arrivals at a fixed rate cannot wait for room in the queue: more are on their way.
            self.options = self.options.replace(overload="error")
        self._so_far: _SoFar | None = None  # replaced whole, never changed

    def run(self, model: ModelSource) -> Report:
        clock = Clock()
        with Engine() as engine:
            scenarios = select(self.settings.scenarios, parts_of(engine).extensions)
            self._check_flags_are_used(scenarios)
            self.progress("loading the model", 0)
            callers, serves = self.settings.callers, any(each.serves for each in scenarios)
            self.options, self.inputs = with_fixed_dims(engine, model, self.options, self.inputs)
            cold_ms, cached_ms = load_times(engine, model, self.options)
            target = open_target(engine, model, self.options, callers, with_pool=serves)
            coarse_target = self._open_coarse_model(engine)

            self.progress("finding inputs", 0)
            mix = find_mix(model, target.session, self.inputs)
            report = self._begin_report(model, target, mix)
            report = replace(report, cold_load_ms=cold_ms, cached_load_ms=cached_ms)
            if ALL_SCENARIOS in self.settings.scenarios and GENERATE not in scenarios:
                report = _extended(report, Outcome([], warnings=advice(target.session)))
            self._so_far = _SoFar(report, target.callers)

            base = partial(Context, target, coarse_target, mix, self.settings, self.inputs.seed)
            contexts = {
                shape: partial(base, workload, self._budget(target, workload, scenarios))
                for shape, workload in mix.workloads.items()
            }
            for outcome in self._outcomes(scenarios, contexts, clock):
                report = replace(_extended(report, outcome), replayed_runs=target.replayed_runs())
                self._so_far = _SoFar(report, target.callers)
        return _finished(report, target.callers, stop_reason=None)

    def stopped(self, reason: str) -> Report | None:
        """What has been timed so far, marked incomplete. None until the model has run once."""
        if (so_far := self._so_far) is None:
            return None
        return _finished(_extended(so_far.report, so_far.under_way()), so_far.callers, reason)

    def _check_flags_are_used(self, scenarios: Sequence[Scenario]) -> None:
        settings = self.settings
        if not all(each in BUILT_IN for each in scenarios):
            return
        if settings.rates:
            raise OptionsError("None of these scenarios takes --rate. Add --scenario server.")
        if GENERATE not in scenarios and (
            settings.prompt_length or settings.steps or settings.links
        ):
            raise OptionsError("--prompt-length, --steps and --link need --scenario generate.")

    def _keep_if_stopped(self, shape: str, outcome: Callable[[], Outcome]) -> None:
        assert self._so_far is not None
        self._so_far = self._so_far._replace(under_way=lambda: _labelled(outcome(), shape))

    def _outcomes(
        self,
        scenarios: Sequence[Scenario],
        contexts: Mapping[str, Callable[..., Context]],
        clock: Clock,
    ) -> Iterator[Outcome]:
        settings = self.settings
        by_the_clock = [each for each in scenarios if each.name not in settings.scenarios]
        if settings.iterations is None:
            clock.share_among(len(by_the_clock), shapes=len(contexts))
        for scenario in scenarios:
            shapes = {"": next(iter(contexts.values()))} if scenario.serves else contexts
            for shape, context_for in shapes.items():
                progress = partial(self.progress, f"{scenario.name} {shape}".strip())
                progress(0)
                keep = partial(self._keep_if_stopped, shape)
                deadline = clock.next_deadline() if scenario in by_the_clock else math.inf
                context = context_for(scenario.name, progress, keep, deadline)
                yield _labelled(self._run_scenario(scenario, context), shape)

    def _open_coarse_model(self, engine: Engine) -> BenchTarget | None:
        if self.settings.coarse_model is None:
            return None
        options = self.options.replace(dims={}, batching=None)  # they name the other model's dims
        model = locate(self.settings.coarse_model)
        return open_target(engine, model, options, self.settings.callers)

    def _budget(
        self, target: BenchTarget, workload: Workload, scenarios: Sequence[Scenario]
    ) -> Budget:
        """Also refuses at once a size that was asked for and cannot fit."""
        budget = Budget(
            lambda items: target.session.run(workload.feeds(items)),
            workload.items,
            workload.first_run_ms,
            len(target.sessions),
        )
        running = {scenario.name for scenario in scenarios}
        if "batch" in running and self.settings.batch_sizes:
            _require_room(budget, "--batch-sizes", max(self.settings.batch_sizes))
        if "coarse" in running and self.settings.candidates:
            _require_room(budget, "--candidates", self.settings.candidates)
        return budget

    def _run_scenario(self, scenario: Scenario, context: Context) -> Outcome:
        try:
            outcome = scenario.run(context)
        except NotApplicable as reason:
            if scenario.name in self.settings.scenarios:
                raise NotApplicable(
                    f"The {scenario.name} scenario cannot apply: {str(reason).rstrip('.')}."
                ) from reason
            return Outcome([], skipped=[Skip(scenario.name, str(reason))])
        if not isinstance(outcome, Outcome):
            raise OptionsError(f"The {scenario.name} scenario must return an Outcome.")
        return outcome

    def _begin_report(self, model: ModelSource, target: BenchTarget, mix: Mix) -> Report:
        workload = mix.first
        return Report(
            **target.describe(model),
            settings=plain(self.settings) | {"callers": target.callers, "seed": self.inputs.seed},
            inputs=workload.notes,
            shapes=tuple(filter(None, mix.shares)),
            guesses=mix.guesses,
            load_ms=target.load_ms,
            first_run_ms=workload.first_run_ms,
            peak_rss_bytes=peak_rss_bytes(),
            warnings=(SOFTWARE_WARNING,) if target.session.device.info.software else (),
        )


def _require_room(budget: Budget, flag: str, items: int) -> None:
    try:
        excess = budget.excess_memory(items, asked_for=True)
    except (NotApplicable, RunError):
        return  # the scenario will find this too, and say why
    if excess:
        raise InputError(f"{excess}. Lower {flag}.")


def _labelled(outcome: Outcome, shape: str) -> Outcome:
    """The outcome with each part saying which of several shapes it is about."""
    if not shape:
        return outcome
    return Outcome(
        [replace(result, case=f"{result.case} {shape}") for result in outcome.results],
        [
            replace(
                each, summary=f"{shape}: {each.summary}", values={**each.values, "shape": shape}
            )
            for each in outcome.findings
        ],
        skipped=[
            replace(skip, part=f"{skip.part or ''} {shape}".strip()) for skip in outcome.skipped
        ],
        warnings=[f"{shape}: {warning}" for warning in outcome.warnings],
    )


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
        warnings=(*report.warnings, *timing_warnings(report.results, callers)),
    )
