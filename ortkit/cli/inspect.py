"""`ortkit inspect`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ortkit._util.text import format_bytes, format_shape
from ortkit.cli import failures, flags, models
from ortkit.cli.console import Progress, print_json, print_page, print_problem
from ortkit.cli.supervisor import supervise
from ortkit.report.blocks import Fact, Page, Section

if TYPE_CHECKING:
    from ortkit.shapes import Stop
    from ortkit.tools.inspect.contract import Contract, DimFacts, InputFacts, OutputFacts

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A file, a folder or hf://org/repo/path.")
]

_MOST_STOPS_SHOWN = 5
_MOST_DEFAULTS_SHOWN = 8  # some exporters list every weight as an input


def inspect(model: Model, dims: flags.Dims = None, as_json: flags.Json = False) -> int:
    """Show what a model takes and gives, without running it."""
    from ortkit.engine import Engine
    from ortkit.tools.inspect import inspect_model

    progress = Progress()

    def work() -> Contract:
        source = models.find(model, progress)
        with Engine() as engine:
            return inspect_model(engine, source, dims or ())

    contract = supervise(work, progress)
    if as_json:
        print_json(dataclasses.asdict(contract))
    else:
        print_page(_page(contract))
    for problem in contract.problems:
        print_problem(f"A check failed. {problem}")
    return failures.CHECK_FAILED if contract.problems else failures.DONE


def _page(contract: Contract) -> Page:
    model = [Fact("Model", [contract.model.path]), Fact("Format", [_format(contract)])]
    if weights := contract.parameters:
        model.append(Fact("Parameters", [f"{weights.count:,} ({format_bytes(weights.bytes)})"]))
    interface = [
        Fact("Inputs", list(_inputs(contract))),
        Fact("Dims", list(map(_dim, contract.dims))),
        Fact("Outputs", [line for each in contract.outputs for line in _output(each)]),
        Fact("Stops at", list(_stops(contract)), "warning"),
    ]
    counts = contract.operators or {}
    listed = ", ".join(f"{name}:{count:,}" for name, count in counts.items())
    nodes = [Fact("Nodes", [f"{sum(counts.values()):,} in all; {listed}"] if counts else [])]
    advice = [
        Fact("Cannot load", [contract.load_error] if contract.load_error else [], "warning"),
        Fact("To time it", [contract.bench_command] if contract.bench_command else [], wrap=False),
    ]
    return Page([Section("", facts) for facts in (model, interface, nodes, advice)])


def _format(contract: Contract) -> str:
    model = contract.model
    if model.ir_version is None:
        return "the runtime's own, of which only the declared inputs and outputs can be read"
    opsets = ", ".join(f"{domain} {version}" for domain, version in model.opsets.items())
    made_by = f"; made by {model.producer}" if model.producer else ""
    return f"IR version {model.ir_version}; opsets {opsets}{made_by}"


def _inputs(contract: Contract) -> Iterator[str]:
    defaults = [each for each in contract.inputs if each.has_default]
    required = [each for each in contract.inputs if not each.has_default]
    for each in (*required, *defaults[:_MOST_DEFAULTS_SHOWN]):
        yield from _input(each)
    if more := len(defaults[_MOST_DEFAULTS_SHOWN:]):
        yield f"and {more} more that have a default, which --json lists"


def _input(facts: InputFacts) -> Iterator[str]:
    yield f"{facts.name}: {facts.type}"
    if facts.has_default:
        yield "  has a default"
    if facts.demand:
        yield f"  {facts.demand}"


def _dim(dim: DimFacts) -> str:
    name = dim.name if dim.size is None else f"{dim.name} = {dim.size}"
    limit = f"; at most {dim.max}" if dim.max else ""
    if dim.max_includes:
        limit += f", less {dim.max_includes[0] if len(dim.max_includes) == 1 else 'the past'}"
    fits = f"; the weights fit {' or '.join(map(str, dim.fits))}" if dim.fits else ""
    return f"{name}: {dim.meaning}{limit}{fits}"


def _output(facts: OutputFacts) -> Iterator[str]:
    yield f"{facts.name}: {facts.type}"
    is_open = facts.shape is None or None in facts.shape
    if is_open and facts.declared_shape not in (None, facts.shape):
        yield f"  declared as {format_shape(facts.declared_shape)}"
    if facts.shape_depends_on_values:
        yield "  its shape depends on values, not only on the input shapes"
    if facts.random:
        yield "  random: it differs from run to run"


def _stops(contract: Contract) -> Iterator[str]:
    """One stop for each operator and reason, since every layer of a model repeats them."""
    first_of_kind: dict[tuple[str, str], Stop] = {}
    for stop in contract.stops:
        first_of_kind.setdefault((stop.op_type, stop.reason), stop)
    shown = list(first_of_kind.values())[:_MOST_STOPS_SHOWN]
    yield from map(str, shown)
    if more := len(contract.stops) - len(shown):
        yield f"and {more} more, which --json lists"
