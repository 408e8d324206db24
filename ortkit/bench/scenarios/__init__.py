"""Everything that the author of a benchmark scenario needs. docs/scenarios.md is the tutorial."""

from ortkit.bench.scenarios.base import Case, Context, Outcome, Scenario
from ortkit.report.formats.bench import Finding, Result
from ortkit.samples import NotApplicable

__all__ = ["Case", "Context", "Finding", "NotApplicable", "Outcome", "Result", "Scenario"]
