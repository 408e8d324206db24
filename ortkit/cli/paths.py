"""Checks that a command's output files can be written, and replace no file that it uses."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ortkit.errors import OptionsError

if TYPE_CHECKING:
    from ortkit.model.source import ModelSource
    from ortkit.options import Options

FileInUse: TypeAlias = tuple[Path | None, str]
"""A path, if one was given, and what to call it in a message."""


def check_outputs(outputs: Mapping[str, Path]) -> None:
    """Refuses paths, given by flag, that cannot be written or that name one file twice."""
    earlier: list[FileInUse] = []
    for flag, path in outputs.items():
        try:
            problem = _why_unwritable(path)
        except (OSError, RuntimeError) as error:
            problem = getattr(error, "strerror", None) or str(error)
        if problem:
            raise OptionsError(f"Cannot write {flag} {path}: {problem}. Give another path.")
        check_unused({flag: path}, earlier)
        earlier.append((path, f"the one that {flag} writes"))


def check_unused(outputs: Mapping[str, Path], in_use: Iterable[FileInUse]) -> None:
    """Refuses an output that is one of these files, under any name."""
    for used, role in in_use:
        for flag, path in outputs.items():
            if used and _is_same_file(path, used):
                raise OptionsError(
                    f"{flag} {path} would replace a file in use: {role}. Give another path."
                )


def files_read(
    models: Iterable[ModelSource], options: Iterable[Options], inputs: Path | None
) -> Iterator[FileInUse]:
    """The files that running these models reads."""
    for model in models:
        yield model.path, f"the model {model.label}"
        yield from ((file, f"the weights of {model.label}") for file in _weight_files(model))
    for each in options:
        yield from ((Path(name), "a library in op_libraries") for name in each.op_libraries)
    if inputs:
        yield from ((file, "the data of --inputs") for file in _input_files(inputs))


def _weight_files(model: ModelSource) -> list[Path]:
    from ortkit.model.outline import external_files

    if model.path and not model.is_ort_format:
        with suppress(ValueError):  # a damaged model, which loading will explain
            return [model.path.parent / name for name in external_files(model)]
    return []


def _input_files(inputs: Path) -> Iterator[Path]:
    """The file, or the arrays and tensors in the folder. Other files may be written there."""
    yield (path := Path(os.path.expanduser(inputs)))  # noqa: PTH111 - Path's can raise
    with suppress(OSError):  # reading the inputs will explain
        # rglob does not enter a link to a folder.
        files = chain(path.rglob("*"), path.glob("test_data_set_0/*"))
        yield from (file for file in files if file.suffix.lower() in (".npy", ".pb"))


def _is_same_file(one: Path, other: Path) -> bool:
    with suppress(OSError, ValueError):
        return one.samefile(other)
    with suppress(ValueError):  # a model can give its weights a name that no file can have
        return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))
    return False


def _why_unwritable(path: Path) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if path.exists() and not os.access(path, os.W_OK):
        return "it is read-only"
    if path.exists() and not path.is_file():
        return None  # a pipe or a device
    folder = path.resolve().parent
    if not folder.is_dir():
        return "its folder does not exist"
    tempfile.TemporaryFile(dir=folder).close()
    return None
