"""A model that gives some of its inner values as outputs too."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import GraphProto

from ortkit._util.text import format_names, printable, suggest
from ortkit.errors import ModelError, OptionsError
from ortkit.model import flow
from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.reading import read_structure, read_whole
from ortkit.model.source import ModelSource
from ortkit.rewrite.showing import show
from ortkit.shapes import Operators
from ortkit.shapes.graph import infer


def with_inner_outputs(
    source: ModelSource, names: Sequence[str], operators: Operators
) -> ModelSource:
    """The model with these values after its own outputs. Raises OptionsError or ModelError."""
    if source.is_ort_format:
        raise OptionsError("An .ort file cannot be given inner_outputs. Use its .onnx original.")
    structure = read_structure(source)
    _check_names(structure.graph, names)
    try:
        external = external_weights(source)
    except UnreachableError as error:
        label = printable(source.label)
        raise ModelError(f"{label} cannot be given inner_outputs: {error}.") from error
    shapes = infer(structure, operators, strict=False)
    proto = read_whole(source, external.locations)
    show(proto, names, shapes)
    folder = external.folder if external.locations else None
    return ModelSource(source.label, data=proto.SerializeToString(), folder=folder)


def _check_names(graph: GraphProto, names: Sequence[str]) -> None:
    values = [*flow.producers(graph.node), *(each.name for each in graph.input)]
    known = {*values, *flow.weight_names(graph)}
    for name in (name for name in names if name not in known):
        for node in graph.node:
            if node.name == name:
                raise OptionsError(
                    f"inner_outputs takes the names of values, and {name!r} is a node. "
                    f"It writes {format_names(filter(None, node.output))}."
                )
            if name in flow.producers(flow.all_nodes([node])):
                raise OptionsError(
                    f"inner_outputs cannot give {name!r}, which exists only inside "
                    f"{flow.describe_node(node)}. That node writes {format_names(node.output)}."
                )
        raise OptionsError(f"The model has no value {name!r}. {suggest(name, values, most=3)}")
