"""The list of commands, and the one place where a failure becomes a message and an exit status."""

from contextlib import suppress
from typing import Annotated

import typer

import ortkit
from ortkit._util.processes import shell_line
from ortkit.cli import bench, compare, doctor, inspect, optimize, profile, providers, tune
from ortkit.cli.console import prepare_streams, print_json, print_problem
from ortkit.cli.failures import describe, exit_status
from ortkit.cli.flags import expand_groups
from ortkit.cli.supervisor import leave_if_work_is_stuck, stop_signals_as_ctrl_c

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (bench.bench, compare.compare, optimize.optimize, tune.tune, profile.profile):
    app.command()(expand_groups(_command))
app.command()(inspect.inspect)
app.command()(providers.providers)
app.command()(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ortkit {ortkit.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run and benchmark ONNX models. To try it: ortkit bench --demo"""


def run(arguments: list[str]) -> int:
    prepare_streams()
    arguments = arguments or ["--help"]
    command = shell_line(["ortkit", *arguments])
    try:
        with stop_signals_as_ctrl_c():
            status = app(arguments, prog_name="ortkit", standalone_mode=False, obj=command) or 0
    except Exception as error:
        status, message = exit_status(error), describe(error)
        with suppress(OSError):  # the terminal may have closed
            print_problem(message)
        # Read from the raw arguments, because a usage error leaves no parsed ones.
        if "--json" in arguments:
            with suppress(OSError):
                print_json({"error": message})
    leave_if_work_is_stuck(status)
    return status
