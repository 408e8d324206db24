"""A comparison in words and table cells, the same for every view."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ortkit._util.text import format_number
from ortkit.report.wording.common import format_options, notable_options

if TYPE_CHECKING:
    from ortkit.report.formats.compare import Accuracy, Comparison, Row, Side
    from ortkit.timing.ratio import Ratio

ACCURACY_HEADERS = ("output", "case", "agreement", "largest error", "cosine")

_NONE = "-"
_COSINE_PLACES = 6
_SENTENCES = {
    "faster": "B is faster than A",
    "slower": "B is slower than A",
    "same": "B is as fast as A",
    "inconclusive": "The timings cannot tell B from A",
}


def headline(comparison: Comparison) -> str:
    rows = comparison.rows
    if len(rows) == 1:
        ratio = rows[0].ratio
        return (
            f"{_SENTENCES[rows[0].verdict]}: it takes {_times(ratio.value)} times as long "
            f"({format_interval(ratio)})."
        )
    verdicts = [row.verdict for row in rows]
    counts = (f"{verdicts.count(each)} {each}" for each in _SENTENCES if each in verdicts)
    return (
        f"B against A in {len(rows)} cases: {', '.join(counts)}." if rows else "Nothing was timed."
    )


def timing_headers(comparison: Comparison) -> tuple[str, ...]:
    figure = "p50 ms" if comparison.measure == "latency" else "items/s"
    interval = f"{comparison.confidence:.0%} interval"
    return ("case", "verdict", f"A {figure}", f"B {figure}", "time B/A", interval)


def timing_cells(comparison: Comparison, row: Row) -> list[str]:
    by_latency = comparison.measure == "latency"
    figures = (side.p50_ms if by_latency else side.items_per_s for side in (row.a, row.b))
    ratio = (_times(row.ratio.value), format_interval(row.ratio))
    return [row.name, row.verdict, *map(format_number, figures), *ratio]


def accuracy_cells(output: Accuracy) -> list[str]:
    figures = (format_error(output.max_error), format_cosine(output.cosine))
    return [output.name, output.case, output.agreement, *figures]


def accuracy_notes(comparison: Comparison) -> list[str]:
    notes = (f"{each.name}: {each.note}." for each in comparison.outputs if each.note)
    return list(dict.fromkeys(notes))


def describe_method(comparison: Comparison) -> list[str]:
    if not (comparison.paired and comparison.rows):
        return []
    result, callers = comparison.rows[0].a, comparison.settings["callers"]
    under = f" under {callers} callers" if comparison.measure == "throughput" else ""
    rounds = len(result.round_sizes)
    return [f"{comparison.measure}{under}; rounds in turn, each newly loaded: {rounds}"]


def describe_side_options(side: Side) -> list[str]:
    unapplied = (f"{name} was not applied: {why}" for name, why in side.unapplied.items())
    return [format_options(notable_options(side.options)), *unapplied]


def format_interval(ratio: Ratio) -> str:
    if ratio.low is None or ratio.high is None:
        return "too few rounds"
    return f"{_times(ratio.low)} to {_times(ratio.high)}"


def format_error(error: float | None) -> str:
    return _NONE if error is None else f"{error:.3g}"


def format_cosine(cosine: float | None) -> str:
    """Rounded down, so that one below a limit never reads as the limit."""
    if cosine is None:
        return _NONE
    scale = 10**_COSINE_PLACES
    return f"{math.floor(round(cosine * scale, 4)) / scale:.{_COSINE_PLACES}f}"


def _times(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 1000 else f"{ratio:.2g}"
