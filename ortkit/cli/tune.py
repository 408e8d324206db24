"""`ortkit tune`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from ortkit.cli import failures, flags
from ortkit.cli.console import print_problem
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option
from ortkit.errors import OptionsError

if TYPE_CHECKING:
    from ortkit.options import Options
    from ortkit.report.formats.tune import Tuning

Objective = Annotated[
    str, option("--objective", "latency|throughput", "What to improve. Default: latency.")
]
MaxP99 = Annotated[
    float | None, option("--max-p99-ms", "MS", "The most that the winner's p99 latency may be.")
]
Budget = Annotated[float, option("--budget", "SECONDS", "How long to take at most. Default: 60.")]
Winner = Annotated[Path | None, option("--output", "FILE.toml", "Save the winning Options.")]
Providers = Annotated[
    str | None, option("--provider", "NAME[,NAME]", "Search only these. Default: all that can run.")
]
Start = Annotated[
    Path | None, option("--options", "FILE.toml", "The Options to start from, and to beat.")
]
Callers = Annotated[
    int | None,
    option("--callers", "N", "Threads that call at once. Default: 1 for latency, else many."),
]
Tolerance = Annotated[
    float | None,
    option(
        "--tolerance",
        "X",
        "The error allowed, over an output's largest value. Default: only rounding.",
    ),
]
LowerPrecision = Annotated[
    bool, option("--lower-precision", None, "Also try a provider's less precise settings.")
]
FixDims = Annotated[
    bool, option("--fix-dims", None, "Also try fixing dims, so that no other size is accepted.")
]


def tune(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    objective: Objective = "latency",
    max_p99_ms: MaxP99 = None,
    budget: Budget = 60,
    output: Winner = None,
    provider: Providers = None,
    options_file: Start = None,
    callers: Callers = None,
    tolerance: Tolerance = None,
    lower_precision: LowerPrecision = False,
    fix_dims: FixDims = False,
    samples: flags.SampleFlags,
    as_json: flags.Json = False,
    html: flags.Html = None,
) -> int:
    """Search for the Options that run a model best on this machine."""
    from ortkit.tools.tune.goal import Goal
    from ortkit.tools.tune.tuner import Tuner

    _check_output(output)
    also_writes = {"--output": output, "--save-inputs": samples.save_inputs}
    delivery = Delivery(context.obj, as_json, html=html, also_writes=also_writes)
    goal = Goal(
        objective=cast(Any, objective.lower()),
        budget_s=budget,
        max_p99_ms=max_p99_ms,
        callers=callers,
        tolerance=tolerance,
        lower_precision=lower_precision,
        fix_dims=fix_dims,
    )
    options = flags.SessionFlags(options_file=options_file).options(provider=provider)
    tuner = Tuner(options, samples.checked(), goal, delivery.progress)
    delivery.protect_inputs(options, tuner.inputs)
    # Saving the winner over --options is the way to tune further.
    delivery.protect([(options_file, "the --options file")], except_from="--output")

    def stopped(reason: str) -> tuple[Tuning, Options] | None:
        return (report, options) if (report := tuner.stopped(reason)) else None

    report, winner = delivery.attempt(lambda: tuner.run(delivery.find(named.name)), stopped)
    if delivery.stopped_with:
        return delivery.deliver(report)
    saved = _save(winner, output)
    status = delivery.deliver(report, saved=saved)
    if saved != output:
        return failures.COULD_NOT_RUN
    if report.within_limit is False:
        print_problem("A check failed. The best Options that were found miss --max-p99-ms.")
        return status or failures.CHECK_FAILED
    return status


def _check_output(output: Path | None) -> None:
    if output and output.suffix.lower() in (".json", ".onnx", ".ort", ".html"):
        raise OptionsError(
            f"--output is for the winning Options, so name it FILE.toml and not {output.name}. "
            "For the report, use --json or --html."
        )


def _save(winner: Options, output: Path | None) -> Path | None:
    """The path written, or None. A failure is only printed, so that the result still is."""
    try:
        if output:
            winner.save(output)
    except OptionsError as error:
        print_problem(str(error))
        return None
    return output
