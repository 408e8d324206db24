"""The installed distributions and their entry points, as importlib.metadata finds them.

Importing importlib.metadata takes a third of what ortkit adds to a program's start-up. So the
metadata folders on `sys.path` are read directly, and only packages elsewhere make that import.
"""

# ruff: noqa: PTH113, PTH118, PTH123, PTH208 - a Path for every package would be slow

import functools
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from importlib.metadata import Distribution


class EntryPoint(NamedTuple):
    name: str
    value: str
    distribution: "Distribution | str | None"
    """Or the folder of its metadata."""

    def load(self) -> object:
        module, _, attribute = self.value.partition("[")[0].partition(":")
        path = attribute.replace(".", " ").split()
        return functools.reduce(getattr, path, importlib.import_module(module.strip()))

    def origin(self) -> str:
        from importlib.metadata import Distribution

        found = self.distribution
        found = Distribution.at(found) if isinstance(found, str) else found
        return f"{found.name} {found.version}" if found else self.value


def is_installed(distribution: str) -> bool:
    """Whether a distribution of this name is installed. It is quicker than importlib.metadata."""
    if _all_in_folders():
        return _normalized(distribution) in _metadata_folders()
    from importlib import metadata

    return any(metadata.distributions(name=distribution))


def entry_points(group: str) -> Iterator[EntryPoint]:
    if not _all_in_folders():
        from importlib import metadata

        for found in metadata.entry_points(group=group):
            yield EntryPoint(found.name, found.value, found.dist)
        return
    for folder in _metadata_folders().values():
        section = None
        with suppress(OSError), open(f"{folder}/entry_points.txt", encoding="utf-8") as file:
            for line in map(str.strip, file):
                if line.startswith("["):
                    section = line.strip("[]")
                elif section == group and line and not line.startswith("#"):
                    name, _, value = line.partition("=")
                    yield EntryPoint(name.strip(), value.strip(), folder)


def _all_in_folders() -> bool:
    """False if packages may also be in a zip file or an egg, or come from another finder."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    archives = (os.path.isfile(p) or str(p).lower().endswith(".egg") for p in sys.path)
    return finders == [PathFinder] and not any(archives)


def _metadata_folders() -> dict[str, str]:
    """By distribution. One that is earlier on `sys.path` hides any later one of its name."""
    folders: dict[str, str] = {}
    for place in sys.path:
        with suppress(OSError):
            for child in os.listdir(place or "."):
                if child.lower().endswith((".dist-info", ".egg-info")):
                    name = child.rpartition(".")[0].partition("-")[0]
                    folders.setdefault(_normalized(name), os.path.join(place, child))
    return folders


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
