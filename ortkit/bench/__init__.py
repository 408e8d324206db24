"""The benchmark: its runner, scenarios and statistics."""
