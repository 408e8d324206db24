"""One side's model, any part of which can be cut out and run as that side would run it."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from ortkit import ops
from ortkit.engine import Engine, parts_of
from ortkit.memory.dtypes import element_of
from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.options import Options
from ortkit.rewrite import bodies
from ortkit.rewrite.showing import show
from ortkit.rewrite.working import WorkingModel
from ortkit.shapes import Edge
from ortkit.shapes.graph import infer

Values: TypeAlias = Mapping[str, Any]

_NODES_SHOWN_AT_ONCE, _MOST_ITERATIONS = 16, 32


class Version:
    """Values are known by name alone, so a part may come from inside an If or a Loop too."""

    def __init__(self, engine: Engine, model: WorkingModel, options: Options) -> None:
        self._engine, self.model, self.options = engine, model, options
        operators = parts_of(engine).operators.with_plugins()
        self.shapes = infer(model.source, operators, strict=False)
        self.made_by = flow.producers(model.nodes)
        graphs = [scope.graph for scope in bodies.scopes(model.proto.graph)]
        self.weights = {each.name: each for graph in graphs for each in graph.initializer}
        self._sparse = [each for graph in graphs for each in graph.sparse_initializer]
        self._declared = {each.name: each for g in graphs for each in (*g.value_info, *g.output)}
        self._inputs: dict[str, ValueInfoProto] = {e.name: e for e in model.proto.graph.input}
        self._free_dims = _dim_names(model.proto.graph)
        self.fixed = {name for graph in graphs for name in flow.weight_names(graph)}
        """The weights, and what is computed from them alone. Each part computes its own."""
        self.fixed -= self._inputs.keys()
        for node in model.nodes:
            if self.fixed.issuperset(flow.reads(node)) and not self.is_random(node):
                self.fixed.update(node.output)

    def is_random(self, node: NodeProto) -> bool:
        return any(ops.is_random(e, self.model.graph.constant) for e in flow.all_nodes([node]))

    def behind(self, outputs: Iterable[str], given: Container[str]) -> list[NodeProto]:
        """The nodes that compute `outputs` from the values `given`, in running order."""
        made_by, pending = {}, list(outputs)
        for name in pending:
            if name not in made_by and (node := self.made_by.get(name)):
                made_by[name] = node
                pending += (each for each in flow.reads(node) if each not in given)
        return flow.nodes_behind(outputs, made_by)

    def needs(self, outputs: Iterable[str], given: Container[str]) -> set[str]:
        """Which of the values `given` it takes to compute `outputs`."""
        nodes = self.behind(outputs, given)
        return {name for node in nodes for name in flow.reads(node) if name in given}

    def part(self, outputs: Sequence[str], given: Values) -> WorkingModel:
        whole, nodes = self.model.proto, self.behind(outputs, given)
        proto = ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
        graph, used = proto.graph, dict.fromkeys(n for node in nodes for n in flow.reads(node))
        graph.name = "part"
        graph.node.extend(nodes)
        for node in graph.node:  # one may be here for the sake of its other outputs
            node.output[:] = [f"{name}/unused" if name in given else name for name in node.output]
        left_out = self._inputs.keys() - self.weights.keys()  # as an optional input may be
        fed = (name for name in used if name in given or name in left_out)
        graph.input.extend(self._input(name, given.get(name)) for name in fed)
        own = (used | dict.fromkeys(outputs)).keys() - given.keys()
        graph.initializer.extend(self.weights[name] for name in sorted(own & self.weights.keys()))
        graph.sparse_initializer.extend(each for each in self._sparse if each.values.name in own)
        # A custom operator may have no other way to know its outputs' types.
        custom = flow.producers(node for node in graph.node if node.domain)
        graph.value_info.extend(self._declared[n] for n in custom if n in self._declared)
        show(proto, outputs, self.shapes)
        return self.model.with_proto(proto)

    def run(self, outputs: Collection[str], given: Values) -> dict[str, Any]:
        """These values, from a part that is loaded for this one run."""
        found = {name: given[name] for name in outputs if name in given}
        if not (missing := [name for name in dict.fromkeys(outputs) if name not in given]):
            return found
        part = self.part(missing, given)
        with self._engine.session(part.source, self._options_for(part.proto.graph)) as session:
            return found | session.run(
                {name: given[name] for name in session.inputs if name in given}
            )

    def float_constant(self, name: str) -> Any:
        """A value in `fixed`, if it holds floats. Otherwise, None."""
        if (dtype := self.shapes.get(name, Edge()).dtype) is not None and dtype.kind != "f":
            return None
        if name in self.weights:
            return self.model.contents(self.weights[name])
        return self.run([name], {})[name]

    def walk(self, outputs: Collection[str], given: Values) -> Iterator[tuple[NodeProto, Values]]:
        """Each node on the way to `outputs`, with what it gives. Few values are held at once."""
        nodes = [n for n in self.behind(outputs, given) if self.fixed.isdisjoint(n.output)]
        last_read = {name: index for index, node in enumerate(nodes) for name in flow.reads(node)}
        last_read |= dict.fromkeys(outputs, len(nodes))
        live: dict[str, Any] = {}
        for start in range(0, len(nodes), _NODES_SHOWN_AT_ONCE):
            some = nodes[start : start + _NODES_SHOWN_AT_ONCE]
            live = {n: v for n, v in live.items() if last_read[n] >= start and is_tensor(v)}
            live |= self.run(flow.producers(some).keys() & last_read.keys(), {**given, **live})
            for node in some:
                yield node, {name: live[name] for name in node.output if name in live}

    def body_runs(self, node: NodeProto, given: Values) -> Iterator[tuple[str, Values]]:
        """The first times that an If, a Loop or a Scan runs a body: its attribute and its feeds."""
        if node.op_type not in ("If", "Loop", "Scan"):
            return
        found = self.run(list(filter(None, node.input)), given)
        operands: list[Any] = [found.get(name) for name in node.input]
        if node.op_type == "If":
            yield "then_branch" if operands[0] else "else_branch", {}
            return
        body: GraphProto = attribute(node, "body")
        steps: Iterable[tuple[Any, Any]]  # each one's inputs before and after the carried ones
        if node.op_type == "Loop":
            count, goes_on, *carried = operands
            carried.insert(0, np.array(True) if goes_on is None else goes_on)
            steps = (([np.int64(n)], []) for n in range(2**62 if count is None else count.item()))
        else:
            split = len(operands) - attribute(node, "num_scan_inputs")
            axes = attribute(node, "scan_input_axes", repeat(0))
            carried, scanned = operands[:split], map(np.moveaxis, operands[split:], axes, repeat(0))
            steps = (([], items) for items in zip(*scanned, strict=True))
        for before, after in islice(steps, _MOST_ITERATIONS):
            if not all(map(is_tensor, carried)) or (node.op_type == "Loop" and not carried[0]):
                return
            values = map(np.asarray, [*before, *carried, *after])
            feeds = {port.name: value for port, value in zip(body.input, values, strict=True)}
            yield "body", feeds
            names = [port.name for port in body.output[: len(carried)]]
            results = self.run(names, {**given, **feeds})
            carried = [results[name] for name in names]

    def _input(self, name: str, value: Any) -> ValueInfoProto:
        """The model's free dims stay free, since a provider may have other kernels for those."""
        if name in self._inputs:
            return self._inputs[name]
        inferred = self.shapes.get(name, Edge()).shape or ()
        free = {axis: str(dim) for axis, dim in enumerate(inferred) if str(dim) in self._free_dims}
        shape = [free.get(axis, size) for axis, size in enumerate(value.shape)]
        return helper.make_tensor_value_info(name, element_of(value.dtype).code, shape)

    def _options_for(self, part: GraphProto) -> Options:
        """This side's, less the names that the part does not have."""
        options, dims = self.options, _dim_names(part)
        names = {
            n
            for e in flow.all_nodes(part.node)
            for n in (flow.node_name(e), e.op_type, flow.operator_name(e))
        }
        return options.replace(
            dims={name: size for name, size in options.dims.items() if name in dims},
            dim_ranges={name: sizes for name, sizes in options.dim_ranges.items() if name in dims},
            cpu_nodes=[name for name in options.cpu_nodes if name in names],
            inner_outputs=(),
            capture_graph=False,
            cpu_fallback=True,
            map_weights=True,  # their files are our own, and copying them would slow every load
        )


def _dim_names(graph: GraphProto) -> set[str]:
    return {dim.dim_param for each in graph.input for dim in each.type.tensor_type.shape.dim}


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray)
