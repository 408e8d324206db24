"""The links that `Session.stateful` would find, without a session."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from ortkit.analysis import ModelAnalysis
from ortkit.analysis.defaults import default_specs
from ortkit.analysis.ports import tensor_specs
from ortkit.analysis.state import describe_state, find_links
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph
from ortkit.shapes import Operators
from ortkit.tools.inspect.contract import LinkFacts, StateFacts, plain_dims


def declared_state(analysis: ModelAnalysis, graph: Graph) -> StateFacts | None:
    defaults = default_specs(graph)
    inputs = {p.name: replace(analysis.specs[p.name], shape=p.shape) for p in analysis.ports}
    outputs = tensor_specs(graph.model.graph.output)
    return state_facts(graph, inputs | defaults, outputs, defaults, analysis.model.operators())


def state_facts(
    graph: Graph | None,
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    defaults: Collection[str],
    operators: Operators | None = None,
) -> StateFacts | None:
    """None if no link is found."""
    operators = Operators() if operators is None else operators
    found = find_links(graph, inputs, outputs, defaults, operators)
    if not found.inputs:
        return None
    fed = {n: spec for n, spec in inputs.items() if n not in defaults or n in found.inputs.values()}
    layout = describe_state(graph, fed, outputs, found.inputs, operators)
    links = [
        LinkFacts(
            output=link.output,
            input=link.input,
            evidence=found.evidence[link.output],
            empty_shape=plain_dims(link.empty_shape),
            growing_axis=link.growing_axis,
            constant=link.is_constant,
            in_place=not layout.flag and (link.is_overwritten or link.in_place is not None),
        )
        for link in layout.links
    ]
    flag = layout.flag.name if layout.flag else None
    return StateFacts(links=links, branch_flag=flag, doubts=found.doubts)
