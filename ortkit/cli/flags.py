"""Flags that commands share, and the checks that can be made on them before any work starts."""

from __future__ import annotations

import csv
import inspect
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ortkit.errors import OptionsError

if TYPE_CHECKING:
    from ortkit.options import Options
    from ortkit.samples import InputFlags


def option(name: str, metavar: str | None, help_text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text, show_default=False, **more)


def timeout_option(help_text: str) -> Any:
    def check(seconds: float | None) -> float | None:
        if seconds is not None and not 0 < seconds < math.inf:
            raise OptionsError(f"--timeout must be a number of seconds above 0, not {seconds:g}.")
        return seconds

    return option("--timeout", "SECONDS", help_text, callback=check)


Provider = Annotated[
    str | None, option("--provider", "NAME[,FALLBACK]", "Where to run. Default: auto.")
]
PoolSize = Annotated[int | None, option("--pool-size", "N", "Workers. Default: 1.")]
QueueSize = Annotated[
    int | None, option("--queue-size", "N", "Requests that may wait. Default: 1024.")
]
Dims = Annotated[
    list[str] | None, option("--dim", "NAME=N[,N]", "A free dim's size or sizes. Repeatable.")
]
Shapes = Annotated[
    list[str] | None,
    option(
        "--shape", "INPUT=1x3x224x224", "An input's shape. Repeat it for more inputs or shapes."
    ),
]
Values = Annotated[
    list[str] | None, option("--value", "INPUT=0.6,1,0.8", "An input's values. Repeatable.")
]
Iterations = Annotated[
    int | None, option("--iterations", "N", "Timed calls per case. Default: by the clock.")
]
Warmup = Annotated[
    int | None, option("--warmup", "N", "Untimed calls before them. Default: by the clock.")
]
Callers = Annotated[
    int | None, option("--callers", "N", "Threads that call at once. Default: --pool-size.")
]
Timeout = Annotated[float | None, timeout_option("Stop after this long, keeping what finished.")]
Inputs = Annotated[
    Path | None,
    option("--inputs", "PATH", "Real samples: text, tables, arrays, images, sound or a folder."),
]
Columns = Annotated[
    str | None,
    option("--columns", "A,B,C", "The columns of --inputs to use, in the model's order."),
]
Links = Annotated[
    list[str] | None,
    option(
        "--link", "OUTPUT=INPUT", "The model's state. Repeatable. Default: found from the graph."
    ),
]
Metric = Annotated[
    str | None,
    option(
        "--metric", "FILE.py:NAME", "Your own function that scores a Session. Higher is better."
    ),
]
Tokenizer = Annotated[
    Path | None, option("--tokenizer", "FILE", "For text. Default: the model's tokenizer.json.")
]
Demo = Annotated[bool, option("--demo", None, "Use a small transformer that is built on the spot.")]
Json = Annotated[bool, option("--json", None, "Print one JSON document and nothing else.")]
Output = Annotated[Path | None, option("--output", "FILE", "Also write the JSON to a file.")]
Html = Annotated[Path | None, option("--html", "FILE", "Also write a page with charts.")]


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="A file, a folder or hf://org/repo/path.", show_default=False
        ),
    ] = None
    model_dir: Annotated[
        str | None, option("--model-dir", "DIR", "A folder that holds the model.")
    ] = None
    demo: Demo = False

    def __post_init__(self) -> None:
        if (given := (self.model is not None) + (self.model_dir is not None) + self.demo) != 1:
            only = "only " if given else ""
            raise OptionsError(f"Give {only}one of MODEL, --model-dir and --demo.")

    @property
    def name(self) -> str | None:
        """None for the demo."""
        return self.model_dir if self.model is None else self.model


@dataclass(frozen=True, kw_only=True)
class SessionFlags:
    intra_threads: Annotated[
        int | None, option("--intra-threads", "N", "Threads within an operator. Default: to fit.")
    ] = None
    inter_threads: Annotated[
        int | None, option("--inter-threads", "N", "Operators that may run at once. Default: 1.")
    ] = None
    mem_arena: Annotated[
        bool | None,
        option("--enable-mem-arena/--no-enable-mem-arena", None, "The host's arena. Default: on."),
    ] = None
    pinned: Annotated[
        bool | None,
        option("--pinned/--no-pinned", None, "Transfer through page-locked memory. Default: off."),
    ] = None
    options_file: Annotated[
        Path | None, option("--options", "FILE.toml", "Saved Options. Flags override them.")
    ] = None

    def options(self, **more: Any) -> Options:
        """The file's options, or the defaults, overridden by the flags that were given."""
        from ortkit.options import Options

        given = _given(vars(self) | more)
        file = given.pop("options_file", None)
        return (Options.load(file) if file else Options()).replace(**given)


