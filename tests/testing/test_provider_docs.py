"""The tutorial's code works, and the references name everything."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import ortkit_webgpu
from ortkit import plugin
from ortkit.plugin import hookspecs

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "command", [["try_it.py"], ["-m", "pytest", "-q", "test_lean.py"]], ids=str
)
def test_the_tutorial_runs(tmp_path, command):
    blocks = re.findall(r"```\w+\n# (\S+)\n(.*?)```", page("writing-a-provider.md"), re.DOTALL)
    for name, code in blocks:
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(code)
    record_installation(tmp_path)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    ran = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


def record_installation(folder):
    """What pip would make of the project's entry points, without the network."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    metadata = folder / "tutorial-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def test_the_reference_has_exactly_the_hooks_and_their_arguments():
    hooks = {
        f"{name}({', '.join(inspect.signature(hook).parameters)})"
        for name, hook in vars(hookspecs).items()
        if name.startswith("ortkit_")
    }
    assert set(re.findall(r"^\| `(ortkit_.*?)`", page("hooks.md"), re.MULTILINE)) == hooks


def test_the_reference_names_every_export_and_field():
    records = ("ProviderInfo", "DeviceInfo", "Unavailable", "SessionConfig", "MemoryInfo")
    fields = [f.name for name in records for f in dataclasses.fields(getattr(plugin, name))]
    named = set(re.findall(r"`(\w+)", page("hooks.md")))
    assert {*plugin.__all__, *fields} - named == set()


def test_the_webgpu_page_names_every_option():
    keys = ortkit_webgpu.ortkit_provider_info().option_keys
    assert [key for key in keys if f"`{key}`" not in page("webgpu.md")] == []
