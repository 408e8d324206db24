"""Trying each pass in turn, and keeping the fastest version that passes the gate."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Any, Protocol

from ortkit._util.heap import release_free_memory
from ortkit.engine import Engine
from ortkit.errors import LimitError, ModelError, ProviderError, RunError
from ortkit.optimize import keep_float, layers, speed
from ortkit.optimize.gate import Gate, Judgement
from ortkit.options import Options
from ortkit.report.formats.optimize import Attempt, Speedup
from ortkit.rewrite.passes import InapplicableError, Job, Pass, Rewrite
from ortkit.rewrite.target import Target
from ortkit.rewrite.working import WorkingModel
from ortkit.session import Session
from ortkit.session.plan import plan_load
from ortkit.session.variants import rewrite_target

_TIMING_SHARE = 1 / 20  # of the budget, for each pair of versions
_RANKING_SHARE = 0.4  # of the time that is left
_TOO_NOISY = "The timings are too noisy to be sure. Try again on an idle machine."
_ASKED = "--keep-float names it"
_COSTS_ACCURACY = "among those that cost the most accuracy"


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

    def open(self, model: WorkingModel) -> Session:
        release_free_memory()  # that of the versions before it
        with warnings.catch_warnings():  # the timings will show what a provider leaves to the CPU
            warnings.simplefilter("ignore", RuntimeWarning)
            return self.engine.session(model.source, self.options)

    def target(self, model: WorkingModel) -> Target:
        plan = plan_load(model.source, self.original.device, self.options, strict=False)
        return rewrite_target(plan)


@dataclass(frozen=True)
class Version:
    model: WorkingModel
    passes: tuple[Pass, ...] = ()
    name: str = "original"
    left_alone: Mapping[str, str] = field(default_factory=dict)
    judged: Judgement | None = None
    speedup: Speedup | None = None
    """Over the original."""

    @property
    def failure(self) -> str | None:
        return self.judged.failure if self.judged else None


class PassSearch:
    def __init__(self, setup: Setup, model: WorkingModel) -> None:
        self._setup = setup
        self.best = self._original = self._exact = Version(model)
        self.attempts: list[Attempt] = []
        self.tried: list[Version] = []
        """Those that were timed and judged."""
        self._best_session = setup.original

    def run(self, passes: Sequence[Pass]) -> Speedup | None:
        """Returns the best version's speed over the original's, or None if that is the best."""
        for each in passes:
            self._attempt(each)
            if each.is_exact:  # the others start from its result, and compete with each other
                self._exact = self.best
        if not self.best.passes:
            return None
        # The timings that chose it would flatter it.
        return self._time("the result again", self._setup.original, self._best_session)

    def close(self) -> None:
        if self._best_session is not self._setup.original:
            self._best_session.close()

    def _attempt(self, pass_: Pass) -> None:
        try:
            attempt = self._search(pass_)
        except InapplicableError as refusal:
            attempt = Attempt(name=pass_.name, status="inapplicable", reason=str(refusal))
        except (ModelError, ProviderError, RunError) as error:  # as when a kernel is missing
            attempt = Attempt(name=pass_.name, status="failed", reason=str(error))
        in_use = {each.name for each in self.best.passes}
        self.attempts = [
            replace(each, status="replaced")
            if each.status == "kept" and each.name not in in_use
            else each
            for each in (*self.attempts, attempt)
        ]

    def _search(self, pass_: Pass, *, may_widen: bool = True) -> Attempt:
        setup, base, name = self._setup, self._exact, pass_.name
        setup.progress(f"preparing {name}")
        kept = keep_float.to_leave(setup.keep_float, self._original.model.graph, base.model.graph)
        job = Job(base.model, partial(setup.target, base.model), self._calibrate, kept)
        forms = (_Form(*each, (*base.passes, pass_), kept) for each in pass_.prepare(job))
        if not (form := next(forms)).layers:
            raise InapplicableError(_why_none(form.skipped))
        whole = self._try(form.leaving([]), only_if_faster=not pass_.is_exact)
        if whole.judged and whole.judged.refuses and may_widen:
            with setup.open(whole.model) as session:
                setup.gate.calibrate_on_refused(session)
            self.tried.pop()
            return self._search(pass_, may_widen=False)
        if not whole.failure:  # fewer layers would gain less
            return self._keep_if_faster(whole)
        if pass_.is_exact:
            return Attempt(name=name, status="inaccurate", reason=whole.failure)
        first = len(self.tried)
        for finer in forms if monotonic() < setup.deadline else ():
            if not self._try(finer.leaving([])).failure:
                break  # leaving a few layers of the coarser form may still be faster
            form = finer
        self._try_fewer(form)
        return self._keep_fastest(
            self.tried[first:], f"With every layer in {name}: {whole.failure}", name
        )

    def _try_fewer(self, form: _Form) -> None:
        """Tries versions that leave the most harmful layers in float32."""
        setup = self._setup

        def error_of(chosen: Sequence[layers.Block]) -> float:
            with setup.open(
                form.lowering.apply(dict.fromkeys(layers.flatten(chosen), 0))
            ) as session:
                return setup.gate.error(session)

        def passes(count: int) -> bool:
            return not self._try(form.leaving(layers.flatten(ranked[:count]))).failure

        setup.progress(f"finding the layers that lose accuracy in {form.name}")
        cutoff = monotonic() + (setup.deadline - monotonic()) * _RANKING_SHARE
        work = layers.in_blocks(form.layers, form.lowering.blocks)
        ranked = layers.rank(work, error_of, lambda: monotonic() < cutoff)
        layers.close_in(len(ranked), passes, lambda: monotonic() < setup.deadline)

    def _try(self, version: Version, *, only_if_faster: bool = False) -> Version:
        """The version, timed and judged."""
        setup = self._setup
        with setup.open(version.model) as session:
            with suppress(LimitError):  # which the gate will meet too, and name
                speedup = self._time(version.name, setup.original, session)
                version = replace(version, speedup=speedup)
                if only_if_faster and not speed.is_faster(speedup):
                    return version
            progress = partial(setup.progress, f"checking the accuracy of {version.name}")
            progress()
            self.tried.append(replace(version, judged=setup.gate.check(session, progress)))
        return self.tried[-1]

    def _keep_fastest(self, versions: Sequence[Version], why: str, name: str) -> Attempt:
        if passing := [each for each in versions if not each.failure]:
            # Of two that the timings cannot tell apart, that with more layers lowered is smaller.
            quickest = max(each.speedup.low for each in passing if each.speedup)
            level = (each for each in passing if each.speedup and each.speedup.high >= quickest)
            best = min(level, key=lambda each: len(each.left_alone))
            attempt = self._keep_if_faster(best)
            return replace(
                attempt, reason=f"{why} It passes as {best.name}. {attempt.reason}".strip()
            )
        if monotonic() > self._setup.deadline:
            outcome = "The time ran out before a choice of layers passed. Raise --budget."
            return Attempt(name=name, status="unfinished", reason=f"{why} {outcome}")
        return Attempt(name=name, status="inaccurate", reason=f"{why} No choice of layers passed.")

    def _keep_if_faster(self, version: Version) -> Attempt:
        name, speedup = version.passes[-1].name, version.speedup
        assert speedup is not None
        if speed.is_faster(speedup) and self.best.passes:
            with self._setup.open(version.model) as session:
                speedup = self._time(
                    f"{name} against {self.best.name}", self._best_session, session
                )
        if not speed.is_faster(speedup):
            reason = _TOO_NOISY * speed.is_unsteady(speedup)
            return Attempt(name=name, status="not faster", reason=reason, speedup=speedup)
        session = self._setup.open(version.model)
        self.close()
        self.best, self._best_session = version, session
        return Attempt(name=name, status="kept", speedup=speedup)

    def _calibrate(self, model: WorkingModel) -> Iterator[Mapping[str, Any]]:
        self._setup.progress("calibrating")
        with self._setup.open(model) as session:
            yield from self._setup.gate.calibrate(session)

    def _time(self, what: str, before: Session, after: Session) -> Speedup:
        setup = self._setup
        setup.progress(f"timing {what}")
        return speed.measure(before, after, setup.gate.timed, setup.budget_s * _TIMING_SHARE)


class _Form:
    """One way to lower a model's layers, less those that the user keeps in float32."""

    def __init__(
        self, name: str, lowering: Rewrite, passes: tuple[Pass, ...], kept: Collection[str]
    ) -> None:
        self.lowering, self.name, self.passes = lowering, name, passes
        self.layers = {layer: work for layer, work in lowering.layers.items() if layer not in kept}
        self.skipped = {layer: _ASKED for layer in lowering.layers if layer in kept}
        self.skipped |= lowering.skipped

    def leaving(self, left: Sequence[str]) -> Version:
        model = self.lowering.apply({layer: 0 for layer in self.layers if layer not in left})
        name = self.name + f", less {len(left)} of {len(self.layers)} layers" * bool(left)
        return Version(
            model, self.passes, name, dict.fromkeys(left, _COSTS_ACCURACY) | self.skipped
        )


def _why_none(skipped: Mapping[str, str]) -> str:
    if not skipped:
        return "No layer has float32 weights."
    examples = {why: layer for layer, why in reversed(list(skipped.items()))}
    reasons = (f"{layer!r} cannot, as {why}." for why, layer in examples.items())
    return " ".join(["No layer can change.", *sorted(reasons)])