@dataclass(frozen=True, kw_only=True)
class BatchingFlags:
    switch: Annotated[
        bool | None,
        option(
            "--batching/--no-batching",
            None,
            "Merge waiting requests. Default: off, unless one of the next four is given.",
        ),
    ] = None
    max_batch: Annotated[
        int | None, option("--max-batch", "N", "Rows in a merged run. Default: 8.")
    ] = None
    max_delay_ms: Annotated[
        float | None, option("--max-delay-ms", "MS", "Longest wait for batch-mates. Default: 2.")
    ] = None
    pad: Annotated[
        list[str] | None,
        option("--pad", "DIM[=FILL]", "A dim to pad, by default with 0. Repeatable."),
    ] = None
    verify: Annotated[
        bool | None,
        option("--verify/--no-verify", None, "Check merged runs against solo ones. Default: on."),
    ] = None

    def applied_to(self, options: Options) -> Options:
        from ortkit.options import Batching

        given = _given(vars(self) | {"pad": dict(map(_split_pad, self.pad or ())) or None})
        if given.pop("switch", None) is False:
            if given:
                raise OptionsError("--no-batching contradicts the other batching flags. Drop one.")
            return options.replace(batching=None)
        if not (self.switch or given):
            return options
        return options.replace(batching=replace(options.batching or Batching(), **given))


@dataclass(frozen=True, kw_only=True)
class SampleFlags:
    dims: Dims = None
    shapes: Shapes = None
    values: Values = None
    inputs: Inputs = None
    columns: Columns = None
    tokenizer: Tokenizer = None
    save_inputs: Annotated[
        Path | None, option("--save-inputs", "FILE.npz", "Save the inputs, for --inputs to read.")
    ] = None
    seed: Annotated[int, option("--seed", "N", "For generated inputs. Default: 0.")] = 0

    def checked(self) -> InputFlags:
        from ortkit.bench.settings import LARGEST_SEED, check_count
        from ortkit.samples import InputFlags

        check_count("--seed", self.seed, 0, LARGEST_SEED)
        if self.tokenizer and not self.inputs:
            raise OptionsError("--tokenizer has no text to read. Give some with --inputs.")
        if self.columns is not None and not self.inputs:
            raise OptionsError("--columns has no table to choose from. Give one with --inputs.")
        given = (self.dims or (), self.shapes or (), self.values or ())
        columns = _split_columns(self.columns)
        return InputFlags(*given, self.inputs, self.seed, self.tokenizer, columns, self.save_inputs)


def split_links(texts: list[str] | None) -> dict[str, str] | None:
    """--link, from outputs to inputs."""
    links = {}
    for text in texts or ():
        output, _, links[output] = text.partition("=")
        if not (output and links[output]):
            raise OptionsError(f"--link takes OUTPUT=INPUT, not {text!r}.")
    return links or None


def expand_groups(command: Callable[..., int]) -> Callable[..., int]:
    """Lets a command take a dataclass of flags as one parameter. Typer is shown its fields."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += inspect.signature(groups[name], eval_str=True).parameters.values()
        else:
            flags.append(parameter)

    @wraps(command)
    def run(**given: Any) -> int:
        for name, group in groups.items():
            given[name] = group(**{each.name: given.pop(each.name) for each in fields(group)})
        return command(**given)

    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return run


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _split_pad(text: str) -> tuple[str, int | float | str]:
    name, _, fill = text.rpartition("=") if "=" in text else (text, "", "0")
    for number in (int, float):
        with suppress(ValueError):
            return name.strip(), number(fill)
    return name.strip(), fill


def _split_columns(text: str | None) -> tuple[str, ...]:
    """As a row of CSV, since a column's name may hold spaces, or a comma if it is quoted."""
    if text is None:
        return ()
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    if not (names := tuple(name.strip() for row in rows for name in row if name.strip())):
        raise OptionsError("--columns is empty. Give names or numbers with commas between.")
    return names


def split_list(flag: str, text: str) -> tuple[str, ...]:
    words = tuple(text.replace(",", " ").split())
    if not words:
        raise OptionsError(f"{flag} is empty. Give one value, or several with commas between.")
    return words


def split_counts(flag: str, text: str) -> tuple[int, ...]:
    words = split_list(flag, text)
    try:
        return tuple(int(word) for word in words)
    except ValueError:
        raise OptionsError(f"{flag} takes whole numbers such as 4,8,16, not {text!r}.") from None


def split_rates(text: str) -> tuple[float, ...]:
    words = split_list("--rate", text)
    try:
        if any(re.match(r"0\d", word) for word in words):  # 1,000 is not 1 and 0
            raise ValueError
        return tuple(dict.fromkeys(float(word) for word in words))
    except ValueError:
        raise OptionsError(f"--rate takes numbers such as 50,200,1000, not {text!r}.") from None
