"""A tuning in words and table cells, the same for every view."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkit._util.text import format_number
from ortkit.report.wording.common import format_options, notable_options

if TYPE_CHECKING:
    from ortkit.report.formats.tune import Candidate, Timings, Tuning

TIMING_HEADERS = ("callers", "p50 ms", "p99 ms", "requests/s")
CANDIDATE_HEADERS = (*TIMING_HEADERS, "speed-up")


def describe_goal(report: Tuning) -> str:
    limit = f" with a p99 of at most {report.max_p99_ms:g} ms" if report.max_p99_ms else ""
    return f"{report.objective}{limit}; took {report.elapsed_s:.0f} s of {report.budget_s:g}"


def describe_choice(report: Tuning) -> list[str]:
    if report.winner is None:
        return []
    options = report.candidates[report.winner].options
    return [format_options({"provider": options["provider"], **notable_options(options)})]


def describe_untried(report: Tuning) -> list[str]:
    return ["; ".join(report.untried)] if report.untried else []


def timing_cells(timings: Timings | None) -> list[str]:
    if timings is None:
        return [""] * len(TIMING_HEADERS)
    numbers = (timings.p50_ms, timings.p99_ms, timings.requests_per_s)
    return [str(timings.callers), *map(format_number, numbers)]


def candidate_cells(candidate: Candidate) -> list[str]:
    speedup = "" if candidate.speedup is None else f"{candidate.speedup:.2f}x"
    return [*timing_cells(candidate.timings), speedup]
