"""Trying each pass in turn, and keeping the fastest version that passes the gate."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any, Protocol

from ortkit import ops
from ortkit._util.heap import release_free_memory
from ortkit.engine import Engine
from ortkit.errors import LimitError, ModelError, ProviderError, RunError
from ortkit.optimize import keep_float, layer_times, layers, sensitivity, speed
from ortkit.optimize.budget import Budget, share_of
from ortkit.optimize.choices import ORIGINAL, Choices, Version
from ortkit.optimize.gate import Gate
from ortkit.optimize.providers import Route
from ortkit.options import Options
from ortkit.report.formats.optimize import Attempt, Speedup
from ortkit.rewrite.editing import named_after
from ortkit.rewrite.fusion import NotFusedError
from ortkit.rewrite.passes import InapplicableError, Job, Pass
from ortkit.rewrite.target import Target
from ortkit.rewrite.working import WorkingModel
from ortkit.session import Session, model_of
from ortkit.session.plan import plan_load
from ortkit.session.variants import rewrite_target

_TIMING_SHARE = 1 / 50  # of the budget, for each pair of versions
_PROBING_SHARE = 1 / 30  # of the budget
_REFINING_SHARE = 0.4  # of the search's time, after which a version that passes is good enough
_HOPELESS = 1 / 4  # of the original's speed, which no pass makes up for
_NOT_TRIED = "There was no time left to try it. Raise --budget."
_NONE_PASSED = "No choice of layers passed."
_OUT_OF_TIME = "The time ran out before a choice of layers passed. Raise --budget."


class ProgressCallback(Protocol):
    def __call__(self, stage: str, done: float = 0) -> object: ...


@dataclass(frozen=True)
class Setup:
    """What the search works with."""

    engine: Engine
    options: Options
    """Those of the original."""
    original: Session
    gate: Gate
    keep_float: Collection[str]
    """Nodes of the original, by `layer_name`."""
    budget: Budget
    deadline: float
    """The end of this search's share of the budget."""
    progress: ProgressCallback
    route: Route | None = None
    """Where the versions run, if that is not as the original does."""
    part: str = ""
    """The stem of its file, if the export has several parts."""

    @property
    def version_options(self) -> Options:
        return self.route.options if self.route else self.options

    def named(self, name: str) -> str:
        return f"{name} on {self.route.name}" if self.route else name

    def open(self, model: WorkingModel) -> Session:
        release_free_memory()  # that of the versions before it
        with warnings.catch_warnings():  # the timings will show what a provider leaves to the CPU
            warnings.simplefilter("ignore", RuntimeWarning)
            return self.engine.session(model.source, self.version_options)

    def open_to_study(self, model: WorkingModel) -> Session:
        """For looking at a model's values, which a provider's own rounding would blur."""
        return replace(self, route=None).open(model)

    def target(self, model: WorkingModel) -> Target:
        device = (self.route or self.original).device
        plan = plan_load(model.source, device, self.version_options, strict=False)
        if plan.provider.compiles:
            raise NotFusedError("the provider compiles the graph, and fuses what it can itself")
        return rewrite_target(plan)

    def time(self, what: str, before: Session, after: Session, *, rough: bool = False) -> Speedup:
        self.progress(f"timing {what}")
        seconds = self.budget.seconds * _TIMING_SHARE
        return speed.measure(before, after, self.gate.timed, seconds, rough=rough)


class _RefusedError(Exception):
    """A version refused a judged sample, so calibration has taken that sample in."""


