"""docs/cli.md: the commands as they are declared, and not as any version of typer prints them."""

import ast
import inspect
import re
from collections.abc import Iterator
from typing import Any

import typer.main
from definitions import ROOT, definitions, parse

from ortkit.cli.app import app

# The page that explains a command, where it is not named after it.
TOPICS = {
    "bench": "benchmark.md",
    "doctor": "providers.md#what-is-wrong",
    "inspect": "shapes.md#ortkit-inspect",
    "providers": "providers.md#what-is-installed",
}

VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "The GPUs that the CUDA driver shows. If it hides all, ortkit says so.",
    "NO_COLOR": "Turns colour off.",
    "ORTKIT_CACHE_DIR": "Where fused and compiled models are kept, instead of the user's cache.",
    "ORTKIT_OPTIONS": "The Options file that `ortkit.compat.InferenceSession` applies by default.",
    "ORTKIT_TRACEBACK": "With `1`, a failure's message includes its traceback.",
    "ORT_DISABLE_TELEMETRY": "With `1`, the runtime sends no telemetry. Importing ortkit sets "
    "that, unless you have set the variable or have already imported the runtime.",
}

INTRODUCTION = """\
# Command-line reference

`python -m ortkit` is the same as `ortkit`. `ortkit --version` shows the version, and `-h` or
`--help` shows a command's flags. Reports go to stdout, and progress and errors to stderr.
"""


def cli_page() -> tuple[list[str], list[str]]:
    """The page's lines, and what has no description."""
    commands = typer.main.get_command(app).commands
    statuses = dict(_statuses())
    summaries = [(f"[`{n}`](#ortkit-{n})", _help(c).split("\n\n")[0]) for n, c in commands.items()]
    lines = [INTRODUCTION, *table(("Command", "Does"), summaries)]
    for name, command in commands.items():
        lines += _command(name, command)
    lines += ["## Exit status", "", *table(("Status", "Meaning"), statuses.items())]
    variables = [(f"`{name}`", text) for name, text in sorted(VARIABLES.items())]
    lines += ["## Environment variables", "", *table(("Variable", "Effect"), variables)]
    return lines, list(_undescribed(commands, statuses))


def _command(name: str, command: Any) -> Iterator[str]:
    arguments = [_argument(p) for p in command.params if p.param_type_name == "argument"]
    yield from (f"## `ortkit {name}`", "", f"`{' '.join(['ortkit', name, *arguments])} [FLAGS]`")
    topic = TOPICS.get(name, f"{name}.md")
    see = f" See [the guide]({topic})." if (ROOT / "docs" / topic.split("#")[0]).exists() else ""
    yield from ("", _help(command) + see, "")
    rows = [(_spelling(p), p.help or "") for p in command.params if not p.hidden]
    yield from table(("Argument or flag", "Meaning"), rows)


def _argument(parameter: Any) -> str:
    text = _placeholder(parameter)
    return text if parameter.required else f"[{text}]"


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{_placeholder(parameter)}`"
    value = "" if parameter.is_flag else f" {_placeholder(parameter)}"
    names = ", ".join(f"`{name}{value}`" for name in (*parameter.opts, *parameter.secondary_opts))
    return f"{names} (required)" if parameter.required else names


def _placeholder(parameter: Any) -> str:
    return parameter.metavar or parameter.name.upper()


def _help(command: Any) -> str:
    return inspect.cleandoc(command.help or "")


def table(titles: tuple[str, ...], rows: Any) -> Iterator[str]:
    yield from (f"| {' | '.join(titles)} |", "|---" * len(titles) + "|")
    for row in rows:
        cells = (" ".join(cell.split()).replace("|", r"\|") for cell in row)
        yield f"| {' | '.join(cells)} |"
    yield ""


def _statuses() -> Iterator[tuple[str, str]]:
    module = "ortkit.cli.failures"
    for constant in definitions(module, parse(module).body):
        value = getattr(constant.node, "value", None)
        if isinstance(value, ast.Constant) and isinstance(value.value, int):
            yield str(value.value), constant.doc


def _variables_in_use() -> Iterator[str]:
    """ortkit's own by their prefix, and others' where they are read by name."""
    pattern = r'"(ORTKIT_[A-Z_]+)"|(?:environ\.get|environ\.setdefault|getenv)\(\s*"(\w+)"'
    for file in (*ROOT.glob("ortkit/**/*.py"), *ROOT.glob("providers/**/*.py")):
        yield from map("".join, re.findall(pattern, file.read_text(encoding="utf-8")))


def _undescribed(commands: dict[str, Any], statuses: dict[str, str]) -> Iterator[str]:
    for name, command in commands.items():
        if not command.help:
            yield f"Give `ortkit {name}` a docstring"
        for parameter in command.params:
            if not parameter.help:
                yield f"Give {_spelling(parameter)} of `ortkit {name}` a help text"
    for status in (status for status, meaning in statuses.items() if not meaning):
        yield f"Give exit status {status} a docstring in ortkit/cli/failures.py"
    in_use = set(_variables_in_use())
    for name in sorted(in_use ^ VARIABLES.keys()):
        yield f"{'Describe' if name in in_use else 'Drop'} ${name} in docs/generate/cli_page.py"
