"""Where a run's time goes, from the runtime's profiler.

`runner` drives `paired_runs`, and `recording` turns their events into a `timeline`. `copies`
and `summary` sum that up for the report, and `trace` writes it for Perfetto.
"""
