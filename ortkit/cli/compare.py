"""`ortkit compare`."""

from __future__ import annotations

import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ortkit._util.files import why_unwritable
from ortkit.cli import flags
from ortkit.cli.compare_sides import live_sides, saved_reports
from ortkit.cli.delivery import Delivery
from ortkit.cli.flags import option
from ortkit.errors import InputError, OptionsError

if TYPE_CHECKING:
    from ortkit.report.formats.bench import Report
    from ortkit.report.formats.compare import Comparison

_FOR_SAVED_REPORTS = {"sides", "fail_above", "view", "as_json", "output", "html"}


def compare(
    *,
    context: typer.Context,
    sides: list[str] | None = typer.Argument(
        None,
        metavar="A B",
        help="Two models, two saved bench reports, or a model and one or two Options files.",
        show_default=False,
    ),
    model: str | None = typer.Option(
        None, "--model", "--model-dir", metavar="MODEL", help="The model of both sides."
    ),
    demo: bool = flags.DEMO,
    provider_a: str | None = option("--provider-a NAME", "--provider for A alone."),
    provider_b: str | None = option("--provider-b NAME", "--provider for B alone."),
    options_a: Path | None = option("--options-a FILE.toml", "--options for A alone."),
    options_b: Path | None = option("--options-b FILE.toml", "--options for B alone."),
    fail_above: str | None = option(
        "--fail-above PERCENT", "Exit 1 if B is surely slower by more: 10%."
    ),
    tolerance: float | None = option(
        "--tolerance ERROR", "Exit 1 if a value of B's is further from A's."
    ),
    min_cosine: float | None = option(
        "--min-cosine COSINE", "Exit 1 if a sample's cosine is lower."
    ),
    min_agreement: float | None = option(
        "--min-agreement SHARE", "Exit 1 if fewer keep their top class: 0.99."
    ),
    min_kept: float | None = option(
        "--min-kept SHARE", "Exit 1 if B keeps less accuracy, or breaks a default limit."
    ),
    metric: str | None = flags.METRIC,
    link: list[str] | None = flags.LINKS,
    check_outputs: bool = option(
        "--check-outputs/--no-check-outputs", "Compare the outputs. Default: on.", default=True
    ),
    locate: bool = option(
        "--locate", "Find the nodes that make the outputs differ. Skips the timing.", default=False
    ),
    save_case: Path | None = option(
        "--save-case DIR", "With --locate, save the smallest failing model and its inputs."
    ),
    iterations: int | None = flags.ITERATIONS,
    warmup: int | None = flags.WARMUP,
    timeout: float | None = flags.TIMEOUT,
    callers: int | None = option(
        "--callers N", "Threads that call at once. Default: to fill either pool."
    ),
    provider: str | None = flags.PROVIDER,
    pool_size: int | None = flags.POOL_SIZE,
    session: flags.SessionFlags,
    samples: flags.SampleFlags,
    view: str = option("--format text|markdown", "What to print. Default: text.", default="text"),
    as_json: bool = flags.JSON,
    output: Path | None = flags.OUTPUT,
    html: Path | None = flags.HTML,
) -> int:
    """Say whether B is faster or slower than A, and whether their outputs agree."""
    from ortkit._util.scratch import working_folder
    from ortkit.bench.settings import Settings
    from ortkit.measure.metric import load_metric
    from ortkit.tools.compare.limits import PassCriteria
    from ortkit.tools.compare.live import LiveComparison
    from ortkit.tools.compare.saved import compare_saved
    from ortkit.tools.compare.sides import SideSpec

    as_markdown = _wants_markdown(view, as_json)
    slowdown = None if fail_above is None else _percent(fail_above)
    limits = PassCriteria(slowdown, tolerance, min_cosine, min_agreement, min_kept)
    also_writes = {"--save-inputs": samples.save_inputs}
    delivery = Delivery(context.obj, as_json, output, html, as_markdown, also_writes)
    if reports := saved_reports(sides or ()):
        _refuse_live_flags(context)
        delivery.protect((Path(name), "a report to compare") for name in reports)
        old, new = map(_read_bench, reports)
        comparison = compare_saved(old, new, reports, limits)
        return delivery.deliver(comparison, comparison.failures)

    if limits.standard(has_metric=metric is not None).given and not check_outputs:
        raise OptionsError("--no-check-outputs leaves no outputs to hold to a limit. Drop one.")
    if locate and not check_outputs:
        raise OptionsError("--no-check-outputs leaves --locate no difference to explain. Drop one.")
    _check_case_folder(save_case, locate=locate)
    named: list[str | None] = [None] * demo + ([] if model is None else [model])
    chosen = live_sides(sides or (), named, (provider_a, provider_b), (options_a, options_b))
    a, b = (side.or_else(provider, session.options_file) for side in chosen)
    shared = vars(session) | {"pool_size": pool_size}
    del shared["options_file"]
    options = [
        flags.load_options(side.options_file, provider=side.provider, **shared) for side in (a, b)
    ]
    live = LiveComparison(
        samples.checked(),
        Settings(iterations=iterations, warmup=warmup, callers=callers),
        limits,
        metric=load_metric(metric, min_kept),
        links=flags.split_links(link),
        check_outputs=check_outputs,
        save_case=save_case,
        progress=delivery.progress,
    )

    def work() -> Comparison:
        sources = [delivery.find(side.model) for side in (a, b)]
        return live.run(*map(SideSpec, "AB", (a.label(b), b.label(a)), sources, options))

    for each in options:
        delivery.protect_inputs(each, live.inputs, session.options_file)
    delivery.protect((side.options_file, "an Options file") for side in (a, b))
    delivery.protect_metric(metric)
    # This thread owns the folder, so Ctrl-C leaves no copy of the weights behind.
    with working_folder() if locate else nullcontext() as live.locate_in:
        comparison = delivery.attempt(work, live.stopped, timeout=timeout)
    return delivery.deliver(comparison, comparison.failures)


