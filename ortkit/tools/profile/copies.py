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
from ortkit.errors import OrtkitError
from ortkit.model import flow
from ortkit.model.reading import skim_model
from ortkit.model.source import ModelSource
from ortkit.model.wire import MalformedError
from ortkit.options import Options
from ortkit.report.formats.profile import Copy, Profile
from ortkit.runtime.profiler import SavingSession
from ortkit.session import model_of
from ortkit.session.plan import Instruments
from ortkit.tools.profile.timeline import Run, Site, calls_by_site, own_ms

_DIRECTIONS: Mapping[str, Literal["to_device", "to_host"]] = {
    "MemcpyFromHost": "to_device",
    "MemcpyToHost": "to_host",
}


def find_copies(runs: Sequence[Run], graphs: Sequence[GraphProto] = ()) -> Iterator[Copy]:
    """With the optimised graph of each piece, it also names the values that are copied."""
    for site, calls in calls_by_site(runs).items():
        if direction := _DIRECTIONS.get(site.op_type):
            size = round(sum(call.node.output_bytes for call in calls) / len(runs))
            ms = own_ms(calls) / len(runs)
            copy = Copy(name=site.name, inside=site.inside, direction=direction, bytes=size, ms=ms)
            yield _with_ends(copy, site, graphs[site.piece]) if graphs else copy


def named(
    profile: Profile,
    runs: Sequence[Run],
    engine: Engine,
    model: ModelSource,
    options: Options,
    folder: Path,
) -> Profile:
    """`profile` with the values of its copies, or with a warning if they cannot be known."""
    saving = Instruments()
    saving.open_native = partial(SavingSession, folder)
    try:
        with open_session(engine, model, options, saving) as session:
            files = [cast("SavingSession", piece).graph_file for piece in model_of(session).pieces]
        graphs = [skim_model(ModelSource(model.label, file)).graph for file in files]
    except (OrtkitError, OSError, MalformedError) as error:
        warning = f"The copies' values are unknown, as the graph cannot be saved. {error}"
        return replace(profile, warnings=(*profile.warnings, warning))
    return replace(profile, copies=tuple(find_copies(runs, graphs)))


def _with_ends(copy: Copy, site: Site, graph: GraphProto) -> Copy:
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
