"""`ortkit profile`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ortkit.cli import failures, flags
from ortkit.cli.delivery import Delivery, save
from ortkit.cli.flags import option
from ortkit.cli.supervisor import supervise

if TYPE_CHECKING:
    from ortkit.report.formats.profile import Profile
    from ortkit.tools.profile.runner import Profiler

_MOST_ROWS = 1_000_000

Top = Annotated[int, option("--top", "N", "Rows to print in each table. Default: 10.")]
Trace = Annotated[Path | None, option("--trace", "FILE", "Also write a trace for Perfetto.")]


def profile(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    top: Top = 10,
    trace: Trace = None,
    iterations: flags.Iterations = None,
    warmup: flags.Warmup = None,
    timeout: flags.Timeout = None,
    provider: flags.Provider = None,
    session: flags.SessionFlags,
    samples: flags.SampleFlags,
    as_json: flags.Json = False,
    output: flags.Output = None,
    html: flags.Html = None,
) -> int:
    """Show where a run's time goes, by operator and by node, and what falls back to the CPU."""
    from ortkit._util.scratch import working_folder
    from ortkit.bench.settings import Settings, check_count
    from ortkit.tools.profile.runner import Profiler

    check_count("--top", top, 1, _MOST_ROWS)
    also_writes = {"--trace": trace, "--save-inputs": samples.save_inputs}
    delivery = Delivery(context.obj, as_json, output, html, also_writes=also_writes)
    options = session.options(provider=provider)
    profiler = Profiler(
        options,
        samples.checked(),
        Settings(iterations=iterations, warmup=warmup),
        progress=delivery.progress,
    )

    def stopped(reason: str) -> Profile | None:
        # Reading a long profile takes a while, which a second Ctrl-C may cut short.
        return supervise(partial(profiler.stop, reason), delivery.progress)

    def work() -> Profile:
        return profiler.run(delivery.find(named.name), folder)

    delivery.protect_inputs(options, profiler.inputs)
    delivery.protect([(session.options_file, "the --options file")])
    with working_folder() as folder:
        report = delivery.attempt(work, stopped, lambda report: report.runs, timeout)
    traced = _save_trace(profiler, report, trace)
    status = delivery.deliver(report, top=top)
    return status if traced else failures.COULD_NOT_RUN


def _save_trace(profiler: Profiler, report: Profile, path: Path | None) -> bool:
    from ortkit.tools.profile.trace import trace_json

    if not report.runs:
        return True  # stopped too soon: an earlier trace is worth more than an empty one
    title = f"{report.model.path} on {report.provider}"
    return save("--trace", path, lambda: trace_json(profiler.runs, title))