def _wants_markdown(name: str, as_json: bool) -> bool:
    if name.lower() not in ("text", "markdown"):
        raise OptionsError(f"--format is text or markdown, not {name!r}. For JSON, give --json.")
    if as_json and name.lower() != "text":
        raise OptionsError("--json and --format both say what to print. Use --output for the JSON.")
    return name.lower() == "markdown"


def _check_case_folder(folder: Path | None, *, locate: bool) -> None:
    """A folder with files in it is refused, as a model.onnx there may be the user's own."""
    if folder is None:
        return
    if not locate:
        raise OptionsError("--save-case saves what --locate finds. Give --locate too.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise OptionsError(f"--save-case {folder} already exists. Give a new or an empty folder.")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if problem := why_unwritable(nearest / "test_data_set_0.new"):
        raise OptionsError(f"Cannot write --save-case {folder}: {problem}. Give another path.")


def _percent(text: str) -> float:
    """A bare 0.5 could be half or half a percent, so the sign is required."""
    if not (match := re.fullmatch(r"\+?(\d{1,9}\.?\d*|\.\d+) ?%{1,2}", text.strip())):
        raise OptionsError(f"--fail-above takes a percentage such as 10%, not {text!r}.")
    return float(match[1]) / 100


def _refuse_live_flags(context: typer.Context) -> None:
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE" and parameter.name not in _FOR_SAVED_REPORTS:
            flag = "/".join([*parameter.opts, *parameter.secondary_opts])
            raise OptionsError(
                f"{flag} means nothing for saved reports, which hold only finished timings. "
                "Drop it, or compare the models themselves."
            )


def _read_bench(path: str) -> Report:
    from ortkit.report.formats.bench import Report
    from ortkit.report.reading import read_document

    if not isinstance(document := read_document(path), Report):
        raise InputError(f"{path} is a report of ortkit {document.kind}. Give two of ortkit bench.")
    return document
