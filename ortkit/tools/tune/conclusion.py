"""What a tuning found, in plain words."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ortkit._util.text import format_names, format_number
from ortkit.report.formats.tune import Confirmation, Timings, Tuning
from ortkit.timing.ratio import CONFIDENCE

_SAMPLES_FOR_P99 = 100


def caveats(random: Collection[str], unapplied: Mapping[str, str]) -> tuple[str, ...]:
    """The warnings that are known before the search starts."""
    warnings = [f"{name} was not applied to the default: {why}" for name, why in unapplied.items()]
    if random:
        warnings.append(
            f"The model is random in {format_names(sorted(random))}, which therefore cannot be "
            "checked. Other providers, graph rewrites and batching were left out. To search them, "
            "give inputs that turn its noise off."
        )
    return tuple(warnings)


def conclude(report: Tuning, winner: int) -> Tuning:
    report = replace(report, complete=True, winner=winner)
    timings = _winning_timings(report)
    limit = report.max_p99_ms
    report = replace(report, within_limit=None if limit is None else timings.p99_ms <= limit)
    return replace(
        report,
        summary=" ".join((_outcome(report), *_on_the_limit(report, timings))),
        warnings=(*report.warnings, *_budget_warnings(report, timings)),
    )


def _winning_timings(report: Tuning) -> Timings:
    if confirmation := report.confirmation:
        return confirmation.challenger if report.winner else confirmation.default
    assert report.candidates[0].timings is not None
    return report.candidates[0].timings


def _outcome(report: Tuning) -> str:
    if confirmation := report.confirmation:
        label, gain = report.candidates[confirmation.candidate].label, _gain(report, confirmation)
        if report.winner:
            return f"{label} wins: in a fresh paired run it had {gain}."
        return f"The default wins. {label} led the search, but in a fresh paired run had {gain}."
    if any(candidate.status == "kept" for candidate in report.candidates):
        return "The default stands, as the candidate that led the search was not confirmed."
    timed = sum(candidate.status == "dropped" for candidate in report.candidates)
    if not timed:
        return "The default stands, as no other candidate could be timed."
    return f"The default wins: no candidate was better, of {timed} timed."


def _gain(report: Tuning, confirmation: Confirmation) -> str:
    ratio, measure = confirmation.ratio, "speed" if report.objective == "latency" else "throughput"
    gain = f"{1 / ratio.value:.2f}x the default's {measure}"
    if ratio.low is None or ratio.high is None:
        return gain
    return f"{gain} ({CONFIDENCE:.0%} interval {1 / ratio.high:.2f} to {1 / ratio.low:.2f})"


def _on_the_limit(report: Tuning, timings: Timings) -> Iterator[str]:
    if report.max_p99_ms is None:
        return
    callers = "one caller" if timings.callers == 1 else f"{timings.callers} callers"
    side = "within" if report.within_limit else "over"
    yield (
        f"With {callers}, the winner's p99 is {format_number(timings.p99_ms)} ms, "
        f"{side} the limit of {report.max_p99_ms:g} ms."
    )
    if confirmation := report.confirmation:
        loser = confirmation.default if report.winner else confirmation.challenger
        if report.within_limit and loser.p99_ms > report.max_p99_ms:
            yield f"The other's is over it, at {format_number(loser.p99_ms)} ms."


def _budget_warnings(report: Tuning, timings: Timings) -> Iterator[str]:
    if report.untried:
        yield f"The budget left {len(report.untried)} of the changes untried. Raise --budget."
    if report.max_p99_ms is not None and timings.iterations < _SAMPLES_FOR_P99:
        yield (
            f"The p99 rests on {timings.iterations} requests, and needs {_SAMPLES_FOR_P99}. "
            "Raise --budget."
        )
