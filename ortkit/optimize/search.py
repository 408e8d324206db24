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
from ortkit.optimize.choices import Choices, Version
from ortkit.optimize.gate import Gate
from ortkit.options import Options
from ortkit.report.formats.optimize import Attempt, Speedup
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
_NONE_PASSED = "No choice of layers passed."
_OUT_OF_TIME = "The time ran out before a choice of layers passed. Raise --budget."


class ProgressCallback(Protocol):
    def __call__(self, stage: str, done: float = 0) -> object: ...


@dataclass(frozen=True)
class Setup:
    """What the search works with."""

    engine: Engine
    options: Options
    original: Session
    gate: Gate
    keep_float: Collection[str]
    """Nodes of the original, by `layer_name`."""
    budget_s: float
    deadline: float
    progress: ProgressCallback
    reference: Options | None = None
    """Those of the original, if `options` name another provider or precision."""

    def open(self, model: WorkingModel) -> Session:
        release_free_memory()  # that of the versions before it
        with warnings.catch_warnings():  # the timings will show what a provider leaves to the CPU
            warnings.simplefilter("ignore", RuntimeWarning)
            return self.engine.session(model.source, self.options)

    def open_to_study(self, model: WorkingModel) -> Session:
        """For looking at a model's values, which a provider's own rounding would blur."""
        return replace(self, options=self.reference or self.options).open(model)

    def target(self, model: WorkingModel) -> Target:
        plan = plan_load(model.source, self.original.device, self.options, strict=False)
        if plan.provider.compiles:
            raise NotFusedError("the provider compiles the graph, and fuses what it can itself")
        return rewrite_target(plan)

    def time(self, what: str, before: Session, after: Session, *, rough: bool = False) -> Speedup:
        self.progress(f"timing {what}")
        seconds = self.budget_s * _TIMING_SHARE
        return speed.measure(before, after, self.gate.timed, seconds, rough=rough)


class _RefusedError(Exception):
    """A version refused a judged sample, so calibration has taken that sample in."""


