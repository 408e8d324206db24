"""Cutting a graph whose nodes run in different places into as few pieces as can be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from ortkit.errors import ModelError
from ortkit.model import flow
from ortkit.model.functions import Functions
from ortkit.model.names import plain_domain

CPU = -1
"""The lane that can run any node that makes a constant."""
ALONE = -2
"""The lane whose nodes are each a step of their own."""

_FIRST_IR_WITH_OVERRIDES = 4  # before it, every weight had to be listed as an input
_MOST_ORDERS = 24  # all that four lanes have


class Piece(NamedTuple):
    """Nodes of one lane that can run in one go."""

    lane: int
    nodes: list[NodeProto]
    inputs: list[str]
    outputs: list[str]


class Cut:
    """A model as pieces to run in order. Nodes may share a piece if they have the same lane."""

    def __init__(self, model: ModelProto, lane_of: Callable[[NodeProto], int]) -> None:
        self.model, self._lane_of = model, lane_of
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
        self._fixed_weights = weights - self.overridable
        ordinary = [node for node in nodes if lane_of(node) != ALONE]
        self._fixed_by = flow.producers(_constant_nodes(ordinary, self._fixed_weights))
        self.nodes = [node for node in nodes if self._fixed_by.keys().isdisjoint(node.output)]
        """Those that depend on the inputs, and so cannot be computed ahead."""

        wanted = dict.fromkeys(self.outputs)
        self.pieces: list[Piece] = []
        for group in reversed(_fewest_groups(self.nodes, lane_of)):
            self.pieces.insert(0, piece := self._piece(group, wanted))
            wanted.update(dict.fromkeys(piece.inputs))

        alone = (name for piece in self.pieces if piece.lane == ALONE for name in piece.inputs)
        held = [name for name in dict.fromkeys([*alone, *self.outputs]) if name in weights]
        held += [name for name in wanted if name in self._fixed_by]
        self.constants = Piece(CPU, flow.nodes_behind(held, self._fixed_by), [], held)
        """Computes the constants that are inputs of other pieces, or outputs of the model."""

    def model_of(self, piece: Piece, inputs: Mapping[str, ValueInfoProto]) -> ModelProto:
        """A piece as a model. Its outputs' shapes, which may be misdeclared, are left open."""
        whole = self.model
        calls = map(Functions(whole).called_by, flow.all_nodes(piece.nodes))
        model = ModelProto(
            ir_version=max(whole.ir_version, _FIRST_IR_WITH_OVERRIDES),
            opset_import=whole.opset_import,
            functions=whole.functions if any(calls) else (),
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

    def _piece(self, nodes: list[NodeProto], wanted: Mapping[str, None]) -> Piece:
        """A piece works out what it can of its constants, so that its provider can fold them."""
        lane, results = self._lane_of(nodes[0]), flow.producers(nodes)
        if lane == ALONE:
            return Piece(lane, nodes, flow.reads(nodes[0]), list(results))
        own = {name: n for name, n in self._fixed_by.items() if lane in (CPU, self._lane_of(n))}
        nodes = [*flow.nodes_behind(_read_by(nodes), own), *nodes]
        held = self._fixed_weights | flow.producers(nodes).keys()
        inputs = [name for name in _read_by(nodes) if name not in held]
        return Piece(lane, nodes, inputs, [name for name in results if name in wanted])

    def _type_alone(self, name: str) -> ValueInfoProto:
        declared = self.declared.get(name)
        if declared is not None and (element := declared.type.tensor_type.elem_type):
            return helper.make_tensor_value_info(name, element, None)
        return ValueInfoProto(name=name) if declared is None else declared


def _read_by(nodes: list[NodeProto]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in flow.reads(node)))


def _check_defined(nodes: list[NodeProto], outputs: Iterable[str], defined: set[str]) -> None:
    for name in (*outputs, *(name for node in nodes for name in flow.reads(node))):
        if name not in defined:
            raise ModelError(f"Nothing in the graph gives the value {name!r}. Export it again.")


def _constant_nodes(nodes: list[NodeProto], weights: set[str]) -> list[NodeProto]:
    """The nodes that compute from the weights alone, and give the same result every time."""
    fixed, found = set(weights), []
    for node in nodes:
        if fixed.issuperset(flow.reads(node)) and _is_repeatable(node):
            fixed.update(node.output)
            found.append(node)
    return found


def _is_repeatable(node: NodeProto) -> bool:
    known = not plain_domain(node.domain) or node.op_type == "DequantizeLinear"
    by_chance = node.op_type in flow.RANDOM_OPERATORS or node.op_type == "Dropout"
    return known and not by_chance and not any(flow.bodies(node))


def _fewest_groups(
    nodes: list[NodeProto], lane_of: Callable[[NodeProto], int]
) -> list[list[NodeProto]]:
    """The lanes take turns, in the order that makes the fewest groups. For two it is optimal."""
    lanes = sorted({lane_of(node) for node in nodes}, reverse=True)
    orders = islice(permutations(lanes), _MOST_ORDERS)
    turns = min(
        (_turns(nodes, lane_of, order) for order in orders),
        key=lambda turns: sum(lane_of(turn[0]) != ALONE for turn in turns),
    )
    return [
        group
        for turn in turns
        for group in ([[node] for node in turn] if lane_of(turn[0]) == ALONE else [turn])
    ]


def _turns(
    nodes: list[NodeProto], lane_of: Callable[[NodeProto], int], order: Sequence[int]
) -> list[list[NodeProto]]:
    """Each node runs in its lane's first turn in which all that it reads is ready."""
    turns: defaultdict[int, list[NodeProto]] = defaultdict(list)
    made_in: dict[str, int] = {}
    for node in nodes:
        ready = max((made_in.get(name, 0) for name in flow.reads(node)), default=0)
        turn = ready + (order.index(lane_of(node)) - ready) % len(order)
        turns[turn].append(node)
        made_in.update(dict.fromkeys(node.output, turn))
    return [turns[turn] for turn in sorted(turns)]
