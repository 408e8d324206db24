"""The three ways to name the model of a command: MODEL, --model-dir and --demo."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ortkit.cli.console import Progress
from ortkit.cli.flags import option
from ortkit.errors import OptionsError

if TYPE_CHECKING:
    from ortkit.model.source import ModelSource

Model = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL", help="A file, a folder or hf://org/repo/path.", show_default=False
    ),
]
ModelDir = Annotated[str | None, option("--model-dir", "DIR", "A folder that holds the model.")]
Demo = Annotated[bool, option("--demo", None, "Use a small transformer that is built on the spot.")]


def one_name(model: str | None, model_dir: str | None, demo: bool) -> str | None:
    """The name that was given, or None for the demo."""
    given = (model is not None) + (model_dir is not None) + demo
    if given != 1:
        raise OptionsError(f"Give {'only ' if given else ''}one of MODEL, --model-dir and --demo.")
    return model if model is not None else model_dir


def all_in(name: str) -> list[Path]:
    """The models that a folder's name could mean. Empty if it names no folder."""
    from ortkit.model.source import models_in

    with suppress(OSError, RuntimeError, ValueError):  # `find` says what is wrong with the name
        if name and (folder := Path(name).expanduser()).is_dir():
            return models_in(folder)
    return []


def find(name: str | None, progress: Progress) -> ModelSource:
    from ortkit.model.source import locate

    if name is None:
        from ortkit.bench.demo import demo_model

        return demo_model()
    if name.startswith("hf://"):
        progress("fetching the model")
    return locate(name)
