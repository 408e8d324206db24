"""The input flags, and reading them as people type them."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ortkit._util.text import printable, suggest
from ortkit.errors import InputError

_SIZE = re.compile(r"[+-]?\d{1,30}")
# No size starts with a zero, so that 1,024 is refused and not read as 1 and 24.
_SIZES = re.compile(r"(0|[1-9]\d*)(\s*,\s*(0|[1-9]\d*))+")
_MOST_SHAPES = 64
_SHAPE_SEPARATOR = re.compile(r"\s*[x,*\N{MULTIPLICATION SIGN}]\s*|\s+", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class InputFlags:
    """--dim, --shape, --value, --inputs, --seed, --tokenizer and --columns, as they were typed."""

    dims: Sequence[str] = ()
    shapes: Sequence[str] = ()
    values: Sequence[str] = ()
    path: Path | None = None
    """--inputs."""
    seed: int = 0
    tokenizer: Path | None = None
    columns: Sequence[str] = ()
    save_to: Path | None = None
    """--save-inputs."""
    stored: Mapping[str, Any] | None = None
    """The values of one request, once they have been read from `path`."""


def each_shape(flags: InputFlags) -> list[tuple[str, InputFlags]]:
    """The flags of each shape in --shape at each of the sizes in --dim, with a label."""
    choices = [_listed_sizes(text) for text in dict.fromkeys(flags.dims)]
    paired = list(_paired_shapes(flags.shapes))
    if (count := len(paired) * math.prod(map(len, choices))) > _MOST_SHAPES:
        raise InputError(
            f"--shape and --dim make {count:,} shapes, and the limit is {_MOST_SHAPES}. List fewer."
        )
    found = []
    for (varied, shapes), dims in itertools.product(paired, itertools.product(*choices)):
        listed = (dim for dim, sizes in zip(dims, choices, strict=True) if len(set(sizes)) > 1)
        label = printable(" ".join([*varied, *listed]))
        found.append((label, replace(flags, shapes=shapes, dims=dims)))
    return found


def _listed_sizes(text: str) -> list[str]:
    name, equals, sizes = text.rpartition("=")
    if not _SIZES.fullmatch(sizes.strip()):
        return [text]
    return [f"{name}{equals}{size.strip()}" for size in sizes.split(",")]


def _paired_shapes(texts: Sequence[str]) -> Iterator[tuple[Sequence[str], list[str]]]:
    """For each run, the --shape flags that vary, and all of them. First shapes go together."""
    listed = defaultdict(list)
    for text in texts:
        listed[text.rpartition("=")[0].strip()].append(text.strip())
    varied = [each for each in listed.values() if len(set(each)) > 1]
    fixed = [each[0] for each in listed.values() if each not in varied]
    if len(counts := sorted(set(map(len, varied)))) > 1:
        raise InputError(
            f"--shape gives one input {counts[0]} shapes and another {counts[-1]}. "
            "Give each input one shape, or as many as the others."
        )
    for shapes in zip(*varied, strict=True) if varied else [()]:
        yield shapes, [*shapes, *fixed]


def split_assignments(
    flag: str,
    texts: Sequence[str],
    names: Collection[str],
    example: str,
    optional: Collection[str] = (),
) -> dict[str, str]:
    """The right-hand side of each NAME=TEXT, for the names in `names` and in `optional`.

    The name may be left out if `names` has only one.
    """
    assigned: dict[str, str] = {}
    for text in texts:
        name, value = _split(flag, text, names, example, optional)
        if assigned.setdefault(name, value) != value:
            raise InputError(f"{flag} is given twice for {name!r}. Keep one.")
    return assigned


def parse_size(text: str, where: str) -> int:
    if not _SIZE.fullmatch(text.strip()):
        raise InputError(f"{where}: {text!r} is not a size. Give a whole number.")
    if int(text) < 0:
        raise InputError(f"{where}: a size must be 1 or more, not {int(text)}.")
    return int(text)


def parse_shape(text: str, where: str) -> tuple[int, ...]:
    """A shape typed as 1x3x224x224, 1,3,224,224, [1, 3, 224, 224] or (8,)."""
    bare = text.strip().strip("[]()").strip().removesuffix(",")
    if not text.strip():
        raise InputError(f"{where}: the shape is missing. Write 1x3x224x224, or [] for a scalar.")
    return tuple(parse_size(part, where) for part in _SHAPE_SEPARATOR.split(bare) if bare)


def parse_values(text: str, where: str, *, is_text: bool) -> Any:
    """JSON, or numbers with commas between them, or for a string input the text itself."""
    if text.lstrip().startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            pass  # "[CLS] hello" is text, and "[.5, 1]" is numbers, though neither is JSON
    if is_text:
        return text
    parts = re.split(r"\s*,\s*|\s+", text.strip().strip("[]()").strip().removesuffix(","))
    numbers = [_number(part, where) for part in parts]
    return numbers if len(numbers) > 1 else numbers[0]


def _split(
    flag: str, text: str, names: Collection[str], example: str, optional: Collection[str]
) -> tuple[str, str]:
    known = [*names, *optional]
    # A name may itself hold "=", so try each one in turn.
    for equals in re.finditer("=", text):
        for name in (text[: equals.start()], text[: equals.start()].strip()):
            if name in known:
                return name, text[equals.end() :]
    if "=" in text:
        name = text.partition("=")[0].strip()
        what = "free dim" if flag == "--dim" else "input"
        raise InputError(f"{flag}: the model has no {what} {name!r}. {suggest(name, known)}")
    if len(names or known) != 1:
        raise InputError(f"{flag} {text!r} does not say what to set. Write {flag} {example}.")
    return known[0], text


def _number(text: str, where: str) -> bool | int | float:
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    try:
        return int(text) if _SIZE.fullmatch(text) else float(text)
    except ValueError:
        raise InputError(
            f"{where}: {text!r} is not a number. Give one, or several as in 0.6,1,0.8."
        ) from None
