"""Putting a model's contract together, from its graph alone wherever that can be read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from onnx import GraphProto, TensorProto

from ortkit import ops
from ortkit._util.processes import shell_line
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.defaults import default_specs
from ortkit.analysis.ports import tensor_specs
from ortkit.analysis.state import describe_state, find_links
from ortkit.engine import Engine, parts_of
from ortkit.errors import OrtkitError, ShapeError
from ortkit.lazy_model import Model
from ortkit.memory.dtypes import BY_CODE, STRING
from ortkit.memory.spec import TensorSpec
from ortkit.model import flow
from ortkit.model.graph import Graph
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.model.source import ModelSource, locate
from ortkit.samples import search
from ortkit.session import analysis_of
from ortkit.shapes import Edge, Operators, Shapes
from ortkit.shapes.algebra import for_real_sizes
from ortkit.shapes.graph import infer
from ortkit.shapes.protos import declared_dims, declared_edge
from ortkit.shapes.results import Rejection, dtype_text
from ortkit.tools.inspect.contract import (
    Contract,
    DimFacts,
    FolderContract,
    LinkFacts,
    ModelHeader,
    OutputFacts,
    Parameters,
    StateFacts,
    plain_dims,
)
from ortkit.tools.inspect.inputs import Inputs

_LARGEST_MODEL_LOADED = 256 * 2**20  # beyond this, seeing whether it loads would take too long


def inspect_model(
    engine: Engine, source: ModelSource, dim_flags: Sequence[str] = (), *, loads: bool = True
) -> Contract:
    """Describe a model. `dim_flags` are the values of --dim. `loads` sees whether it can load."""
    model = Model(source, parts_of(engine).operators.with_plugins)
    try:
        analysis = model.analysis()
    except LookupError:  # a node lacks an operand, and the runtime's refusal will name it
        return _from_session(engine, source, dim_flags)
    graph = analysis.graph
    if graph is None or not (graph.model.graph.output and graph.model.opset_import):
        return _from_session(engine, source, dim_flags)
    top = graph.model.graph
    inputs = Inputs(analysis, default_specs(graph), dim_flags)
    problems = list(_out_of_range(inputs.dims()))
    operators = model.operators()
    try:
        shapes = infer(graph.model, operators, inputs.shapes())
    except ShapeError as error:
        problems.append(str(error))
        shapes = infer(graph.model, operators, inputs.shapes(), strict=False)
    if inputs.sizes:  # without any, onnx may merely be stricter than the runtime
        problems += [str(stop) for stop in shapes.stops if isinstance(stop, Rejection)]
    random = _random_values(graph, shapes.value_dependent)
    parameters = _count_parameters(top)
    loads = loads and parameters.bytes <= _LARGEST_MODEL_LOADED
    load_error = _load_error(engine, source) if loads else None
    state = _declared_state(analysis, graph)
    command = _bench_command(source, inputs.sizes, state)
    return Contract(
        model=_model_facts(source, graph.model),
        inputs=list(inputs.facts()),
        dims=inputs.dims(),
        outputs=[_output(value, shapes, random, inputs) for value in top.output],
        state=state,
        metadata={_text(each.key): _text(each.value) for each in graph.model.metadata_props},
        parameters=parameters,
        operators=_count_operators(top),
        stops=list(shapes.stops),
        problems=problems,
        load_error=load_error,
        bench_command=None if problems or load_error else command,
    )


def list_models(engine: Engine, folder: str, paths: Sequence[Path]) -> FolderContract:
    """Describe each of a folder's models. One that cannot be read does not hide the others."""
    models, unreadable = [], {}
    for path in paths:
        try:
            models.append(inspect_model(engine, locate(path), loads=False))
        except OrtkitError as error:
            unreadable[str(path)] = " ".join(str(error).splitlines())
    return FolderContract(folder=folder, models=models, unreadable=unreadable)


def _from_session(engine: Engine, source: ModelSource, dim_flags: Sequence[str]) -> Contract:
    """What an .ort file declares. Any other file fails to load here, with the reason."""
    with engine.session(source) as session:
        defaults = search.default_specs(session)
        inputs = Inputs(analysis_of(session), defaults, dim_flags)
        specs, metadata = session.outputs, dict(session.metadata)
        state = _state_facts(None, {**session.inputs, **defaults}, specs, defaults)
    return Contract(
        model=ModelHeader(path=source.label),
        inputs=list(inputs.facts()),
        dims=inputs.dims(),
        outputs=[_facts(name, spec, declared_shape=spec.shape) for name, spec in specs.items()],
        state=state,
        metadata=metadata,
        bench_command=_bench_command(source, inputs.sizes, state),
    )


