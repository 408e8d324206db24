"""The benchmark: sample inputs, scenarios, timing, statistics and reports."""
