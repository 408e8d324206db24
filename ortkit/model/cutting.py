"""Cutting a graph around the nodes that the runtime is not to run, into as few pieces as can be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from ortkit._util.text import printable
from ortkit.errors import ModelError
from ortkit.model import flow
from ortkit.model.functions import inline
from ortkit.model.names import plain_domain

Picker: TypeAlias = Callable[[NodeProto], bool]

_FIRST_IR_WITH_OVERRIDES = 4  # before it, every weight had to be listed as an input


class Piece(NamedTuple):
    """Nodes that can run in one go."""

    nodes: list[NodeProto]
    inputs: list[str]
    outputs: list[str]


class Cut:
    """A model as steps to take in order. Each is a piece, or one of the picked nodes."""

    def __init__(self, model: ModelProto, picks: Picker) -> None:
        self.model = model = _with_picked_at_top(model, picks)
        graph, weights = model.graph, flow.weight_names(model.graph)
        self.inputs = {
            value.name: value
            for value in graph.input
            if value.name not in weights or model.ir_version >= _FIRST_IR_WITH_OVERRIDES
        }
        self.overridable = weights & self.inputs.keys()
        self.outputs = {value.name: value for value in graph.output}
        self.declared = {value.name: value for value in (*graph.value_info, *graph.output)}

        made_by = flow.producers(graph.node)
        nodes = flow.nodes_behind(self.outputs, made_by)
        _check_defined(nodes, self.outputs, {*made_by, *weights, *self.inputs})
        self._fixed = _fixed_values(nodes, weights - self.overridable, picks)
        self._fixed_by = {name: made_by[name] for name in self._fixed - weights}
        levels = _levels([n for n in nodes if self._fixed.isdisjoint(n.output)], picks)

        picked = [node for _, nodes in levels for node in nodes]
        in_python = dict.fromkeys([*(n for node in picked for n in node.input), *self.outputs])
        held = [name for name in in_python if name in self._fixed or name in weights]
        self.constants = Piece(flow.nodes_behind(held, self._fixed_by), [], held)
        """Computes the constants that picked nodes read, or that are outputs of the model."""

        wanted = set(in_python)
        self.steps: list[Piece | NodeProto] = []
        for ordinary, picked in reversed(levels):
            self.steps += reversed(picked)
            if ordinary:
                self.steps.append(piece := self._piece(ordinary, wanted))
                wanted.update(piece.inputs)
        self.steps.reverse()

    def model_of(self, piece: Piece, inputs: Mapping[str, ValueInfoProto]) -> ModelProto:
        """A piece as a model. Its outputs' shapes, which may be misdeclared, are left open."""
        whole = self.model
        model = ModelProto(
            ir_version=max(whole.ir_version, _FIRST_IR_WITH_OVERRIDES),
            opset_import=whole.opset_import,
            functions=whole.functions,
        )
        used = {*piece.outputs, *(name for node in piece.nodes for name in flow.reads(node))}
        made = flow.producers(piece.nodes)
        graph = model.graph
        graph.name = "piece"
        graph.node.extend(piece.nodes)
        graph.input.extend(inputs[name] for name in piece.inputs)
        graph.output.extend(self._type_alone(name) for name in piece.outputs)
        graph.value_info.extend(self._type_alone(name) for name in made if name in self.declared)
        graph.initializer.extend(t for t in whole.graph.initializer if t.name in used)
        graph.sparse_initializer.extend(
            t for t in whole.graph.sparse_initializer if t.values.name in used
        )
        return model

    def _piece(self, nodes: list[NodeProto], wanted: set[str]) -> Piece:
        """Each piece works out its own constants, so that the runtime can fold them."""
        made = flow.producers(nodes)
        read = dict.fromkeys(name for node in nodes for name in flow.reads(node))
        return Piece(
            [*flow.nodes_behind(read, self._fixed_by), *nodes],
            [name for name in read if name not in made and name not in self._fixed],
            [name for name in made if name in wanted],
        )

    def _type_alone(self, name: str) -> ValueInfoProto:
        declared = self.declared.get(name)
        if declared is not None and (element := declared.type.tensor_type.elem_type):
            return helper.make_tensor_value_info(name, element, None)
        return ValueInfoProto(name=name) if declared is None else declared


def _with_picked_at_top(model: ModelProto, picks: Picker) -> ModelProto:
    """Inline the local functions if one holds a picked node. Raises ModelError if a body does."""
    if any(picks(node) for function in model.functions for node in flow.all_nodes(function.node)):
        model = inline(model, keep=picks)
    for outer in model.graph.node:
        for node in flow.all_nodes(inner for body in flow.bodies(outer) for inner in body.node):
            if picks(node):
                raise ModelError(
                    printable(
                        f"A Python kernel cannot run inside a control-flow body, and "
                        f"{flow.describe_node(node)} is inside {flow.describe_node(outer)}. "
                        "Move it out, or compile the operator and give it in op_libraries."
                    )
                )
    return model


def _check_defined(nodes: list[NodeProto], outputs: Iterable[str], defined: set[str]) -> None:
    for name in (*outputs, *(name for node in nodes for name in flow.reads(node))):
        if name not in defined:
            raise ModelError(f"Nothing in the graph gives the value {name!r}. Export it again.")


def _fixed_values(nodes: list[NodeProto], weights: set[str], picks: Picker) -> set[str]:
    """The weights, and what is computed from them alone and the same every time."""
    fixed = set(weights)
    for node in nodes:
        if fixed.issuperset(flow.reads(node)) and _is_repeatable(node) and not picks(node):
            fixed.update(filter(None, node.output))
    return fixed


def _is_repeatable(node: NodeProto) -> bool:
    known = not plain_domain(node.domain) or node.op_type == "DequantizeLinear"
    by_chance = node.op_type in flow.RANDOM_OPERATORS or node.op_type == "Dropout"
    return known and not by_chance and not any(flow.bodies(node))


def _levels(nodes: list[NodeProto], picks: Picker) -> list[tuple[list[NodeProto], list[NodeProto]]]:
    """Ordinary and picked nodes, grouped by the longest run of picked nodes that they wait for."""
    levels: defaultdict[int, tuple[list[NodeProto], list[NodeProto]]]
    levels = defaultdict(lambda: ([], []))
    ready_at: dict[str, int] = {}
    for node in nodes:
        level = max((ready_at.get(name, 0) for name in flow.reads(node)), default=0)
        is_picked = picks(node)
        levels[level][is_picked].append(node)
        ready_at.update(dict.fromkeys(node.output, level + is_picked))
    return [levels[level] for level in sorted(levels)]