class PassSearch:
    def __init__(self, setup: Setup, model: WorkingModel) -> None:
        self._setup = setup
        self.best = self._original = self._exact = Version(model)
        self.attempts: list[Attempt] = []
        self.tried: list[Version] = []
        """Those that were judged."""
        self._best_session = setup.original
        self._refine_until = monotonic() + (setup.deadline - monotonic()) * _REFINING_SHARE
        self._may_widen = True

    def run(self, passes: Sequence[Pass]) -> Speedup | None:
        """Returns the best version's speed over the original's, or None if that is the best."""
        for each in passes:
            self._attempt(each)
        # An exact pass is judged by itself only if it wins, or may be why the others failed.
        exact = self.best if self.best.passes or not self.tried else self._exact
        if exact.passes and exact.judged is None:
            self._may_widen = False
            with self._setup.open(exact.model) as session:
                self.tried.append(exact := self._judged(exact, session))
            if exact.failure:
                return self._run_without(exact, passes)
            self.best = exact if self.best.passes else self.best
        if not self.best.passes:
            return None
        # The timings that chose it would flatter it.
        return self._setup.time("the result again", self._setup.original, self._best_session)

    def close(self) -> None:
        if self._best_session is not self._setup.original:
            self._best_session.close()

    def _run_without(self, wrong: Version, passes: Sequence[Pass]) -> Speedup | None:
        """Starts again, since the passes after an inaccurate exact one had no fair trial."""
        self.close()
        self.best = self._exact = self._original
        self._best_session, self.tried = self._setup.original, [wrong]
        self.attempts = [
            Attempt(name=each.name, status="inaccurate", reason=wrong.failure or "")
            for each in wrong.passes
        ]
        return self.run([each for each in passes if not each.is_exact])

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
        in_use = {each.name for each in self.best.passes}
        self.attempts = [_updated(each, in_use) for each in (*self.attempts, attempt)]

    def _search(self, pass_: Pass) -> Attempt:
        setup, base, name = self._setup, self._exact, pass_.name
        setup.progress(f"preparing {name}")
        kept = keep_float.to_leave(setup.keep_float, self._original.model.graph, base.model.graph)
        config = model_of(setup.original).config
        job = Job(base.model, partial(setup.target, base.model), self._calibrate, kept, config)
        choices = Choices(pass_.prepare(job), (*base.passes, pass_), kept)
        whole = self._timed(choices.version())
        if pass_.is_exact:
            # The others start from it unless it is slower, as its gain may show only beneath them.
            self._exact = whole if whole.gain and not speed.is_slower(whole.gain) else base
            return self._keep_if_faster(whole)
        times = self._layer_times(choices, whole)
        if slower := layer_times.slower(_computing(base.model, choices.blocks), times):
            fewer = choices.without(slower)
            other = self._timed(fewer.version())
            if other.gain and whole.gain and other.gain.value > whole.gain.value:
                choices, whole = fewer, other
        if whole.gain and not speed.is_faster(whole.gain):
            return self._keep_if_faster(whole, layer_times.explain(name, times))
        if whole.speedup and base is not self.best and not speed.beats(whole.speedup, base.speedup):
            reason = f"It is no faster than {base.name} alone."
            return Attempt(name=name, status="not faster", reason=reason, speedup=whole.gain)
        with setup.open(whole.model) as session:
            self.tried.append(whole := self._judged(whole, session))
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
        """Empty on a device, where the profiler sees only how long it takes to queue the work."""
        setup, base, names = self._setup, self._exact.model, list(choices.rewrite.layers)
        if not (whole.gain and model_of(self._best_session).native.only_on_cpu):
            return {}
        setup.progress(f"timing each layer in {choices.name}")
        time = partial(layer_times.measure, setup.engine, setup.options, setup.gate.timed[0], names)
        before, after = time(base, base), time(base, whole.model)
        return {name: layer_times.Times(before[name], after[name]) for name in choices.layers}

    def _try_finer(self, choices: Choices, whole: Version, savings: Mapping[str, float]) -> bool:
        """Gives the most harmful layers finer forms, or leaves them. False if time runs out."""
        setup, trial_s = self._setup, 0.0

        def excess_after(count: int) -> float:
            nonlocal trial_s
            started, version = monotonic(), choices.version(steps[:count])
            with setup.open(version.model) as session:
                version = self._judged(version, session, may_stop=True)
                judged = version.judged
                assert judged is not None
                self.tried.append(self._raced(version, session) if judged.is_whole else version)
            trial_s = max(trial_s, monotonic() - started)
            return judged.excess

        def has_time(has_passed: bool) -> bool:
            return monotonic() + trial_s < (self._refine_until if has_passed else setup.deadline)

        if not (whole.judged and has_time(False)):
            return False
        setup.progress(f"finding the layers that lose accuracy in {choices.name}")
        forms = {name: choices.rewrite.forms(name) for name in choices.layers}
        matter = self._sensitivity({name: each[0].noise for name, each in forms.items()})
        steps = layers.rank(choices.blocks, forms, matter, savings)
        return layers.close_in(steps, whole.judged.excess, excess_after, has_time)

    def _sensitivity(self, noise: Mapping[str, float]) -> dict[str, float]:
        setup, judge = self._setup, self._setup.gate.judge
        with setup.open_to_study(sensitivity.with_noise(self._exact.model, noise)) as session:
            judged = [
                name for name in judge.outputs.keys() - judge.state if name in session.outputs
            ]
            until = monotonic() + setup.budget_s * _PROBING_SHARE
            outputs = judged or list(session.outputs)  # an encoder is judged through its decoder
            return sensitivity.measure(session, noise, setup.gate.timed, outputs, until)

    def _timed(self, version: Version) -> Version:
        with self._setup.open(version.model) as session:
            return self._raced(version, session)

    def _raced(self, version: Version, session: Session) -> Version:
        with suppress(LimitError):  # which the gate will meet too, and name
            gain = self._setup.time(version.name, self._best_session, session, rough=True)
            return replace(version, gain=gain, speedup=speed.compound(self.best.speedup, gain))
        return version

    def _judged(self, version: Version, session: Session, *, may_stop: bool = False) -> Version:
        gate = self._setup.gate
        progress = partial(self._setup.progress, f"checking the accuracy of {version.name}")
        progress()
        judged = gate.check(session, progress, may_stop=may_stop)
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
        session = self._setup.open(version.model)
        self.close()
        self.best, self._best_session = version, session
        return Attempt(name=name, status="kept", speedup=gain)

    def _calibrate(self, model: WorkingModel) -> Iterator[Mapping[str, Any]]:
        """Where no samples were set aside, a pass can still look at the few that are timed."""
        gate = self._setup.gate
        self._setup.progress("calibrating")
        with self._setup.open_to_study(model) as session:
            yield from gate.calibrate(session) if gate.calibration else map(session.run, gate.timed)


def _updated(attempt: Attempt, in_use: Collection[str]) -> Attempt:
    """A later pass may take an earlier one's place, or build on one that gained little alone."""
    if attempt.name in in_use:
        return attempt if attempt.status == "kept" else replace(attempt, status="kept", reason="")
    return replace(attempt, status="replaced") if attempt.status == "kept" else attempt


def _computing(model: WorkingModel, blocks: Sequence[layers.Block]) -> list[layers.Block]:
    """The blocks that do more than look rows up. A table is rewritten for its size, not speed."""
    made_by = model.graph.made_by
    return [b for b in blocks if not all(ops.of(made_by[layer]).tables for layer in b)]
