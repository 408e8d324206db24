"""Where a run's time goes, from the runtime's profiler.

`runner` runs the model, `recording` puts what the profiler saw on one timeline, `totals` and
`copies` sum that up as a `report`, and `trace` writes it for Perfetto.
"""
