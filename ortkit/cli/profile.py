"""`ortkit profile`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import typer

from ortkit.cli import flags
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option
from ortkit.cli.supervisor import supervise

_MOST_ROWS = 1_000_000


def profile(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    top: int = option("--top N", "Rows to print in each table. Default: 10.", default=10),
    trace: Path | None = option("--trace FILE", "Also write a trace for Perfetto."),
    iterations: int | None = flags.ITERATIONS,
    warmup: int | None = flags.WARMUP,
    timeout: float | None = flags.TIMEOUT,
    provider: str | None = flags.PROVIDER,
    session: flags.SessionFlags,
    samples: flags.SampleFlags,
    as_json: bool = flags.JSON,
    output: Path | None = flags.OUTPUT,
    html: Path | None = flags.HTML,
) -> int:
    """Show where a run's time goes, by operator and by node, and what falls back to the CPU."""
    from ortkit._util.scratch import working_folder
    from ortkit.bench.settings import Settings, check_count
    from ortkit.report.formats.profile import Profile
    from ortkit.tools.profile.runner import Profiler
    from ortkit.tools.profile.trace import trace_json

    check_count("--top", top, 1, _MOST_ROWS)
    also_writes = {"--trace": trace, "--save-inputs": samples.save_inputs}
    delivery = Delivery(context.obj, as_json, output, html, also_writes=also_writes)
    options = flags.load_options(**vars(session), provider=provider)
    settings = Settings(iterations=iterations, warmup=warmup)
    profiler = Profiler(options, samples.checked(), settings, delivery.progress)

    def stopped(reason: str) -> Profile | None:
        # Reading a long profile takes a while, which a second Ctrl-C may cut short.
        return supervise(partial(profiler.stop, reason), delivery.progress)

    def work() -> Profile:
        return profiler.run(delivery.find(named.name), folder)

    delivery.protect_inputs(options, profiler.inputs, session.options_file)
    with working_folder() as folder:
        report = delivery.attempt(work, stopped, lambda report: report.runs, timeout)
    if report.runs:  # or it stopped too soon, and an earlier trace is worth more than an empty one
        title = f"{report.model.path} on {report.provider}"
        delivery.save("--trace", trace, lambda: trace_json(profiler.runs, title))
    return delivery.deliver(report, top=top)
