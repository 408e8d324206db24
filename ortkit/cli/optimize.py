"""`ortkit optimize`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from ortkit.cli import failures, flags
from ortkit.cli.console import print_problem
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option
from ortkit.errors import OptionsError

Output = Annotated[
    Path | None, option("--output", "FILE.onnx|FOLDER", "Where to write the new model or export.")
]
Provider = Annotated[
    str | None,
    option("--provider", "NAME|all", "Where it will run, or all to find the best. Default: auto."),
]
Precision = Annotated[
    str,
    option(
        "--precision", "auto|float32|float16|int8", "The precision to try. Default: auto, for all."
    ),
]
MinCosine = Annotated[
    float | None, option("--min-cosine", "X", "For the worst sample, in place of the defaults.")
]
MinAgreement = Annotated[
    float | None, option("--min-agreement", "X", "The share whose top class must not change.")
]
MinKept = Annotated[
    float | None,
    option("--min-kept", "X", "The share of accuracy, or of the metric, to keep. Default: 0.99."),
]
KeepFloat = Annotated[
    list[str] | None,
    option("--keep-float", "PATTERN", "Nodes to leave in float32, by name, with *. Repeatable."),
]
Tolerance = Annotated[float | None, option("--tolerance", "X", "The largest error in any value.")]
Budget = Annotated[float, option("--budget", "SECONDS", "About how long to search. Default: 300.")]
Saved = Annotated[Path | None, option("--options", "FILE.toml", "The Options to measure with.")]


def optimize(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    output: Output = None,
    provider: Provider = None,
    precision: Precision = "auto",
    min_cosine: MinCosine = None,
    min_agreement: MinAgreement = None,
    tolerance: Tolerance = None,
    min_kept: MinKept = None,
    metric: flags.Metric = None,
    keep_float: KeepFloat = None,
    link: flags.Links = None,
    budget: Budget = 300,
    options_file: Saved = None,
    inputs: flags.Inputs = None,
    columns: flags.Columns = None,
    tokenizer: flags.Tokenizer = None,
    dims: flags.Dims = None,
    shapes: flags.Shapes = None,
    values: flags.Values = None,
    as_json: flags.Json = False,
    html: flags.Html = None,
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
    options = flags.SessionFlags(options_file=options_file).options(provider=provider)
    samples = flags.SampleFlags(
        dims=dims, shapes=shapes, values=values, inputs=inputs, columns=columns, tokenizer=tokenizer
    ).checked()
    optimizer = Optimizer(options, goal, output, delivery.progress)

    def work() -> None:
        delivery.progress("finding the model")
        export = find_export(named.name or delivery.find(named.name), output)
        for model in export.models.values():
            delivery.protect_model(model)
        with Engine() as engine:
            optimizer.search(engine, export, folder, samples)

    delivery.protect_inputs(options, samples)
    delivery.protect([(options_file, "the --options file")])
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
