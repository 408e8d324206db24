"""`ortkit bench`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from ortkit.cli import flags
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option

if TYPE_CHECKING:
    from ortkit.report.formats.bench import Report

Scenarios = Annotated[
    str,
    option(
        "--scenario",
        "NAME[,NAME]",
        "single, batch, coarse, scratchpad, all four (all, the default), generate, server or a "
        "plugin's.",
    ),
]
Rates = Annotated[
    str | None,
    option("--rate", "R[,R]", "server: arrivals a second. Default: --callers call in turn."),
]
BatchSizes = Annotated[
    str | None, option("--batch-sizes", "N,N", "batch: items per call. Default: 4,8,16.")
]
Candidates = Annotated[
    int | None, option("--candidates", "N", "coarse: rows to rank. Default: 77.")
]
Keep = Annotated[
    int | None, option("--keep", "N", "coarse: rows that the model rescores. Default: 16.")
]
CoarseModel = Annotated[
    str | None,
    option("--coarse-model", "MODEL", "coarse: the cheap stage. Default: shortened inputs."),
]
PromptLength = Annotated[
    int | None, option("--prompt-length", "N", "generate: tokens in the prompt. Default: 128.")
]
Steps = Annotated[int | None, option("--steps", "N", "generate: steps after it. Default: 64.")]


def bench(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    scenario: Scenarios = "all",
    iterations: flags.Iterations = None,
    warmup: flags.Warmup = None,
    timeout: flags.Timeout = None,
    batch_sizes: BatchSizes = None,
    candidates: Candidates = None,
    keep: Keep = None,
    coarse_model: CoarseModel = None,
    prompt_length: PromptLength = None,
    steps: Steps = None,
    link: flags.Links = None,
    rate: Rates = None,
    provider: flags.Provider = None,
    pool_size: flags.PoolSize = None,
    callers: flags.Callers = None,
    queue_size: flags.QueueSize = None,
    batching: flags.BatchingFlags,
    session: flags.SessionFlags,
    samples: flags.SampleFlags,
    as_json: flags.Json = False,
    output: flags.Output = None,
    html: flags.Html = None,
) -> int:
    """Time a model, on valid inputs worked out from the model alone."""
    from ortkit.bench.runner import Benchmark
    from ortkit.bench.settings import DEFAULT_KEEP, Settings

    delivery = Delivery(
        context.obj, as_json, output, html, also_writes={"--save-inputs": samples.save_inputs}
    )
    options = session.options(provider=provider, pool_size=pool_size, queue_size=queue_size)
    benchmark = Benchmark(
        batching.applied_to(options),
        samples.checked(),
        Settings(
            scenarios=flags.split_list("--scenario", scenario.lower()),
            iterations=iterations,
            warmup=warmup,
            callers=callers,
            batch_sizes=None
            if batch_sizes is None
            else flags.split_counts("--batch-sizes", batch_sizes),
            candidates=candidates,
            keep=DEFAULT_KEEP if keep is None else keep,
            coarse_model=coarse_model,
            rates=None if rate is None else flags.split_rates(rate),
            prompt_length=prompt_length,
            steps=steps,
            links=flags.split_links(link),
        ),
        progress=delivery.progress,
    )

    def work() -> Report:
        source = delivery.find(named.name)
        if coarse_model is not None:
            delivery.find(coarse_model)
        return benchmark.run(source)

    delivery.protect_inputs(options, benchmark.inputs)
    delivery.protect([(session.options_file, "the --options file")])
    report = delivery.attempt(work, benchmark.stopped, lambda report: report.results, timeout)
    failed = [finding.summary for finding in report.findings if finding.failed]
    return delivery.deliver(report, failed)
