"""From timed rounds to a report's results, and warnings about their quality."""

from collections.abc import Sequence

import numpy as np

from ortkit.report.formats.bench import SAMPLES_NEEDED, Result
from ortkit.report.wording import format_interval, format_ratio
from ortkit.timing.ratio import paired_ratio
from ortkit.timing.rounds import Round

_UNSTABLE_SPREAD = 0.25


def summarize(scenario: str, case: str, path: str, items: int, rounds: Sequence[Round]) -> Result:
    samples = [sample for round_ in rounds for sample in round_.samples_ms]
    p50, p90, p95, p99 = (float(value) for value in np.percentile(samples, (50, 90, 95, 99)))
    wall_s = sum(round_.wall_ms for round_ in rounds) / 1000
    return Result(
        scenario=scenario,
        case=case,
        path=path,
        items=items,
        iterations=len(samples),
        min_ms=min(samples),
        mean_ms=float(np.mean(samples)),
        p50_ms=p50,
        p90_ms=p90,
        p95_ms=p95,
        p99_ms=p99,
        max_ms=max(samples),
        items_per_s=items * len(samples) / max(wall_s, 1e-9),
        samples_ms=tuple(samples),
        round_sizes=tuple(len(round_.samples_ms) for round_ in rounds),
    )


def round_medians(result: Result) -> list[float]:
    ends = np.cumsum(result.round_sizes)[:-1]
    return [float(np.median(part)) for part in np.split(np.array(result.samples_ms), ends)]


def speedup(usual: Result, other: Result, name: str) -> tuple[str, dict[str, object]]:
    """How the speed of `other`, called `name`, compares: a clause, and a finding's values."""
    ratio = paired_ratio(round_medians(other), round_medians(usual))
    values: dict[str, object] = {"speedup": ratio.value}
    values |= {"speedup_low": ratio.low, "speedup_high": ratio.high}
    if ratio.verdict == "inconclusive":
        return f"These samples cannot tell whether {name} is faster than {usual.case}", values
    figure = f"{format_ratio(ratio.value)}x ({format_interval(ratio)}) the speed of {usual.case}"
    return f"{name.capitalize()} has {figure}", values


def spread(result: Result) -> float:
    """How far the rounds disagree: the 10th to 90th percentile of their medians, over the 50th."""
    low, middle, high = np.percentile(round_medians(result), (10, 50, 90))
    return float((high - low) / middle) if middle else 0.0


def timing_warnings(results: Sequence[Result], callers: int) -> list[str]:
    """At most one warning of each kind, however many cases it concerns."""
    warnings = []
    if unstable := [result for result in results if spread(result) > _UNSTABLE_SPREAD]:
        worst = max(unstable, key=spread)
        warnings.append(
            f"Timings are unstable in {len(unstable)} of {len(results)} cases: rounds differ by up "
            f"to {spread(worst):.0%} ({worst.scenario}: {worst.case}). Is the machine busy?"
        )
    if short := [each.iterations for each in results if each.iterations < SAMPLES_NEEDED["p99"]]:
        needs = (
            f"{name} needs {count}" for name, count in SAMPLES_NEEDED.items() if min(short) < count
        )
        warnings.append(
            f"Too few samples in {len(short)} of {len(results)} cases: {', '.join(needs)}. "
            "Raise --iterations."
        )
    if any(result.iterations < callers for result in results):
        warnings.append(
            f"With fewer --iterations than the {callers} callers, some callers never called."
        )
    return warnings
