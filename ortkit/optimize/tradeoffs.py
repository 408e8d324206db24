"""What the report says of the versions that were tried: what would select each, or gain at all."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ortkit.measure.judge import Judge
from ortkit.measure.limits import Limits, figures, round_down
from ortkit.measure.summary import Summary
from ortkit.optimize import speed
from ortkit.optimize.choices import ORIGINAL, Version
from ortkit.report.formats.optimize import Attempt, Speedup, TriedVersion
from ortkit.rewrite.passes import all_passes

_FLAGS = ("min_kept", "min_agreement", "min_cosine", "tolerance")
_FINEST_GAP, _TOO_QUICK_MS = 1e-6, 0.3
_NEARNESS = {"unfinished": 4, "inaccurate": 3, "kept": 2, "not faster": 2, "failed": 1}
_NOTHING_TO_FUSE = "It has nothing to fuse."
_TUNE = "Other threads or larger batches may still gain, and `ortkit tune` finds those."


def describe(version: Version, judge: Judge, *, is_written: bool) -> TriedVersion:
    assert version.judged is not None
    summary, metric = version.judged.summary, version.judged.metric
    if not version.judged.is_whole:  # figures from some of the samples would pass for whole ones
        return TriedVersion(
            name=version.name, speedup=None, samples=summary.samples, failure=version.failure
        )
    outputs = [each for name, each in summary.outputs.items() if name not in judge.state]
    scores = [each for each in outputs if each.name in judge.classified and each.output.has_classes]
    is_gain = version.speedup is not None and speed.is_faster(version.speedup)
    return TriedVersion(
        name=version.name,
        speedup=version.speedup,
        samples=summary.samples,
        kept=_least(share.value for each in scores for share in (each.kept, each.kept_away)),
        agreement=_least(each.agreement.value for each in scores),
        cosine=_least(each.worst_cosine for each in outputs),
        worst_channel=_most(c.worst for each in outputs if (c := each.channels)),
        worst_position=_most(each.position.value for each in outputs),
        metric=metric,
        failure=version.judged.failure,
        written=is_written,
        flags=_flags(version, judge) if is_gain and not is_written else "",
    )


def why_nothing(
    attempts: Sequence[Attempt], versions: Sequence[TriedVersion], timed_again: Speedup | None
) -> str:
    """Why nothing gained, and what would. The pass that came nearest speaks for all."""
    nearest = max(reversed(attempts), key=lambda each: _NEARNESS.get(each.status, 0), default=None)
    if nearest is None:
        return ""
    name, speedup = nearest.name, timed_again if nearest.status == "kept" else nearest.speedup
    failed = [each for each in versions if each.failure]
    if nearest.status == "unfinished":
        version = f"the {name}" if name.startswith(ORIGINAL) else f"a version in {name}"
        return f"The time ran out before {version} had passed. Raise --budget."
    if speedup and speed.is_unsteady(speedup):
        return f"With {name} it may be {speedup.value:.1f}x as fast. {speed.TOO_NOISY}"
    if gains := [(e.speedup.value, e) for e in failed if e.speedup and speed.is_faster(e.speedup)]:
        gain, best = max(gains, key=lambda each: (bool(each[1].flags), each[0]))
        return f"With {name} it would be {gain:.1f}x as fast, but {_drawback(best)}"
    if failed:
        why = f"Too few layers are accurate enough in {name} to make it faster."
    elif not speedup:
        why = f"It cannot use {name}. {nearest.reason}" if nearest.reason else _NOTHING_TO_FUSE
    elif speedup.before_ms < _TOO_QUICK_MS:
        why = f"A run takes only {speedup.before_ms:.2g} ms, too little for {name} to gain."
    else:
        why = f"With {name} it is no faster."
    return f"{why} {_TUNE}"


def _drawback(version: TriedVersion) -> str:
    if not version.samples:  # it refused one, and so has no figures
        return "it would refuse some inputs. Give more samples, of every kind."
    advice = [f"accept that with {version.flags}"] * bool(version.flags)
    advice += ["judge it by your own --metric"] * (version.metric is None)
    ways = ", or ".join(advice or ["lower --min-kept"])
    return f"its answers would change too much. You can {ways}."


def _flags(version: Version, judge: Judge) -> str:
    """The strictest limits that it passes, so that no less accurate version does."""
    assert version.judged is not None
    summary, metric = version.judged.summary, version.judged.metric
    precision = []
    if version.passes:  # the unchanged model is a version too, on another provider
        last = version.passes[-1]
        name = "float32" if last.is_exact else last.name
        precision = [f"--precision {name}"] * (last != all_passes()[-1])  # or a later pass may win
    if all(each.is_exact for each in version.passes) and not version.failure:
        return " ".join(precision)
    is_scored = metric is not None and metric.score is not None and metric.kept >= 0
    if not (judge.standard.has_defaults or is_scored):  # no flag lifts the metric, or exactness
        return ""
    given = tuple(name for name in _FLAGS if getattr(judge.standard.given, name) is not None)
    # Without classes, --min-agreement would lift every limit and protect nothing.
    has_classes = any(judge.outputs[name].has_classes for name in judge.classified)
    others = [("min_kept",), ("min_agreement",)] * has_classes + [("min_cosine",)]
    choices = [given] if metric else [given, *others]
    for names in choices if summary.samples else ():
        if (limits := _strictest(names, summary, judge)) is not None and (names or metric):
            if metric:
                limits = replace(limits, min_kept=_just_below(metric.kept))
            flags = (
                f"--{n.replace('_', '-')} {v:g}" for n, v in vars(limits).items() if v is not None
            )
            return " ".join([*precision, *flags])
    return ""


def _strictest(names: Sequence[str], summary: Summary, judge: Judge) -> Limits | None:
    """None if no values of these limits let it pass, on as many samples as there are."""
    other = judge.holding_to(replace(judge.standard, given=Limits(**dict.fromkeys(names, 0.5))))
    values = {}
    for name in names:
        held = (summary.outputs[n] for n, e in other.limits.items() if getattr(e, name) is not None)
        bounds = [f.bound for each in held for f in figures(name, each) if f.bound is not None]
        if not bounds or not all(map(math.isfinite, bounds)):
            return None
        values[name] = (
            float(f"{max(bounds) * 1.05:.2g}") if name == "tolerance" else _just_below(min(bounds))
        )
    other = judge.holding_to(replace(judge.standard, given=Limits(**values)))
    passes = other.samples_needed <= other.samples and not other.failures(
        summary, for_new_data=True
    )
    return other.standard.given if passes else None


def _just_below(figure: float) -> float:
    """With two digits of its distance from 1."""
    gap = max(1 - figure, _FINEST_GAP)
    return round_down(1 - gap, min(6, 1 - math.floor(math.log10(gap))))


def _least(values: Iterable[float | None]) -> float | None:
    return min((each for each in values if each is not None), default=None)


def _most(values: Iterable[float | None]) -> float | None:
    return max((each for each in values if each is not None), default=None)
