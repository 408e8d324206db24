"""Where a run's time goes, from the runtime's profiler.

`runner` drives a `recording`, whose events become a `timeline`. `copies` and `summary`
sum that up for the report, and `trace` writes it for Perfetto.
"""
