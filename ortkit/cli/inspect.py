"""`ortkit inspect`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import typer

from ortkit._util.text import fold_names, format_bytes, format_shape
from ortkit.cli import failures, flags
from ortkit.cli.console import Progress, print_json, print_page, print_problem
from ortkit.cli.delivery import find_model, models_in_folder
from ortkit.cli.supervisor import supervise
from ortkit.report.blocks import LabelledText, Page, Section, Tone

if TYPE_CHECKING:
    from ortkit.shapes import Stop
    from ortkit.tools.inspect.contract import (
        Contract,
        DimFacts,
        FolderContract,
        InputFacts,
        LinkFacts,
        OutputFacts,
        StateFacts,
    )


_LONGEST_VALUE_SHOWN = 200
_MOST_STOPS_SHOWN = 5
_MOST_DEFAULTS_SHOWN = 8  # some exporters list every weight as an input


def inspect(
    model: str = typer.Argument(metavar="MODEL", help=flags.MODEL_HELP),
    dims: list[str] | None = flags.DIMS,
    as_json: bool = flags.JSON,
) -> int:
    """Show what a model takes and gives, without running it. A folder's models are listed."""
    from ortkit.engine import Engine
    from ortkit.tools.inspect import FolderContract, inspect_model, list_models

    progress = Progress()

    def work() -> Contract | FolderContract:
        with Engine() as engine:
            if not dims and len(paths := models_in_folder(model)) > 1:
                return list_models(engine, model, paths)
            return inspect_model(engine, find_model(model, progress), dims or ())

    found = supervise(work, progress)
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        print_page(_listing(found) if isinstance(found, FolderContract) else _page(found))
    problems = [] if isinstance(found, FolderContract) else found.problems
    for problem in problems:
        print_problem(f"A check failed. {problem}")
    return failures.CHECK_FAILED if problems else failures.DONE


def _listing(listing: FolderContract) -> Page:
    sections = []
    for model in listing.models:
        inputs = {each.name: (each.type,) for each in model.inputs if not each.has_default}
        facts = {
            "Model": [model.model.path],
            "Inputs": _folded(inputs),
            "Outputs": _folded({each.name: (each.type,) for each in model.outputs}),
            "State": _state(model.state),
        }
        sections.append(_section(facts))
    return Page([*sections, _section({"Cannot read": listing.unreadable.values()})])


def _page(contract: Contract) -> Page:
    weights, counts = contract.parameters, contract.operators
    model = {
        "Model": [contract.model.path],
        "Format": [_format(contract)],
        "Parameters": [f"{weights.count:,} ({format_bytes(weights.bytes)})"] if weights else [],
        "Metadata": [f"{key}: {_shortened(value)}" for key, value in contract.metadata.items()],
    }
    interface = {
        "Inputs": _inputs(contract),
        "Dims": map(_dim, contract.dims),
        "Outputs": _folded({each.name: tuple(_output(each)) for each in contract.outputs}),
        "State": _state(contract.state),
        "Stops at": _stops(contract),
    }
    listed = ", ".join(f"{name}:{count:,}" for name, count in counts.items())
    nodes = {"Nodes": [f"{sum(counts.values()):,} in all; {listed}"] if counts else []}
    advice = [
        LabelledText("Cannot load", list(filter(None, [contract.load_error])), "warning"),
        LabelledText("To time it", list(filter(None, [contract.bench_command])), wrap=False),
    ]
    return Page([_section(model), _section(interface), _section(nodes), Section("", advice)])


def _section(facts: Mapping[str, Iterable[str]]) -> Section:
    """A label that has no lines is not shown."""
    tones: dict[str, Tone] = {"Cannot read": "warning", "Stops at": "warning"}
    texts = [
        LabelledText(key, list(lines), tones.get(key, "plain")) for key, lines in facts.items()
    ]
    return Section("", texts)


def _format(contract: Contract) -> str:
    model = contract.model
    if model.ir_version is None:
        return "the runtime's own, of which only the declared inputs and outputs can be read"
    opsets = ", ".join(f"{domain} {version}" for domain, version in model.opsets.items())
    made_by = f"; made by {model.producer}" if model.producer else ""
    return f"IR version {model.ir_version}; opsets {opsets}{made_by}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE_SHOWN else f"{text[:_LONGEST_VALUE_SHOWN]}..."


def _folded(lines: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    """Each value's lines, with its name in front. The layers of a cache are shown once."""
    for name, (first, *more) in fold_names(lines):
        yield from (f"{name}: {first}", *more)


def _state(state: StateFacts | None) -> Iterator[str]:
    if state is None:
        return
    for pair, description in fold_names(
        {f"{e.output} -> {e.input}": _link(e) for e in state.links}
    ):
        yield from (pair, f"  {description}")
    if state.branch_flag:
        yield f"{state.branch_flag} is set for you"
    yield from (f"in doubt: {doubt}" for doubt in state.doubts)


def _link(link: LinkFacts) -> str:
    if link.constant:
        return "kept as it is after the first step"
    change = "keeps its size" if link.growing_axis is None else f"grows on axis {link.growing_axis}"
    is_known = link.empty_shape is not None and None not in link.empty_shape
    start = f"starts as {format_shape(link.empty_shape)}" if is_known else "needs initial values"
    basis = "" if link.evidence == "graph" else f"; judged by {link.evidence}"
    return f"{start}, and {change}{' in place' * link.in_place}{basis}"


def _inputs(contract: Contract) -> Iterator[str]:
    defaults = [each for each in contract.inputs if each.has_default]
    required = [each for each in contract.inputs if not each.has_default]
    yield from _folded({each.name: tuple(_input(each)) for each in required})
    for each in defaults[:_MOST_DEFAULTS_SHOWN]:
        yield from _folded({each.name: tuple(_input(each))})
    if more := len(defaults[_MOST_DEFAULTS_SHOWN:]):
        yield f"and {more} more that have a default, which --json lists"


def _input(facts: InputFacts) -> Iterator[str]:
    yield facts.type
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
    yield facts.type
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
