"""A site-packages folder to break: this environment's, with no runtime and no providers."""

import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

import ortkit

REAL_SITES = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib")}
PLUGIN_HEADER = """
import os, sys, time
from ortkit.plugin import *

@hookimpl
def ortkit_provider_info():
    return ProviderInfo(name=__name__, runtime_name="CPUExecutionProvider", api_version=1)
"""


class Site:
    """Child processes take this process's import path, so they see it too."""

    def __init__(self, folder, monkeypatch):
        self.path = folder / "site"
        self.path.mkdir()
        for entry in (entry for site in REAL_SITES for entry in site.iterdir()):
            if not entry.name.startswith(("onnxruntime", "ortkit")):
                self._link(entry)
        self._link(Path(ortkit.__file__).parent)
        others = [entry for entry in sys.path if Path(entry) not in REAL_SITES]
        monkeypatch.setattr(sys, "path", [str(self.path), *others])

    def add_runtime(self, wheel="onnxruntime", files=("__init__.py",)):
        """The real runtime, under the record of a wheel that lists `files`."""
        package = next(
            site / "onnxruntime" for site in REAL_SITES if (site / "onnxruntime").exists()
        )
        for folder in package.parent.glob("onnxruntime*"):
            if folder.suffix != ".dist-info":
                self._link(folder)
        sizes = {f: (package / f).stat().st_size if (package / f).exists() else 1 for f in files}
        self.add_record(wheel, {f"onnxruntime/{file}": size for file, size in sizes.items()})

    def add_record(self, wheel, sizes):
        lines = "".join(f"{path},sha256=unused,{size}\n" for path, size in sizes.items())
        (self._metadata(wheel) / "RECORD").write_text(lines)

    def add_plugin(self, name, code=""):
        with (self.path / f"{name}.py").open("x") as module:  # never through a link
            module.write(PLUGIN_HEADER + textwrap.dedent(code))
        entry_points = self._metadata(f"plugin-{name}") / "entry_points.txt"
        entry_points.write_text(f"[ortkit.providers]\n{name} = {name}\n")

    def _metadata(self, name):
        folder = self.path / f"{name.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        return folder

    def _link(self, entry):
        link = self.path / entry.name
        try:
            if not link.exists():
                link.symlink_to(entry, entry.is_dir())
        except OSError as error:
            pytest.skip(f"symbolic links are not allowed here: {error}")
        if not link.exists():
            pytest.skip("symbolic links do not work here")
