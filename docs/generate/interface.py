"""Prints the public interface as JSON. tests/released holds it for each release."""

import importlib
import inspect
import json
from typing import Any

import typer.main
from api_page import MODULES, public_signatures

from ortkit.cli.app import app
from ortkit.plugin import hookspecs


def interface() -> dict[str, Any]:
    modules = [importlib.import_module(name) for name in MODULES]
    exports = {
        f"{module.__name__}.{name}": _error_bases(getattr(module, name))
        for module in modules
        for name in module.__all__
    }
    hooks = {
        name: list(inspect.signature(hook).parameters)
        for name, hook in vars(hookspecs).items()
        if name.startswith("ortkit_")
    }
    root = typer.main.get_command(app)
    commands = {"ortkit": root, **{f"ortkit {name}": each for name, each in root.commands.items()}}
    return {
        "exports": exports,
        "signatures": public_signatures(),
        "hooks": hooks,
        "commands": {name: _flags(command) for name, command in commands.items()},
    }


def _error_bases(exported: object) -> list[str]:
    """The classes by which an error can be caught."""
    is_error = isinstance(exported, type) and issubclass(exported, Exception)
    return [base.__name__ for base in exported.__mro__[1:-2]] if is_error else []


def _flags(command: Any) -> list[str]:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = [f"argument {number}{_usage(each)}" for number, each in enumerate(arguments, 1)]
    for each in command.params:
        if each not in arguments:
            value = "" if each.is_flag else " VALUE"
            flags += [f"{name}{value}{_usage(each)}" for name in (*each.opts, *each.secondary_opts)]
    return flags


def _usage(parameter: Any) -> str:
    return ", repeatable" * parameter.multiple + ", required" * parameter.required


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
