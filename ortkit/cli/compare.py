"""`ortkit compare`."""

from __future__ import annotations

import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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

Sides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="A B",
        help="Two models, two saved bench reports, or a model and one or two Options files.",
        show_default=False,
    ),
]
OneModel = Annotated[
    str | None,
    typer.Option("--model", "--model-dir", metavar="MODEL", help="The model of both sides."),
]
ProviderA = Annotated[str | None, option("--provider-a", "NAME", "--provider for A alone.")]
ProviderB = Annotated[str | None, option("--provider-b", "NAME", "--provider for B alone.")]
OptionsA = Annotated[Path | None, option("--options-a", "FILE.toml", "--options for A alone.")]
OptionsB = Annotated[Path | None, option("--options-b", "FILE.toml", "--options for B alone.")]
FailAbove = Annotated[
    str | None, option("--fail-above", "PERCENT", "Exit 1 if B is surely slower by more: 10%.")
]
Tolerance = Annotated[
    float | None, option("--tolerance", "ERROR", "Exit 1 if a value of B's is further from A's.")
]
MinCosine = Annotated[
    float | None, option("--min-cosine", "COSINE", "Exit 1 if a sample's cosine is lower.")
]
MinAgreement = Annotated[
    float | None, option("--min-agreement", "SHARE", "Exit 1 if fewer keep their top class: 0.99.")
]
MinKept = Annotated[
    float | None,
    option("--min-kept", "SHARE", "Exit 1 if B keeps less accuracy, or breaks a default limit."),
]
CheckOutputs = Annotated[
    bool, option("--check-outputs/--no-check-outputs", None, "Compare the outputs. Default: on.")
]
Locate = Annotated[
    bool, option("--locate", None, "Find the nodes that make the outputs differ. Skips the timing.")
]
SaveCase = Annotated[
    Path | None,
    option("--save-case", "DIR", "With --locate, save the smallest failing model and its inputs."),
]
Callers = Annotated[
    int | None, option("--callers", "N", "Threads that call at once. Default: to fill either pool.")
]
View = Annotated[str, option("--format", "text|markdown", "What to print. Default: text.")]


def compare(
    *,
    context: typer.Context,
    sides: Sides = None,
    model: OneModel = None,
    demo: flags.Demo = False,
    provider_a: ProviderA = None,
    provider_b: ProviderB = None,
    options_a: OptionsA = None,
    options_b: OptionsB = None,
    fail_above: FailAbove = None,
    tolerance: Tolerance = None,
    min_cosine: MinCosine = None,
    min_agreement: MinAgreement = None,
    min_kept: MinKept = None,
    metric: flags.Metric = None,
    link: flags.Links = None,
    check_outputs: CheckOutputs = True,
    locate: Locate = False,
    save_case: SaveCase = None,
    iterations: flags.Iterations = None,
    warmup: flags.Warmup = None,
    timeout: flags.Timeout = None,
    callers: Callers = None,
    provider: flags.Provider = None,
    pool_size: flags.PoolSize = None,
    session: flags.SessionFlags,
    samples: flags.SampleFlags,
    view: View = "text",
    as_json: flags.Json = False,
    output: flags.Output = None,
    html: flags.Html = None,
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
    delivery = Delivery(
        context.obj, as_json, output, html, as_markdown, {"--save-inputs": samples.save_inputs}
    )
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
    options = [
        session.options(options_file=side.options_file, provider=side.provider, pool_size=pool_size)
        for side in (a, b)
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
        delivery.protect_inputs(each, live.inputs)
    files = (session.options_file, a.options_file, b.options_file)
    delivery.protect((file, "an Options file") for file in files)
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
