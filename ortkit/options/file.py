"""The TOML file that holds Options: its version, and what is wrong with one that cannot be read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortkit._util.files import write_atomically
from ortkit._util.text import printable
from ortkit.errors import OptionsError

FORMAT_VERSION = 1

_OTHER_FORMATS = {"{": "JSON", "<": "HTML"}  # by a first character that TOML cannot have
_REMAKE = "Options.save and `ortkit tune --output` write Options files."


def read_fields(path: str | os.PathLike[str]) -> dict[str, Any]:
    label = printable(os.fspath(path))
    try:
        table = _parse(Path(path).read_text(encoding="utf-8-sig"), label)
    except OSError as error:
        raise OptionsError(f"Cannot read {label}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OptionsError(
            f"{label} is not UTF-8 text. If it is an undamaged Options file, save it as UTF-8."
        ) from error
    _check_version(table.pop("version", FORMAT_VERSION), label)
    return table


def write_fields(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    import tomli_w

    label = printable(os.fspath(path))
    try:
        write_atomically(Path(path), tomli_w.dumps({"version": FORMAT_VERSION, **fields}).encode())
    except OSError as error:
        raise OptionsError(f"Cannot write {label}: {error.strerror}.") from error
    except UnicodeEncodeError as error:
        raise OptionsError(
            f"Cannot write {label}: an option holds text that is not Unicode."
        ) from error


def _parse(text: str, label: str) -> dict[str, Any]:
    import tomllib

    if not text.strip():  # as a write that was cut short leaves it; the defaults would hide that
        raise OptionsError(f"{label} is empty. {_REMAKE}")
    if "\0" in text:
        raise OptionsError(f"{label} is not UTF-8 text: it is damaged, or binary. {_REMAKE}")
    if other := _OTHER_FORMATS.get(text.lstrip()[0]):
        raise OptionsError(f"{label} is {other}, as a report is, and not TOML. {_REMAKE}")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionsError(f"{label} is damaged, or is not valid TOML: {error}.") from error


def _check_version(version: object, label: str) -> None:
    if type(version) is not int or version < 1:
        raise OptionsError(f"{label}: version must be {FORMAT_VERSION}, not {version!r}.")
    if version > FORMAT_VERSION:
        raise OptionsError(
            f"{label} is in format version {version}, and this ortkit reads up to "
            f"{FORMAT_VERSION}. Upgrade ortkit."
        )
