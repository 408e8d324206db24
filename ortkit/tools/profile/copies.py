"""The copies between the host and the device, and what each one carries from where to where.

The profiler names no values, so those come from the optimised graph, which takes one more load.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, cast

from onnx import GraphProto, NodeProto

from ortkit.engine import Engine, open_session
from ortkit.model import flow
from ortkit.model.reading import skim_model
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.formats.profile import Copy
from ortkit.runtime.profiler import SavingSession
from ortkit.session import model_of
from ortkit.session.plan import Instruments
from ortkit.tools.profile.timeline import Site, Total

_DIRECTIONS: Mapping[str, Literal["to_device", "to_host"]] = {
    "MemcpyFromHost": "to_device",
    "MemcpyToHost": "to_host",
}


def find_copies(totals: Mapping[Site, Total]) -> dict[Site, Copy]:
    return {
        site: Copy(
            name=site.name,
            inside=site.inside,
            direction=_DIRECTIONS[site.op_type],
            bytes=total.output_bytes,
            ms=total.ms,
        )
        for site, total in totals.items()
        if site.op_type in _DIRECTIONS
    }


def optimized_graphs(
    engine: Engine, model: ModelSource, options: Options, folder: Path
) -> list[GraphProto]:
    """One for each piece of the model."""
    saving = Instruments()
    saving.open_native = partial(SavingSession, folder)
    with open_session(engine, model, options, saving) as session:
        files = [cast("SavingSession", piece).graph_file for piece in model_of(session).pieces]
    return [skim_model(ModelSource(model.label, file)).graph for file in files]


def with_ends(copy: Copy, site: Site, graph: GraphProto) -> Copy:
    """The copy with its value and the nodes at its ends, unless `graph` leaves room for doubt."""
    found = [
        (body, node)
        for body in _bodies_at(graph, site.owners)
        for node in body.node
        if (node.name, node.op_type) == (site.name, site.op_type)
    ]
    if len(found) != 1:
        return copy
    body, node = found[0]
    source, target = node.input[0], node.output[0]
    producer = flow.producers(body.node).get(source)
    return replace(
        copy,
        value=source if copy.direction == "to_device" else target,  # the host's side keeps its name
        producer=_label(producer) if producer else None,
        consumers=tuple(_label(each) for each in body.node if target in flow.reads(each)),
    )


def _bodies_at(graph: GraphProto, owners: Sequence[str]) -> Iterator[GraphProto]:
    """The graphs that `owners` may lead to. A saved graph does not keep its nodes' indices."""
    if not owners:
        yield graph
        return
    for node in graph.node:
        if node.name == owners[0] or (not node.name and owners[0].startswith(f"{node.op_type}_")):
            for body in flow.bodies(node):
                yield from _bodies_at(body, owners[1:])


def _label(node: NodeProto) -> str:
    return str(node.name or f"unnamed {node.op_type}")
