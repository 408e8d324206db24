"""Trying each pass in turn, and keeping the fastest version that passes the gate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Any, Protocol

from ortkit._util.heap import release_free_memory
from ortkit.accuracy.summary import Summary
from ortkit.engine import Engine
from ortkit.errors import ModelError, ProviderError, RunError
from ortkit.optimize import layers, speed
from ortkit.optimize.gate import Gate, Judgement
from ortkit.optimize.requests import Requests
from ortkit.options import Options
from ortkit.report.formats.optimize import Attempt, Speedup
from ortkit.rewrite.float16 import Float16
from ortkit.rewrite.fusion import NotFusedError
from ortkit.rewrite.fusion.rewriting import fuse
from ortkit.rewrite.int8 import Int8
from ortkit.rewrite.precision import PrecisionPass
from ortkit.rewrite.target import Target
from ortkit.rewrite.working import WorkingModel
from ortkit.session import Session
from ortkit.session.plan import plan_load
from ortkit.session.variants import rewrite_target

_TIMING_SHARE = 1 / 20  # of the budget, for each pair of versions
_RANKING_SHARE = 0.4  # of the time that is left
_LEAST_GAIN_TO_SHOW = 1.1  # on a quiet machine, the interval of such a gain is above 1
_TOO_NOISY = "The timings are too noisy to be sure. Try on an idle machine, or raise --budget."
_COSTS_ACCURACY = "among those that cost the most accuracy"


class ProgressCallback(Protocol):
    def __call__(self, stage: str, done: float = 0) -> object: ...


@dataclass(frozen=True)
class Setup:
    """What the search works with."""

    engine: Engine
    options: Options
    original: Session
    requests: Requests
    gate: Gate
    budget_s: float
    deadline: float
    progress: ProgressCallback

    def open(self, model: WorkingModel) -> Session:
        release_free_memory()  # that of the versions before it
        return self.engine.session(model.source, self.options)

    def target(self, model: WorkingModel) -> Target:
        plan = plan_load(model.source, self.original.device, self.options, strict=False)
        return rewrite_target(plan)


@dataclass(frozen=True)
class Version:
    model: WorkingModel
    passes: tuple[str, ...] = ()
    judged: Judgement = field(default_factory=lambda: Judgement(Summary(), None, has_margin=True))
    left_alone: Mapping[str, str] = field(default_factory=dict)


class PassSearch:
    def __init__(self, setup: Setup, model: WorkingModel) -> None:
        self._setup = setup
        self.best = self._float32 = Version(model)
        self.attempts: list[Attempt] = []
        self._best_session = setup.original

    def run(self, precisions: Sequence[str]) -> Speedup | None:
        """Returns the best version's speed over the original's, or None if that is the best."""
        self._attempt("fusion", self._fuse)
        self._float32 = self.best
        for name in precisions:
            self._attempt(name, partial(self._lower, name))
        if not self.best.passes:
            return None
        # The timings that chose it would flatter it.
        self._setup.progress("timing the result against the original")
        return self._measure(self._setup.original, self._best_session)

    def close(self) -> None:
        if self._best_session is not self._setup.original:
            self._best_session.close()

    def _attempt(self, name: str, work: Callable[[], Attempt]) -> None:
        try:
            attempt = work()
        except NotFusedError as refusal:
            attempt = Attempt(name=name, status="inapplicable", reason=_sentence(refusal))
        except (ModelError, ProviderError, RunError) as error:  # as when a kernel is missing
            attempt = Attempt(name=name, status="failed", reason=str(error))
        self.attempts = [
            replace(each, status="replaced")
            if each.status == "kept" and each.name not in self.best.passes
            else each
            for each in (*self.attempts, attempt)
        ]

    def _fuse(self) -> Attempt:
        self._setup.progress("fusing attention")
        model = fuse(self.best.model, self._setup.target(self.best.model))
        with self._setup.open(model) as session:
            judged = self._judge("fusion", session)
        if judged.failure:
            return Attempt(name="fusion", status="inaccurate", reason=judged.failure)
        return self._keep_if_faster(Version(model, ("fusion",), judged))

    def _lower(self, name: str) -> Attempt:
        setup, base = self._setup, self._float32
        setup.progress(f"converting to {name}")
        lowering: PrecisionPass = (
            Int8(base.model, self._calibrate) if name == "int8" else Float16(base.model)
        )
        if not lowering.layers:
            return Attempt(name=name, status="inapplicable", reason=_why_none(lowering.skipped))
        whole = Version(lowering.apply(lowering.layers), (*base.passes, name))
        with self._setup.open(whole.model) as session:
            speedup = self._time(name, session)
            if not speed.is_faster(speedup):  # and fewer layers would gain less
                return _not_faster(name, speedup)
            judged = self._judge(name, session)
        whole = replace(whole, judged=judged, left_alone=lowering.skipped)
        if judged.has_margin:
            return self._keep_if_faster(whole, speedup)
        return self._lower_fewer(lowering, whole)

    def _lower_fewer(self, lowering: PrecisionPass, whole: Version) -> Attempt:
        """Prefers a version that has a margin, and else takes any that passes and is faster."""
        name = whole.passes[-1]
        fault = whole.judged.failure or "The result is close to the limits."
        why = f"With every layer in {name}: {fault}"
        tried = sorted([whole, *self._try_fewer(lowering, whole)], key=lambda v: len(v.left_alone))
        safe = [each for each in tried if each.judged.has_margin][:1]
        close = [each for each in tried if not (each.judged.failure or each.judged.has_margin)][:1]
        attempt = None
        for version in (*safe, *close):
            left = len(version.left_alone) - len(lowering.skipped)
            outcome = f" It passes with {left} of {len(lowering.layers)} left in float32."
            attempt = self._keep_if_faster(version)
            attempt = replace(
                attempt, reason=f"{why}{outcome * bool(left)} {attempt.reason}".strip()
            )
            if attempt.status == "kept":
                break
        if attempt:
            return attempt
        if monotonic() > self._setup.deadline:
            outcome = "The time ran out before a choice of layers passed. Raise --budget."
            return Attempt(name=name, status="unfinished", reason=f"{why} {outcome}")
        return Attempt(name=name, status="inaccurate", reason=f"{why} No choice of layers passed.")

    def _try_fewer(self, lowering: PrecisionPass, whole: Version) -> list[Version]:
        """Versions that leave the most harmful layers in float32, each with how it did."""
        setup, name, tried = self._setup, whole.passes[-1], list[Version]()

        def error_of(chosen: Sequence[layers.Block]) -> float:
            with setup.open(lowering.apply(layers.flatten(chosen))) as session:
                return setup.gate.error(session)

        def passes(count: int) -> bool:
            model = lowering.apply(layers.flatten(ranked[count:]))
            left = dict.fromkeys(layers.flatten(ranked[:count]), _COSTS_ACCURACY)
            with setup.open(model) as session:
                judged = self._judge(f"{name} with {len(left)} left out", session, is_picked=True)
            tried.append(Version(model, whole.passes, judged, {**left, **lowering.skipped}))
            return judged.has_margin

        setup.progress(f"finding the layers that lose accuracy in {name}")
        cutoff = monotonic() + (setup.deadline - monotonic()) * _RANKING_SHARE
        work = layers.in_blocks(lowering.layers, lowering.blocks)
        ranked = layers.rank(work, error_of, lambda: monotonic() < cutoff)
        layers.close_in(len(ranked), passes, lambda: monotonic() < setup.deadline)
        return tried

    def _keep_if_faster(self, version: Version, speedup: Speedup | None = None) -> Attempt:
        name = version.passes[-1]
        if speedup is None:
            with self._setup.open(version.model) as session:
                speedup = self._time(name, session)
        if not speed.is_faster(speedup):
            return _not_faster(name, speedup)
        session = self._setup.open(version.model)
        self.close()
        self.best, self._best_session = version, session
        return Attempt(name=name, status="kept", speedup=speedup)

    def _calibrate(self, model: WorkingModel) -> Iterator[Mapping[str, Any]]:
        requests = self._setup.requests
        self._setup.progress("calibrating")
        with self._setup.open(model) as session:
            yield from map(session.run, requests.feeds(requests.calibration))

    def _judge(self, what: str, session: Session, *, is_picked: bool = False) -> Judgement:
        progress = partial(self._setup.progress, f"checking the accuracy of {what}")
        progress()
        return self._setup.gate.judge(session, progress, is_picked=is_picked)

    def _time(self, what: str, session: Session) -> Speedup:
        self._setup.progress(f"timing {what}")
        return self._measure(self._best_session, session)

    def _measure(self, before: Session, after: Session) -> Speedup:
        setup = self._setup
        requests = list(setup.requests.feeds(setup.requests.timed))
        return speed.measure(before, after, requests, setup.budget_s * _TIMING_SHARE)


def _not_faster(name: str, speedup: Speedup) -> Attempt:
    reason = _TOO_NOISY if speedup.value > _LEAST_GAIN_TO_SHOW else ""
    return Attempt(name=name, status="not faster", reason=reason, speedup=speedup)


def _why_none(skipped: Mapping[str, str]) -> str:
    if not skipped:
        return "No layer has float32 weights."
    examples = {why: layer for layer, why in reversed(list(skipped.items()))}
    reasons = (f"{layer!r} cannot, as {why}." for why, layer in examples.items())
    return " ".join(["No layer can change.", *sorted(reasons)])


def _sentence(clause: object) -> str:
    text = str(clause).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."
