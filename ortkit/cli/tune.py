"""`ortkit tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import typer

from ortkit._util.files import is_same_file
from ortkit.cli import flags
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option
from ortkit.errors import OptionsError


def tune(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    objective: str = option(
        "--objective latency|throughput", "What to improve. Default: latency.", default="latency"
    ),
    max_p99_ms: float | None = option(
        "--max-p99-ms MS", "The most that the winner's p99 latency may be."
    ),
    budget: float = option(
        "--budget SECONDS", "How long to take at most. Default: 60.", default=60
    ),
    output: Path | None = option("--output FILE.toml", "Save the winning Options."),
    provider: str | None = option(
        "--provider NAME[,NAME]", "Search only these. Default: all that can run."
    ),
    options_file: Path | None = option(
        "--options FILE.toml", "The Options to start from, and to beat."
    ),
    callers: int | None = option(
        "--callers N", "Threads that call at once. Default: 1 for latency, else many."
    ),
    tolerance: float | None = option(
        "--tolerance X",
        "The error allowed, over an output's largest value. Default: only rounding.",
    ),
    lower_precision: bool = option(
        "--lower-precision", "Also try a provider's less precise settings.", default=False
    ),
    fix_dims: bool = option(
        "--fix-dims", "Also try fixing dims, so that no other size is accepted.", default=False
    ),
    samples: flags.SampleFlags,
    as_json: bool = flags.JSON,
    html: Path | None = flags.HTML,
) -> int:
    """Search for the Options that run a model best on this machine."""
    from ortkit.tools.tune.goal import Goal
    from ortkit.tools.tune.tuner import Tuner

    if output and output.suffix.lower() in (".json", ".onnx", ".ort", ".html"):
        raise OptionsError(
            f"--output is for the winning Options, so name it FILE.toml and not {output.name}. "
            "For the report, use --json or --html."
        )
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
    options = flags.load_options(options_file, provider=provider)
    tuner = Tuner(options, samples.checked(), goal, delivery.progress)
    # Saving the winner over --options is the way to tune further.
    tunes_further = output and options_file and is_same_file(output, options_file)
    delivery.protect_inputs(options, tuner.inputs, None if tunes_further else options_file)
    report = delivery.attempt(lambda: tuner.run(delivery.find(named.name)), tuner.stopped)
    try:
        if output and report.complete:
            tuner.winner.save(output)
    except OptionsError as error:
        delivery.fail(str(error))
    missed = ["The best Options that were found miss --max-p99-ms."] * (
        report.within_limit is False
    )
    return delivery.deliver(report, missed, saved=None if delivery.status else output)
