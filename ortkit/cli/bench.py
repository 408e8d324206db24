"""`ortkit bench`."""

from __future__ import annotations

from pathlib import Path

import typer

from ortkit.cli import flags
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option, split_numbers


def bench(
    *,
    context: typer.Context,
    named: flags.ModelFlags,
    scenario: str = option(
        "--scenario NAME[,NAME]",
        "single, batch, coarse, scratchpad, all four (all, the default), generate, server or a "
        "plugin's.",
        default="all",
    ),
    iterations: int | None = flags.ITERATIONS,
    warmup: int | None = flags.WARMUP,
    timeout: float | None = flags.TIMEOUT,
    batch_sizes: str | None = option(
        "--batch-sizes N,N", "batch: items per call. Default: 4,8,16."
    ),
    candidates: int | None = option("--candidates N", "coarse: rows to rank. Default: 77."),
    keep: int | None = option("--keep N", "coarse: rows that the model rescores. Default: 16."),
    coarse_model: str | None = option(
        "--coarse-model MODEL", "coarse: the cheap stage. Default: shortened inputs."
    ),
    prompt_length: int | None = option(
        "--prompt-length N", "generate: tokens in the prompt. Default: 128."
    ),
    steps: int | None = option("--steps N", "generate: steps after it. Default: 64."),
    link: list[str] | None = flags.LINKS,
    rate: str | None = option(
        "--rate R[,R]", "server: arrivals a second. Default: --callers call in turn."
    ),
    provider: str | None = flags.PROVIDER,
    pool_size: int | None = flags.POOL_SIZE,
    callers: int | None = option("--callers N", "Threads that call at once. Default: --pool-size."),
    queue_size: int | None = option("--queue-size N", "Requests that may wait. Default: 1024."),
    batching: flags.BatchingFlags,
    session: flags.SessionFlags,
    samples: flags.SampleFlags,
    as_json: bool = flags.JSON,
    output: Path | None = flags.OUTPUT,
    html: Path | None = flags.HTML,
) -> int:
    """Time a model, on valid inputs worked out from the model alone."""
    from ortkit.bench.runner import Benchmark
    from ortkit.bench.settings import DEFAULT_KEEP, Settings
    from ortkit.report.formats.bench import Report

    also_writes = {"--save-inputs": samples.save_inputs}
    delivery = Delivery(context.obj, as_json, output, html, also_writes=also_writes)
    options = flags.load_options(
        **vars(session), provider=provider, pool_size=pool_size, queue_size=queue_size
    )
    settings = Settings(
        scenarios=flags.split_list("--scenario", scenario.lower()),
        iterations=iterations,
        warmup=warmup,
        callers=callers,
        batch_sizes=split_numbers(
            "--batch-sizes", batch_sizes, int, "whole numbers such as 4,8,16"
        ),
        candidates=candidates,
        keep=DEFAULT_KEEP if keep is None else keep,
        coarse_model=coarse_model,
        rates=split_numbers("--rate", rate, float, "numbers such as 50,200,1000"),
        prompt_length=prompt_length,
        steps=steps,
        links=flags.split_links(link),
    )
    benchmark = Benchmark(
        batching.applied_to(options), samples.checked(), settings, delivery.progress
    )

    def work() -> Report:
        source = delivery.find(named.name)
        if coarse_model is not None:
            delivery.find(coarse_model)
        return benchmark.run(source)

    delivery.protect_inputs(options, benchmark.inputs, session.options_file)
    report = delivery.attempt(work, benchmark.stopped, lambda report: report.results, timeout)
    failed = [finding.summary for finding in report.findings if finding.failed]
    return delivery.deliver(report, failed)
