"""What the commands that make a report share: finding the model, running the work, and delivering
the report to files that can be written and that replace no input.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from ortkit._util.files import is_same_file, why_unwritable, write_atomically
from ortkit.cli import failures
from ortkit.cli.console import Progress, print_json, print_page, print_problem, print_text
from ortkit.cli.supervisor import supervise
from ortkit.errors import OptionsError

if TYPE_CHECKING:
    from ortkit.model.source import ModelSource
    from ortkit.options import Options
    from ortkit.report.formats.document import Document
    from ortkit.samples import InputFlags

_T = TypeVar("_T")
FileInUse: TypeAlias = tuple[Path | None, str]
"""A path, if one was given, and what to call it in a message."""


@dataclass
class Delivery:
    """Made before the work starts, so that a bad path or a missing library is refused at once."""

    command: str
    """The command line as typed, from the typer context's `obj`."""
    as_json: bool = False
    output: Path | None = None
    html: Path | None = None
    as_markdown: bool = False
    also_writes: Mapping[str, Path | None] = field(default_factory=dict)
    """The files that the command writes itself, by flag."""

    def __post_init__(self) -> None:
        self.progress = Progress()
        self.status = failures.DONE
        """The exit status so far."""
        given = {"--output": self.output, "--html": self.html, **self.also_writes}
        self._outputs = {flag: path for flag, path in given.items() if path}
        earlier: list[FileInUse] = []
        for flag, path in self._outputs.items():
            if problem := why_unwritable(path):
                raise OptionsError(f"Cannot write {flag} {path}: {problem}. Give another path.")
            _check_unused({flag: path}, earlier)
            earlier.append((path, f"the one that {flag} writes"))
        if self.html:
            from ortkit.report.html import require_libraries

            require_libraries()

    def protect(self, in_use: Iterable[FileInUse]) -> None:
        """Refuses to write over files that the command reads."""
        if existing := {flag: path for flag, path in self._outputs.items() if path.exists()}:
            _check_unused(existing, in_use)

    def find(self, name: str | None) -> ModelSource:
        """A model, whose files are protected."""
        source = find_model(name, self.progress)
        self.protect_model(source)
        return source

    def protect_model(self, model: ModelSource) -> None:
        from ortkit.model.external import weight_files
        from ortkit.samples.companions import companion_files

        self.protect([(model.path, f"the model {model.label}")])
        self.protect((file, f"the weights of {model.label}") for file in weight_files(model))
        self.protect((file, f"the settings of {model.label}") for file in companion_files(model))

    def protect_inputs(
        self, options: Options, inputs: InputFlags, options_file: Path | None
    ) -> None:
        self.protect([(options_file, "the --options file"), (inputs.tokenizer, "the tokenizer")])
        self.protect((Path(name), "a library in op_libraries") for name in options.op_libraries)
        if isinstance(inputs.path, Path):
            self.protect((file, "the data of --inputs") for file in _input_files(inputs.path))

    def protect_metric(self, address: str | None) -> None:
        if address and (place := address.rpartition(":")[0]):
            file = place if place.endswith(".py") else f"{place.replace('.', '/')}.py"
            self.protect([(Path(file).expanduser(), "the code of --metric")])

    def attempt(
        self,
        work: Callable[[], _T],
        so_far: Callable[[str], _T | None],
        has_results: Callable[[_T], object] = lambda report: True,
        timeout: float | None = None,
    ) -> _T:
        """What `work` gives. If it ends early, prints why, and gives what `so_far` makes of that.

        Raises the error if nothing was kept, or if the work failed by itself before it had results.
        """
        try:
            return supervise(work, self.progress, timeout)
        except Exception as error:
            kept = so_far(reason := failures.describe(error))
            if kept is None or not (isinstance(error, failures.Stopped) or has_results(kept)):
                raise
            self.fail(reason, failures.exit_status(error))
            return kept

    def fail(self, message: str, status: int = failures.COULD_NOT_RUN) -> None:
        """Prints a problem and sets the exit status, but lets the report still be delivered."""
        print_problem(message)
        self.status = status

    def save(self, flag: str, path: Path | None, text: Callable[[], str]) -> None:
        try:
            if path:
                write_atomically(path, text().encode())
        except Exception as error:
            reason = getattr(error, "strerror", None) or failures.describe(error)
            self.fail(f"Cannot write {flag} {path}: {reason.rstrip('.')}.")

    def deliver(self, report: Document, failed_checks: Sequence[str] = (), **layout: object) -> int:
        """Saves and prints the report, and returns the exit status.

        It is printed even if it cannot be saved. `layout` has options for the printed page.
        """
        from ortkit._util.json_values import plain
        from ortkit.report import html, markdown
        from ortkit.report.pages import lay_out

        for check in () if self.status else failed_checks:
            self.fail(f"A check failed. {check}", failures.CHECK_FAILED)
        report = replace(report, command=self.command)
        self.save("--output", self.output, report.to_json)
        self.save("--html", self.html, lambda: html.render(report))
        if self.as_json:
            print_json(plain(report))
        elif self.as_markdown:
            print_text(markdown.render(lay_out(report, **layout), self.command))
        else:
            print_page(lay_out(report, **layout))
        return self.status


def models_in_folder(name: str) -> list[Path]:
    """The models that a folder's name could mean. Empty if it names no folder."""
    from ortkit.model.source import models_in

    with suppress(OSError, RuntimeError, ValueError):  # `find_model` explains a bad name
        if name and (folder := Path(name).expanduser()).is_dir():
            return models_in(folder)
    return []


def find_model(name: str | None, progress: Progress) -> ModelSource:
    from ortkit.model.source import locate

    if name is None:
        from ortkit.bench.demo import demo_model

        return demo_model()
    if name.startswith("hf://"):
        progress("fetching the model")
    return locate(name)


def _check_unused(outputs: Mapping[str, Path], in_use: Iterable[FileInUse]) -> None:
    """Refuses an output that is one of these files, under any name."""
    for used, role in in_use:
        for flag, path in outputs.items():
            if used and is_same_file(path, used):
                raise OptionsError(
                    f"{flag} {path} would replace a file in use: {role}. Give another path."
                )


def _input_files(inputs: Path) -> Iterator[Path]:
    """The file, or the samples in the folder. Other files may be written there."""
    from ortkit.samples.readers.audio import SOUND_SUFFIXES
    from ortkit.samples.readers.images import IMAGE_SUFFIXES

    suffixes = (".npy", ".pb", *IMAGE_SUFFIXES, *SOUND_SUFFIXES)
    yield (path := Path(os.path.expanduser(inputs)))  # noqa: PTH111 - Path's can raise
    with suppress(OSError):  # reading the inputs will explain
        # rglob does not enter a link to a folder.
        files = chain(path.rglob("*"), path.glob("test_data_set_0/*"))
        yield from (file for file in files if file.suffix.lower() in suffixes)
        # An archive in a subfolder is no sample, so --save-inputs may write there again.
        yield from (file for file in path.iterdir() if file.suffix.lower() == ".npz")
