"""`ortkit optimize`."""

from __future__ import annotations

import os
from pathlib import Path

import typer

from ortkit.cli import failures, flags
from ortkit.cli.console import print_problem
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option
from ortkit.errors import OptionsError


def optimize(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    output: Path | None = option(
        "--output FILE.onnx|FOLDER", "Where to write the new model or export."
    ),
    provider: str | None = option(
        "--provider NAME|all", "Where it will run, or all to find the best. Default: auto."
    ),
    precision: str = option(
        "--precision auto|float32|float16|int8",
        "The precision to try. Default: auto, for all.",
        default="auto",
    ),
    min_cosine: float | None = option(
        "--min-cosine X", "For the worst sample, in place of the defaults."
    ),
    min_agreement: float | None = option(
        "--min-agreement X", "The share whose top class must not change."
    ),
    tolerance: float | None = option("--tolerance X", "The largest error in any value."),
    min_kept: float | None = option(
        "--min-kept X", "The share of accuracy, or of the metric, to keep. Default: 0.99."
    ),
    metric: str | None = flags.METRIC,
    keep_float: list[str] | None = option(
        "--keep-float PATTERN", "Nodes to leave in float32, by name, with *. Repeatable."
    ),
    link: list[str] | None = flags.LINKS,
    budget: float = option(
        "--budget SECONDS", "About how long to search. Default: 300.", default=300
    ),
    options_file: Path | None = option("--options FILE.toml", "The Options to measure with."),
    inputs: Path | None = flags.INPUTS,
    columns: str | None = flags.COLUMNS,
    tokenizer: Path | None = flags.TOKENIZER,
    dims: list[str] | None = flags.DIMS,
    shapes: list[str] | None = flags.SHAPES,
    values: list[str] | None = flags.VALUES,
    as_json: bool = flags.JSON,
    html: Path | None = flags.HTML,
) -> int:
    """Write a faster model, with its accuracy checked on your samples."""
    from ortkit._util.scratch import working_folder
    from ortkit.engine import Engine
    from ortkit.measure.limits import Limits
    from ortkit.measure.metric import load_metric
    from ortkit.optimize.export import find_export
    from ortkit.optimize.goal import OptimizeGoal
    from ortkit.optimize.optimizer import Optimizer

    if output is None:
        raise OptionsError("Say where to write the new model, as in --output fast.onnx.")
    file = None if os.path.isdir(output) else output  # noqa: PTH112 - Path's can raise
    delivery = Delivery(context.obj, as_json, html=html, also_writes={"--output": file})
    goal = OptimizeGoal(
        precision.lower(),
        Limits(tolerance, min_cosine, min_agreement, min_kept),
        budget,
        load_metric(metric, min_kept),
        keep_float or (),
        flags.split_links(link),
    )
    options = flags.load_options(options_file, provider=provider)
    samples = flags.SampleFlags(dims, shapes, values, inputs, columns, tokenizer, None, 0).checked()
    optimizer = Optimizer(options, goal, output, delivery.progress)

    def work() -> None:
        delivery.progress("finding the model")
        export = find_export(named.name or delivery.find(named.name), output)
        for model in export.models.values():
            delivery.protect_model(model)
        with Engine() as engine:
            optimizer.search(engine, export, folder, samples)

    delivery.protect_inputs(options, samples, options_file)
    delivery.protect_metric(metric)
    # This thread owns the folder and the writing, so Ctrl-C leaves no file behind.
    with working_folder() as folder:
        if kept := delivery.attempt(work, optimizer.stopped, lambda kept: kept and kept.attempts):
            return delivery.deliver(kept)
        report = optimizer.write()
    status = delivery.deliver(report)
    if report.output is None:
        print_problem(report.summary)
        return status or failures.CHECK_FAILED
    return status