class PassSearch:
    """The search on one route, for one model or one part of a folder."""

    def __init__(self, setup: Setup, model: WorkingModel) -> None:
        self.setup, self._model = setup, model
        self.best = self._exact = Version(model)
        self.attempts: list[Attempt] = []
        self.tried: list[Version] = []
        """Those that were judged."""
        self._sessions: dict[WorkingModel, Session] = {}
        self._refine_until = share_of(setup.deadline, _REFINING_SHARE)
        self._may_widen, self._trial_s = False, 0.0

    @property
    def best_session(self) -> Session:
        return self._open(self.best)

    @property
    def left_alone(self) -> dict[str, str]:
        """The layers that the best version leaves in float32, named as --keep-float takes them."""
        known = self._model.graph.made_by
        return {named_after(name, known) or name: why for name, why in self.best.left_alone.items()}

    def admits_route(self) -> bool:
        """Times and judges the unchanged model on the route. False if no pass can save it."""
        setup, name, started = self.setup, ORIGINAL, monotonic()
        assert setup.route is not None
        if not setup.budget.allows((self._model, name)):
            self.attempts.append(Attempt(name=name, status="unfinished", reason=_NOT_TRIED))
            return False
        gain = setup.time(name, setup.original, self.best_session, rough=True)
        attempt = Attempt(name=name, status="not faster", speedup=gain)
        # One part of a folder may have to bear a precision from which only the other gains.
        may_gain = gain.value > _HOPELESS and (setup.part or not setup.route.lowers_precision)
        if speed.is_faster(gain) or may_gain:
            self.best = self._exact = self._judged(replace(self.best, gain=gain, speedup=gain))
            self.tried.append(self.best)
            if self.best.failure:
                attempt = replace(attempt, status="inaccurate", reason=self.best.failure)
            elif speed.is_faster(gain):
                attempt = replace(attempt, status="kept")
        self.attempts.append(attempt)
        setup.budget.record((self._model, name), started)
        return bool(self.tried) and not self.best.failure

    def fail(self, error: Exception) -> None:
        self.attempts.append(Attempt(name=self.best.name, status="failed", reason=str(error)))

    def run(self, passes: Sequence[Pass]) -> None:
        """Afterwards, `best` has been judged unless it is the original where that runs."""
        start, attempts, tried = self.best, [*self.attempts], [*self.tried]
        for each in passes:
            self._attempt(each)
        # An exact pass is judged by itself only if it wins, or may be why the others failed.
        exact = self.best if self.best.passes or len(self.tried) == len(tried) else self._exact
        if exact.passes and exact.judged is None:
            self._may_widen = False
            self.tried.append(exact := self._judged(exact))
            self.best = exact if self.best.passes else self.best
            if reason := exact.failure:  # so the passes after it had no fair trial
                self.best = self._exact = start
                wrong = (
                    Attempt(name=e.name, status="inaccurate", reason=reason) for e in exact.passes
                )
                self.attempts, self.tried = [*attempts, *wrong], [*tried, exact]
                self.run([each for each in passes if not each.is_exact])

    def close(self, *kept: WorkingModel) -> None:
        """Closes the sessions of all but the `kept` models."""
        for model in self._sessions.keys() - kept:
            self._sessions.pop(model).close()

    def _open(self, version: Version) -> Session:
        """It stays open for as long as it is the best version, or the one on trial."""
        model = version.model
        if model is self._model and not self.setup.route:
            return self.setup.original
        if model not in self._sessions:
            self.close(self.best.model)
            self._sessions[model] = self.setup.open(model)
        return self._sessions[model]

    def _attempt(self, pass_: Pass) -> None:
        first, self._may_widen = len(self.tried), True
        try:
            try:
                attempt = self._search(pass_)
            except _RefusedError:
                del self.tried[first:]
                attempt = self._search(pass_)
        except InapplicableError as refusal:
            attempt = Attempt(name=pass_.name, status="inapplicable", reason=str(refusal))
        except (ModelError, ProviderError, RunError) as error:  # as when a kernel is missing
            attempt = Attempt(name=pass_.name, status="failed", reason=str(error))
        self.close(self.best.model)
        self.attempts = [_updated(each, self.best) for each in (*self.attempts, attempt)]

    def _search(self, pass_: Pass) -> Attempt:
        setup, base, name, started = self.setup, self._exact, pass_.name, monotonic()
        if setup.route and not (pass_.is_exact or setup.budget.allows((self._model, name))):
            return Attempt(name=name, status="unfinished", reason=_NOT_TRIED)
        setup.progress(f"preparing {name}")
        kept = keep_float.to_leave(setup.keep_float, self._model.graph, base.model.graph)
        loaded, target = model_of(self.best_session), partial(setup.target, base.model)
        on_cpu = loaded.native.only_on_cpu
        job = Job(base.model, target, self._calibrate, kept, loaded.config, on_cpu)
        choices = Choices(pass_.prepare(job), (*base.passes, pass_), kept)
        whole = self._timed(choices.version())
        if pass_.is_exact:
            # The others start from it unless it is slower, as its gain may show only beneath them.
            self._exact = whole if whole.gain and not speed.is_slower(whole.gain) else base
            return self._keep_if_faster(whole)
        # On a device, the profiler sees only how long it takes to queue the work.
        times = self._layer_times(choices, whole) if whole.gain and on_cpu else {}
        if slower := layer_times.slower(_computing(base.model, choices.blocks), times):
            fewer = choices.without(slower)
            other = self._timed(fewer.version())
            if other.gain and whole.gain and other.gain.value > whole.gain.value:
                choices, whole = fewer, other
        if whole.gain and not speed.is_faster(whole.gain):
            return self._keep_if_faster(whole, layer_times.explain(name, times))
        # A small gain may be all that of an exact pass, whose own race was too close to call.
        is_doubtful = len(base.passes) > len(self.best.passes)
        gain = whole.gain
        if gain and is_doubtful and speed.is_marginal(gain) and not speed.beats(gain, base.gain):
            reason = f"It is no faster than {base.name} alone."
            return Attempt(name=name, status="not faster", reason=reason, speedup=whole.gain)
        self.tried.append(whole := self._judged(whole))
        setup.budget.record((self._model, name), started)
        if not whole.failure:  # fewer layers would gain less
            return self._keep_if_faster(whole)
        first, work = len(self.tried), {n: choices.rewrite.layers[n] for n in choices.layers}
        is_finished = self._try_finer(choices, whole, layer_times.savings(work, times))
        why = f"As {whole.name}: {whole.failure}"
        if attempt := self._keep_fastest(self.tried[first:]):
            return replace(attempt, reason=f"{why} {attempt.reason}")
        if is_finished:
            return Attempt(name=name, status="inaccurate", reason=f"{why} {_NONE_PASSED}")
        return Attempt(name=name, status="unfinished", reason=f"{why} {_OUT_OF_TIME}")

    def _layer_times(self, choices: Choices, whole: Version) -> dict[str, layer_times.Times]:
        setup, base, names = self.setup, self._exact.model, list(choices.rewrite.layers)
        setup.progress(f"timing each layer in {choices.name}")
        options, feeds = setup.version_options, setup.gate.timed[0]
        time = partial(layer_times.measure, setup.engine, options, feeds, names)
        before, after = time(base, base), time(base, whole.model)
        return {name: layer_times.Times(before[name], after[name]) for name in choices.layers}

    def _try_finer(self, choices: Choices, whole: Version, savings: Mapping[str, float]) -> bool:
        """Gives the most harmful layers finer forms, or leaves them. False if time runs out."""
        setup = self.setup

        def excess_after(count: int) -> float:
            version = self._judged(choices.version(steps[:count]), may_stop=True)
            judged = version.judged
            assert judged is not None
            self.tried.append(self._timed(version) if judged.is_whole else version)
            return judged.excess

        def has_time(has_passed: bool) -> bool:
            until = self._refine_until if has_passed else setup.deadline
            return monotonic() + self._trial_s < until

        if not (whole.judged and has_time(False)):
            return False
        self.close(self.best.model)
        setup.progress(f"finding the layers that lose accuracy in {choices.name}")
        forms = {name: choices.rewrite.forms(name) for name in choices.layers}
        matter = self._sensitivity({name: each[0].noise for name, each in forms.items()})
        steps = layers.rank(choices.blocks, forms, matter, savings)
        return layers.close_in(steps, whole.judged.excess, excess_after, has_time)

    def _sensitivity(self, noise: Mapping[str, float]) -> dict[str, float]:
        setup, judge = self.setup, self.setup.gate.judge
        with setup.open_to_study(sensitivity.with_noise(self._exact.model, noise)) as session:
            judged = [
                name for name in judge.outputs.keys() - judge.state if name in session.outputs
            ]
            until = monotonic() + setup.budget.seconds * _PROBING_SHARE
            outputs = judged or list(session.outputs)  # an encoder is judged through its decoder
            return sensitivity.measure(session, noise, setup.gate.timed, outputs, until)

    def _timed(self, version: Version) -> Version:
        with suppress(LimitError):  # which the gate will meet too, and name
            sides = self.best_session, self._open(version)
            gain = self.setup.time(version.name, *sides, rough=True)
            return replace(version, gain=gain, speedup=speed.compound(self.best.speedup, gain))
        return version

    def _judged(self, version: Version, *, may_stop: bool = False) -> Version:
        gate, started = self.setup.gate, monotonic()
        progress = partial(self.setup.progress, f"checking the accuracy of {version.name}")
        progress()
        judged = gate.check(session := self._open(version), progress, may_stop=may_stop)
        self._trial_s = max(self._trial_s, monotonic() - started)
        if judged.refuses and self._may_widen:
            self._may_widen = False
            gate.calibrate_on_refused(session)
            raise _RefusedError
        return replace(version, judged=judged)

    def _keep_fastest(self, versions: Sequence[Version]) -> Attempt | None:
        """None if none passes."""
        if not (passing := [(e, e.gain) for e in versions if e.gain and not e.failure]):
            return None
        # Of two that the timings cannot tell apart, the later has more layers lowered.
        quickest = max(gain.low for _, gain in passing)
        best = next(each for each, gain in reversed(passing) if gain.high >= quickest)
        attempt = self._keep_if_faster(best, "That gains too little.")
        return replace(attempt, reason=f"It passes as {best.name}. {attempt.reason}".strip())

    def _keep_if_faster(self, version: Version, why_not: str = "") -> Attempt:
        name, gain = version.passes[-1].name, version.gain
        assert gain is not None
        if not speed.is_faster(gain):
            reason = speed.TOO_NOISY if speed.is_unsteady(gain) else why_not
            return Attempt(name=name, status="not faster", reason=reason, speedup=gain)
        self.best = version
        return Attempt(name=name, status="kept", speedup=gain)

    def _calibrate(self, model: WorkingModel) -> Iterator[Mapping[str, Any]]:
        """Where no samples were set aside, a pass can still look at the few that are timed."""
        gate = self.setup.gate
        self.setup.progress("calibrating")
        with self.setup.open_to_study(model) as session:
            yield from gate.calibrate(session) if gate.calibration else map(session.run, gate.timed)


def _updated(attempt: Attempt, best: Version) -> Attempt:
    """A later pass may take an earlier one's place, or build on one that gained little alone."""
    if any(each.name == attempt.name for each in best.passes):
        return attempt if attempt.status == "kept" else replace(attempt, status="kept", reason="")
    is_replaced = attempt.status == "kept" and attempt.name != ORIGINAL
    return replace(attempt, status="replaced") if is_replaced else attempt


def _computing(model: WorkingModel, blocks: Sequence[layers.Block]) -> list[layers.Block]:
    """The blocks that do more than look rows up. A table is rewritten for its size, not speed."""
    made_by = model.graph.made_by
    return [b for b in blocks if not all(ops.of(made_by[layer]).tables for layer in b)]
