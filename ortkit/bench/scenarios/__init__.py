"""Everything that the author of a benchmark scenario needs. docs/scenarios.md is the tutorial."""

from ortkit.bench.inputs import NotApplicable
from ortkit.bench.report import Finding, Result
from ortkit.bench.scenarios.base import Case, Context, Outcome, Scenario

__all__ = ["Case", "Context", "Finding", "NotApplicable", "Outcome", "Result", "Scenario"]
