"""The runtime's installed wheels. They share one folder, and installers do not know that."""

import csv
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from ortkit._util.processes import shell_line

PACKAGE = "onnxruntime"

_NAME_PREFIXES = (PACKAGE, "ort-nightly")


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    site: Path
    """The folder that it was installed into."""
    damaged: tuple[str, ...]
    """Its files that are gone, or that something else has replaced."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def installed_wheels() -> list[Wheel]:
    """Every distribution that supplies the runtime's package, in import order."""
    wheels = (_read(distribution) for distribution in importlib.metadata.distributions())
    return list(dict.fromkeys(wheel for wheel in wheels if wheel is not None))


def package_location() -> Path | None:
    """The file or folder that an import of the runtime would find."""
    spec = PathFinder.find_spec(PACKAGE)
    if spec is None:
        return None
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))


def in_use(installed: Sequence[Wheel]) -> list[Wheel]:
    """The wheels whose folder an import would find, or would have found were it not gone."""
    location = package_location()
    if not installed:
        return []
    site = location.parent.resolve() if location else installed[0].site
    return [wheel for wheel in installed if wheel.site == site]


def reinstall_commands(wheels: Sequence[Wheel]) -> list[str]:
    """Remove them all, as removing one takes the others' files with it, and put one back."""
    if not wheels:
        return [pip_command("install", PACKAGE)]
    # The plain wheel is usually there only because some other package depends on it.
    kept = next((wheel for wheel in wheels if wheel.name != PACKAGE), wheels[0])
    return [
        pip_command("uninstall", *sorted({wheel.name for wheel in wheels})),
        pip_command("install", kept.name),
    ]


def pip_command(action: str, *names: str) -> str:
    """A command line that acts on this very environment."""
    if importlib.util.find_spec("pip") is None:  # as in the environments that uv makes
        words = ["uv", "pip", action, "--python", sys.executable, *names]
    else:
        confirmed = ["-y"] if action == "uninstall" else []
        words = [sys.executable, "-m", "pip", action, *confirmed, *names]
    return shell_line(words)


def _read(distribution: importlib.metadata.Distribution) -> Wheel | None:
    try:
        name = re.sub(r"[-_.]+", "-", distribution.name or "").lower()
        if not name.startswith(_NAME_PREFIXES):
            return None
        # Distribution.files hides missing files on newer Pythons, and they are the point here.
        rows = list(csv.reader((distribution.read_text("RECORD") or "").splitlines()))
    except (OSError, ValueError, LookupError, TypeError, csv.Error):  # unreadable metadata
        return None
    sizes = {row[0]: row[2] for row in rows if len(row) == 3 and row[0].startswith(f"{PACKAGE}/")}
    if f"{PACKAGE}/__init__.py" not in sizes:
        return None
    site = Path(str(distribution.locate_file(""))).resolve()
    damaged = [path for path, size in sizes.items() if size and not _has_size(site / path, size)]
    return Wheel(name, distribution.version, site, tuple(damaged))


def _has_size(path: Path, size: str) -> bool:
    try:
        return str(path.stat().st_size) == size
    except OSError:
        return False