def _text(stored: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return stored if isinstance(stored, str) else stored.decode(errors="replace")


def _model_facts(source: ModelSource, model: onnx.ModelProto) -> ModelHeader:
    used = {node.domain or "ai.onnx" for node in flow.all_nodes(model.graph.node)}
    opsets = {entry.domain or "ai.onnx": entry.version for entry in model.opset_import}
    return ModelHeader(
        path=source.label,
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        ir_version=model.ir_version,
        opsets={name: opsets[name] for name in opsets if name in used or name == "ai.onnx"},
    )


def _output(
    value: onnx.ValueInfoProto, shapes: Shapes, random: Collection[str], inputs: Inputs
) -> OutputFacts:
    edge = shapes[value.name]
    if edge.shape:
        dims = (dim and for_real_sizes(dim, inputs.may_be_zero) for dim in edge.shape)
        edge = replace(edge, shape=tuple(dims))
    if edge.dtype is None:
        edge = replace(declared_edge(value.type), shape=edge.shape)
    return _facts(
        value.name,
        edge,
        declared_shape=declared_dims(value.type.tensor_type),
        random=value.name in random,
        shape_depends_on_values=value.name in shapes.value_dependent,
    )


def _facts(name: str, value: Edge | TensorSpec, **more: Any) -> OutputFacts:
    shape = plain_dims(value.shape)
    dtype = None if value.dtype is None else dtype_text(value.dtype)
    return OutputFacts(
        name=name, type=str(value), kind=value.kind, dtype=dtype, shape=shape, **more
    )


def _out_of_range(dims: Sequence[DimFacts]) -> Iterator[str]:
    sizes = {dim.name: dim.size or 0 for dim in dims}
    for dim in dims:
        past = max((sizes[name] for name in dim.max_includes), default=0)
        if dim.max and (dim.size or 1) + past > dim.max:
            after = f" after a past of {past}" if past else ""
            size = dim.size or "at least 1"
            yield f"{dim.name} is {size}{after}, and the model has only {dim.max} positions."


def _load_error(engine: Engine, source: ModelSource) -> str | None:
    try:
        engine.session(source).close()
    except OrtkitError as error:
        return " ".join(str(error).splitlines())
    return None


def _bench_command(source: ModelSource, sizes: Mapping[str, int], state: StateFacts | None) -> str:
    """The command, with only the sizes that were given: `bench` finds the others."""
    words = ["ortkit", "bench", f"./{source.label}" if source.label[0] == "-" else source.label]
    if state and not state.doubts:
        words += ["--scenario", "generate"]
    for name, size in sizes.items():
        words += ["--dim", f"{name}={size}"]
    return shell_line(words)


def _count_operators(graph: GraphProto) -> dict[str, int]:
    """The most frequent first."""
    counts = Counter(flow.operator_name(node) for node in flow.all_nodes(graph.node))
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _count_parameters(graph: GraphProto) -> Parameters:
    weights = list(_weights(graph))
    return Parameters(sum(math.prod(t.dims) for t in weights), sum(map(_nbytes, weights)))


def _random_values(graph: Graph, shaped_by_values: Collection[str]) -> set[str]:
    """The values that depend on random numbers."""
    drawn = (
        name for node in graph.nodes if ops.is_random(node, graph.constant) for name in node.output
    )
    return graph.downstream(drawn, resized=shaped_by_values)


def _weights(graph: GraphProto) -> Iterator[TensorProto]:
    """The initializers, and the large constants that some exporters write in their place."""
    yield from graph.initializer
    yield from (sparse.values for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield from (a.t for a in node.attribute if math.prod(a.t.dims) > MOST_VALUES_KEPT)
        for body in flow.bodies(node):
            yield from _weights(body)


def _nbytes(tensor: TensorProto) -> int:
    element = BY_CODE.get(tensor.data_type, STRING)
    if element is STRING:
        return len(tensor.raw_data) + sum(map(len, tensor.string_data))
    return element.nbytes(tensor.dims)


def _declared_state(analysis: ModelAnalysis, graph: Graph) -> StateFacts | None:
    defaults = default_specs(graph)
    inputs = {p.name: replace(analysis.specs[p.name], shape=p.shape) for p in analysis.ports}
    outputs = tensor_specs(graph.model.graph.output)
    return _state_facts(graph, inputs | defaults, outputs, defaults, analysis.model.operators())


def _state_facts(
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
