"""Where a command's report goes: the terminal, --json, --output and --html."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ortkit._util.files import write_atomically
from ortkit.cli import failures, paths
from ortkit.cli.console import print_json, print_page, print_problem, print_text

if TYPE_CHECKING:
    from ortkit.report.formats.document import Document


@dataclass(frozen=True)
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
        paths.check_outputs(self._outputs())
        if self.html:
            from ortkit.report.html import require_libraries

            require_libraries()

    def _outputs(self) -> dict[str, Path]:
        given = {"--output": self.output, "--html": self.html, **self.also_writes}
        return {flag: path for flag, path in given.items() if path}

    def protect(self, in_use: Iterable[paths.FileInUse], except_from: str = "") -> None:
        """Refuses to write over files that the command reads, except with the flag given."""
        outputs = self._outputs().items()
        if existing := {
            flag: path for flag, path in outputs if flag != except_from and path.exists()
        }:
            paths.check_unused(existing, in_use)

    def deliver(self, report: Document, failed_checks: Sequence[str] = (), **layout: object) -> int:
        """Saves and prints the report, and returns the exit status.

        It is printed even if it cannot be saved. `layout` has options for the printed page.
        """
        from ortkit._util.json_values import plain
        from ortkit.report import html, markdown
        from ortkit.report.pages import lay_out

        for check in failed_checks:
            print_problem(f"A check failed. {check}")
        report = replace(report, command=self.command)
        saved = [
            save("--output", self.output, report.to_json),
            save("--html", self.html, lambda: html.render(report)),
        ]
        if self.as_json:
            print_json(plain(report))
        elif self.as_markdown:
            print_text(markdown.render(lay_out(report, **layout), self.command))
        else:
            print_page(lay_out(report, **layout))
        if not all(saved):
            return failures.COULD_NOT_RUN
        return failures.CHECK_FAILED if failed_checks else failures.DONE


def save(flag: str, path: Path | None, text: Callable[[], str]) -> bool:
    """Whether it succeeded. A failure is printed, not raised, so that other output continues."""
    try:
        if path:
            write_atomically(path, text().encode())
    except Exception as error:
        reason = getattr(error, "strerror", None) or failures.describe(error)
        print_problem(f"Cannot write {flag} {path}: {reason.rstrip('.')}.")
        return False
    return True
