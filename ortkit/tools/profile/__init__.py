"""Where a run's time goes, from the runtime's profiler.

`runner` has `turns` run the model while `recording` watches, which gives a `timeline`. `totals`
and `copies` sum that up for the `report`, and `trace` writes it for Perfetto.
"""
