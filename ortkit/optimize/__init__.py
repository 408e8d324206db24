"""Making a model faster, with its accuracy checked on real samples."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from ortkit._util.scratch import working_folder
from ortkit.engine import Engine, resolve
from ortkit.errors import OptionsError
from ortkit.measure.limits import Limits
from ortkit.measure.metric import Metric
from ortkit.model.source import ModelLike
from ortkit.optimize.export import find_export
from ortkit.optimize.goal import DEFAULT_BUDGET_S, OptimizeGoal
from ortkit.optimize.optimizer import Optimizer
from ortkit.options import Options
from ortkit.report.formats.optimize import Optimization, Speedup
from ortkit.samples import InputFlags

__all__ = ["Optimization", "Speedup", "optimize"]


def optimize(
    model: ModelLike,
    samples: Iterable[Mapping[str, Any]] | str | os.PathLike[str] | None,
    output: str | os.PathLike[str],
    *,
    provider: str | None = None,
    precision: Literal["auto", "float32", "float16", "int8"] = "auto",
    min_cosine: float | None = None,
    min_agreement: float | None = None,
    tolerance: float | None = None,
    min_kept: float | None = None,
    metric: Callable[[Any], float] | None = None,
    keep_float: str | Iterable[str] = (),
    links: Mapping[str, str] | None = None,
    budget: float = DEFAULT_BUDGET_S,
    tokenizer: str | os.PathLike[str] | None = None,
    columns: Sequence[str] | None = None,
    options: Options | None = None,
    engine: Engine | None = None,
    progress: Callable[[str], object] | None = None,
) -> Optimization:
    """Write a faster version of a model, if one keeps to the limits on accuracy.

    By default, every output is held to a limit on its error against its spread, and class scores
    must keep 99% of their accuracy. `min_cosine`, `min_agreement` and `metric` replace these.

    Args:
        model: As for `Engine.session`, or a folder with an encoder and its decoder. It is never
            changed.
        samples: Real requests: an iterable of feeds, which is read once, or a path as for
            `--inputs`. With None, only passes that keep the precision are tried.
        output: The .onnx file to write. If `model` is a folder, it may be a new folder.
        provider: Where the model will run. By default, as `options` says. "all" tries each that is
            ready, and writes the winner's Options beside the model if it needs any.
        precision: The lower precision to try. "auto" tries both, and "float32" neither.
        min_cosine: The least cosine between the old and the new output, in the worst sample.
        min_agreement: The least share of samples whose top class is unchanged.
        tolerance: The largest absolute error in any value.
        min_kept: The least share that must be kept of the metric's score, or without a metric, of
            the accuracy of class scores. By default, 0.99.
        metric: Your own evaluation of a version, given its Session. Higher is better. For a
            folder of several models, it gets a dict of Sessions by file stem.
        keep_float: The names of nodes to leave in float32, in which `*` stands for any text.
        links: The model's state, from outputs to inputs. By default, what the graph shows.
        budget: About how many seconds the search may take.
        tokenizer: For a file of text. By default, the tokenizer.json that lies with the model.
        columns: For a table, the columns to use, in the model's order, as for `--columns`.
        options: How the model will be run, such as on how many threads.
        engine: One that has the providers or operators which the model needs.
        progress: Called with a few words at each stage.

    Returns:
        The report. Its `output` is None if nothing was written.

    Raises:
        InputError: A sample cannot be read, does not fit the model, or lacks an input.
        ModelError: The model cannot be loaded or rewritten.
        OptionsError: An argument is not valid, or `output` cannot be written.
        ProviderError: The provider cannot run.
    """
    is_path = isinstance(samples, str | os.PathLike)
    if tokenizer and not is_path:
        raise OptionsError("tokenizer has no text to read. Give samples as the path of a file.")
    if columns and not is_path:
        raise OptionsError("columns has no table to read. Give samples as the path of a file.")
    goal = OptimizeGoal(
        precision,
        Limits(tolerance, min_cosine, min_agreement, min_kept),
        budget,
        None if metric is None else Metric(metric, min_kept),
        [keep_float] if isinstance(keep_float, str) else list(keep_float or ()),
        links,
    )
    flags = InputFlags(
        path=Path(samples) if isinstance(samples, str | os.PathLike) else None,
        tokenizer=Path(tokenizer) if tokenizer else None,
        columns=[columns] if isinstance(columns, str) else list(map(str, columns or ())),
    )
    optimizer = Optimizer(
        resolve(options, {} if provider is None else {"provider": provider}),
        goal,
        path := Path(output).expanduser(),
        lambda stage, done=0: progress(stage) if progress and not done else None,
    )
    with ExitStack() as stack:
        folder = stack.enter_context(working_folder())
        engine = engine or stack.enter_context(Engine())
        optimizer.search(
            engine, find_export(model, path), folder, flags, None if is_path else samples
        )
        return optimizer.write()
