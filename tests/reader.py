"""Follows the manual's samples, in a folder that holds only the model from Getting started."""

import contextlib
import importlib
import io
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

import manual
import ortkit
from ortkit.cli import main
from ortkit.cli.app import app
from ortkit.optimize import Speedup, speed

# Given to each command that takes them. The first yield to its own flags, and the second win.
SMALL = {"--batch-sizes": "2", "--candidates": "20"}
QUICK = {"--iterations": "2", "--warmup": "0", "--budget": "8"}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """A function that runs samples in order. What they write can be imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))
    # On a busy machine `optimize` may see no gain, and write no file for the next sample.
    monkeypatch.setattr(speed, "measure", lambda *_, **__: Speedup(2, 2, 2, 2, 1))
    started = manual.samples("docs/getting-started.md")
    run_python(next(sample for sample in started if "onnx.save" in sample.text), {})
    yield run_samples
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def run_samples(samples):
    variables = {}
    try:
        for sample in samples:
            with noting(sample):
                run_sample(sample, variables)
    finally:
        for value in variables.values():
            if isinstance(value, ortkit.Engine):
                value.close()


@contextlib.contextmanager
def noting(sample):
    try:
        yield
    except Exception as error:
        error.add_note(f"In the sample at {sample}")
        raise


def run_sample(sample, variables):
    if sample.file_name:
        add_to_file(sample)
    elif sample.kind == "python":
        run_python(sample, variables)
    elif sample.kind == "toml":
        Path("sample.toml").write_text(sample.text, encoding="utf-8")
        ortkit.Options.load("sample.toml")
    elif sample.kind == "json":
        load_json(sample.text)
    elif sample.words[0] == "ortkit":
        printed = run_ortkit(sample.words[1:])
        assert sample.prints is None or printed.split() == sample.prints.split(), printed
    else:
        run_program(sample.words)


def run_python(sample, variables):
    """Runs a block. A comment after `print(...)` is what it must print, with ... for any text."""
    code = "\n" * (sample.line - 1) + sample.text  # so that a traceback points into the page
    printed = {}

    def record(*values, **keywords):
        text = io.StringIO()
        print(*values, **{**keywords, "file": text})
        printed[sys._getframe(1).f_lineno] = text.getvalue().strip()

    variables["print"] = record
    exec(compile(code, manual.ROOT / sample.page, "exec"), variables)
    for number, line in enumerate(code.split("\n"), start=1):
        if shown := re.fullmatch(r"\s*print\(.*\)  # (.*)", line):
            pattern = re.escape(shown[1]).replace(re.escape("..."), ".*")
            got = printed.get(number, "nothing")
            assert re.fullmatch(pattern, got, re.DOTALL), f"{line.strip()} printed {got}"


def add_to_file(sample):
    with Path(sample.file_name).open("a", encoding="utf-8") as file:
        file.write(sample.text)
    if sample.file_name == "pyproject.toml":
        record_installation(tomllib.loads(sample.text)["project"])
    elif sample.kind == "toml":
        ortkit.Options.load(sample.file_name)
    importlib.invalidate_caches()


def record_installation(project):
    """What pip would make of a project's entry points, without the network."""
    metadata = Path("sample-0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)


def load_json(text):
    """A JSON block is a saved report, or else inputs for the model."""
    Path("sample.json").write_text(text, encoding="utf-8")
    if "schema" in json.loads(text):
        run_ortkit(["compare", "sample.json", "sample.json"])
    else:
        run_ortkit(["bench", "model.onnx", "--scenario", "single", "--inputs", "sample.json"])


def run_ortkit(arguments):
    if ">" in arguments:
        *arguments, _, target = arguments
        Path(target).write_text(run_ortkit(arguments), encoding="utf-8")
        return ""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(shortened(*arguments))
    # Whether a few timings on a busy machine pass a gate is not the manual's doing.
    allowed = (0, 1) if "--fail-above" in arguments else (0,)
    assert status in allowed, f"It exited {status}.\n{out.getvalue()}"
    return out.getvalue()


def shortened(name, *arguments):
    command = typer.main.get_command(app).commands.get(name)
    takes = {flag for parameter in getattr(command, "params", ()) for flag in parameter.opts}
    if arguments and arguments[0].endswith(".json"):
        takes = ()  # a saved report is not run again
    before, after = (
        [f"{flag}={value}" for flag, value in flags.items() if flag in takes]
        for flags in (SMALL, QUICK)
    )
    return [name, *before, *arguments, *after]


def run_program(words):
    program, *arguments = words
    command = [sys.executable, *(["-m", "pytest"] if program == "pytest" else []), *arguments]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stdout + ran.stderr
