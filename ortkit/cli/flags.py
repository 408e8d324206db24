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
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from ortkit.errors import OptionsError

if TYPE_CHECKING:
    from ortkit.options import Options
    from ortkit.samples import InputFlags

_N = TypeVar("_N", int, float)


def option(usage: str, help_text: str, default: Any = None, **more: Any) -> Any:
    """A flag such as "--top N", to give as the default value of a command's parameter."""
    name, _, metavar = usage.partition(" ")
    return typer.Option(
        default, name, metavar=metavar or None, help=help_text, show_default=False, **more
    )


def switch(name: str, help_text: str) -> Any:
    return option(name, help_text, default=False)


def timeout_option(help_text: str, default: float | None = None) -> Any:
    def check(seconds: float | None) -> float | None:
        if seconds is not None and not 0 < seconds < math.inf:
            raise OptionsError(f"--timeout must be a number of seconds above 0, not {seconds:g}.")
        return seconds

    return option("--timeout SECONDS", help_text, default, callback=check)


MODEL_HELP = "A file, a folder or hf://org/repo/path."
PROVIDER = option("--provider NAME[,FALLBACK]", "Where to run. Default: auto.")
POOL_SIZE = option("--pool-size N", "Workers. Default: 1.")
DIMS = option("--dim NAME=N[,N]", "A free dim's size or sizes. Repeatable.")
SHAPES = option(
    "--shape INPUT=1x3x224x224", "An input's shape. Repeat it for more inputs or shapes."
)
VALUES = option("--value INPUT=0.6,1,0.8", "An input's values. Repeatable.")
ITERATIONS = option("--iterations N", "Timed calls per case. Default: by the clock.")
WARMUP = option("--warmup N", "Untimed calls before them. Default: by the clock.")
TIMEOUT = timeout_option("Stop after this long, keeping what finished.")
INPUTS = option("--inputs PATH", "Real samples: text, tables, arrays, images, sound or a folder.")
COLUMNS = option("--columns A,B,C", "The columns of --inputs to use, in the model's order.")
LINKS = option(
    "--link OUTPUT=INPUT", "The model's state. Repeatable. Default: found from the graph."
)
METRIC = option(
    "--metric FILE.py:NAME", "Your own function that scores a Session. Higher is better."
)
TOKENIZER = option("--tokenizer FILE", "For text. Default: the model's tokenizer.json.")
DEMO = switch("--demo", "Use a small transformer that is built on the spot.")
JSON = switch("--json", "Print one JSON document and nothing else.")
OUTPUT = option("--output FILE", "Also write the JSON to a file.")
HTML = option("--html FILE", "Also write a page with charts.")


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: str | None = typer.Argument(None, metavar="MODEL", help=MODEL_HELP, show_default=False)
    model_dir: str | None = option("--model-dir DIR", "A folder that holds the model.")
    demo: bool = DEMO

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
    intra_threads: int | None = option(
        "--intra-threads N", "Threads within an operator. Default: to fit."
    )
    inter_threads: int | None = option(
        "--inter-threads N", "Operators that may run at once. Default: 1."
    )
    mem_arena: bool | None = option(
        "--enable-mem-arena/--no-enable-mem-arena", "The host's arena. Default: on."
    )
    pinned: bool | None = option(
        "--pinned/--no-pinned", "Transfer through page-locked memory. Default: off."
    )
    options_file: Path | None = option("--options FILE.toml", "Saved Options. Flags override them.")


def load_options(options_file: Path | None, **flags: Any) -> Options:
    """The file's options, or the defaults, overridden by the flags that were given."""
    from ortkit.options import Options

    return (Options.load(options_file) if options_file else Options()).replace(**_given(flags))


@dataclass(frozen=True, kw_only=True)
class BatchingFlags:
    enabled: bool | None = option(
        "--batching/--no-batching",
        "Merge waiting requests. Default: off, unless one of the next four is given.",
    )
    max_batch: int | None = option("--max-batch N", "Rows in a merged run. Default: 8.")
    max_delay_ms: float | None = option(
        "--max-delay-ms MS", "Longest wait for batch-mates. Default: 2."
    )
    pad: list[str] | None = option(
        "--pad DIM[=FILL]", "A dim to pad, by default with 0. Repeatable."
    )
    verify: bool | None = option(
        "--verify/--no-verify", "Check merged runs against solo ones. Default: on."
    )

    def applied_to(self, options: Options) -> Options:
        from ortkit.options import Batching

        given = _given(vars(self) | {"pad": dict(map(_split_pad, self.pad or ())) or None})
        if given.pop("enabled", None) is False:
            if given:
                raise OptionsError("--no-batching contradicts the other batching flags. Drop one.")
            return options.replace(batching=None)
        if not (self.enabled or given):
            return options
        return options.replace(batching=replace(options.batching or Batching(), **given))


@dataclass(frozen=True)
class SampleFlags:
    dims: list[str] | None = DIMS
    shapes: list[str] | None = SHAPES
    values: list[str] | None = VALUES
    inputs: Path | None = INPUTS
    columns: str | None = COLUMNS
    tokenizer: Path | None = TOKENIZER
    save_inputs: Path | None = option(
        "--save-inputs FILE.npz", "Save the inputs, for --inputs to read."
    )
    seed: int = option("--seed N", "For generated inputs. Default: 0.", default=0)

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
            members = inspect.signature(groups[name], eval_str=True).parameters.values()
            flags += (member.replace(kind=member.KEYWORD_ONLY) for member in members)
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
    if not (words := tuple(text.replace(",", " ").split())):
        raise OptionsError(f"{flag} is empty. Give one value, or several with commas between.")
    return words


def split_numbers(flag: str, text: str | None, kind: type[_N], like: str) -> tuple[_N, ...] | None:
    if text is None:
        return None
    words = split_list(flag, text)
    with suppress(ValueError):
        if not any(re.match(r"0\d", word) for word in words):  # 1,000 is not 1 and 0
            return tuple(dict.fromkeys(map(kind, words)))
    raise OptionsError(f"{flag} takes {like}, not {text!r}.")
