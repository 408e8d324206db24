"""Putting a guard ahead of each node whose hazards the graph does not rule out."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress

from onnx import GraphProto, ModelProto, NodeProto, helper

from ortkit.analysis.bounds import Bounds, IntegerBounds
from ortkit.analysis.limits import Limits
from ortkit.analysis.lookups import SizedLookups
from ortkit.errors import ModelError
from ortkit.model import flow
from ortkit.model.functions import inline, inline_branch
from ortkit.model.graph import Graph, attribute, operand
from ortkit.model.names import plain_domain
from ortkit.model.reading import LARGEST_FILE, read_structure, read_whole
from ortkit.model.source import ModelSource
from ortkit.rewrite.guards.conditions import Site
from ortkit.rewrite.guards.nodes import Nodes
from ortkit.runtime.fatal import Call, Checks, Hazard, Index, Items
from ortkit.shapes import Operators
from ortkit.shapes.graph import infer_if_possible
from ortkit.shapes.protos import Attributes, declared_dims, dtype_of
from ortkit.shapes.value import Value

_Proved = frozenset[Hashable]
_ANY_OPSET = 13  # for a model that has only operators of other domains


def with_guards(
    source: ModelSource,
    checks: Checks,
    dims: Mapping[str, int],
    locations: Mapping[str, str],
    operators: Operators,
) -> bytes | None:
    """None if the model needs none, or is damaged. `locations` renames its weights' files."""
    try:
        original = read_structure(source)
        # The runtime renames the nodes of a function, so those are named outside it.
        lacks_names = any(
            node.op_type in checks.named and (original.functions or not node.name)
            for node in flow.model_nodes(original)
        )
        structure = inline(original)
        inserter = _Inserter(structure, checks, dims, operators)
        # A trial, so that most weights are never read.
        if not lacks_names and not inserter.insert(structure):
            return None
        model = inline(read_whole(source, locations))
    except ModelError:  # loading it will explain
        return None
    inserter.insert(model)
    for count, node in enumerate(flow.model_nodes(model)):
        if node.op_type in checks.named and not node.name:
            node.name = f"{flow.node_name(node)}/{node.op_type} {count}"
    return bytes(model.SerializeToString()) if model.ByteSize() <= LARGEST_FILE else None


class _Inserter:
    def __init__(
        self, structure: ModelProto, checks: Checks, dims: Mapping[str, int], operators: Operators
    ) -> None:
        self._checks, self._op_types = checks, checks.op_types()
        self._opset = flow.opset_versions(structure).get("", 0)
        self._values = _infer(structure, dims, operators)
        self._count = 0
        self._top_names = flow.defined_names(structure.graph)
        self._constants: set[str] = set()
        self._checked_tables: set[str] = set()
        self._checked_ids: dict[str, Bounds] = {}
        self._counted: set[str] = set()
        self._shapes: set[str] = set()
        self._sized: SizedLookups | None = None
        if checks.indices:
            graph = Graph(structure)
            self._sized = SizedLookups(graph, operators) if checks.compiled else None
            self._shapes = {node.output[0] for node in graph.nodes if node.op_type == "Shape"}
            self._counted = _counted_by_loops(graph, self._values)
            if checks.feeds_are_checked:
                limits = Limits(graph, operators)
                self._checked_tables = limits.checked_lookups()
                self._checked_ids = {n: (r.start, r.stop - 1) for n, r in limits.id_ranges.items()}
            self._constants = {
                name
                for node in graph.nodes
                for name in node.input
                if graph.constant_shape(name) is not None
            }

    def insert(self, model: ModelProto) -> int:
        """Returns how many guards it has put in."""
        self._count = 0
        bounds = IntegerBounds(self._values, self._checked_ids)
        self._visit(model.graph, self._values, bounds, frozenset())
        if self._count and not self._opset:
            model.opset_import.append(helper.make_opsetid("", _ANY_OPSET))
        return self._count

    def _visit(
        self,
        graph: GraphProto,
        values: Mapping[str, Value],
        bounds: IntegerBounds,
        given: _Proved,
        is_body: bool = False,
    ) -> None:
        """`given` holds before the graph starts. A node runs only after the guards behind it."""
        behind: dict[str, _Proved] = {}
        nodes, before = [], self._count
        _forget_unproved_sizes(graph, values)
        for node in flow.in_order(graph.node):
            proved = given.union(*(behind.get(name, ()) for name in flow.reads(node)))
            bounds.follow(node)
            site = Site(node, values, bounds, proved, is_body)
            if node.op_type in self._op_types:
                nodes += self._guard(site)
            replacement = [node] if plain_domain(node.domain) else self._visit_bodies(site)
            behind.update(dict.fromkeys(node.output, site.proved))
            nodes += replacement
        if self._count > before:
            flow.replace_nodes(graph, nodes)

    def _visit_bodies(self, site: Site) -> list[NodeProto]:
        """Returns what stands for the site's node."""
        node, before = site.node, self._count
        bodies, condition = list(flow.bodies(node)), site.value(0).constant
        is_decided = node.op_type == "If" and condition is not None and condition.size == 1
        if is_decided and condition is not None:
            bodies = [attribute(node, "then_branch" if condition.item() else "else_branch")]
        for body in bodies:
            own = flow.defined_names(body)
            # Inference gives the main graph's value for a name that a body uses too.
            hidden = dict.fromkeys(own & self._top_names, Value())
            values = {**site.values, **hidden} if hidden else site.values
            self._visit(body, values, site.bounds.inside(values, own), site.proved, is_body=True)
        inside = (each for body in bodies for each in flow.all_nodes(body.node))
        if any(each.op_type in self._checks.named for each in inside):  # inlining renames them
            return [node]
        # The runtime would inline the branch itself, and drop the names that hold the messages.
        return inline_branch(node, bodies[0]) if is_decided and self._count > before else [node]

    def _guard(self, site: Site) -> list[NodeProto]:
        """The nodes to run first. The site's node is made to read what they pass on."""
        node, inputs = site.node, list(site.node.input)
        added: list[NodeProto] = []
        for hazard in self._hazards(site):
            with suppress(LookupError):  # a malformed node, which the runtime will report
                if guard := site.guard(hazard):
                    self._count += 1
                    result = f"{node.input[guard.slot]}/guarded {self._count}"
                    nodes = Nodes(result, self._opset or _ANY_OPSET)
                    guard.write(nodes, inputs[guard.slot])
                    inputs[guard.slot], site.proved = result, site.proved | guard.proves
                    added += nodes
        node.input[:] = inputs
        return added

    def _hazards(self, site: Site) -> list[Hazard]:
        node, element = site.node, site.value(0).element
        if node.op_type in ("Div", "Mod"):
            result = site.values.get(node.output[0]) or Value()
            element = element or site.value(1).element or result.element
        dtype = dtype_of(element)
        call = Call(plain_domain(node.domain), Attributes(node), dtype.name if dtype else "")
        return [
            hazard
            for hazard in self._checks.hazards(node.op_type, call)
            # Taken for integers, floats would be refused for nothing.
            if (call.dtype or not isinstance(hazard, Items))
            and not (isinstance(hazard, Index) and self._leaves_out(site, hazard))
        ]

    def _leaves_out(self, site: Site, hazard: Index) -> bool:
        node, values = site.node, site.values
        indices, table = operand(node, hazard.slot), operand(node, hazard.table)
        if node.op_type == "RotaryEmbedding":  # whose hazard is a crash on the CPU
            return False
        if self._sized and site.is_in_body:  # which the checks before an SDK's run do not reach
            return indices in self._constants and table in self._shapes
        if self._sized and indices in self._constants and site.value(hazard.slot).constant is None:
            # Inference reads no long list. One was made to fit its table, if that has a fixed size.
            sizes = (site.value(hazard.table).shape or ())[hazard.axis :]
            is_fixed = table in self._shapes or (bool(sizes) and isinstance(sizes[0], int))
            return is_fixed or self._sized.covers(node)
        if node.output[0] in self._checked_tables or indices in self._constants:
            return True
        if self._sized:
            return self._sized.covers(node)
        # Indices that follow from shapes alone are made to fit a table that the model computes.
        # A guard on those would stop a GPU's replays.
        is_fed = indices not in values or values[indices].is_fed or indices in self._counted
        return not is_fed and table not in self._constants


def _counted_by_loops(graph: Graph, values: Mapping[str, Value]) -> set[str]:
    """The values that depend on how often a Loop runs, where the feeds decide that."""
    counters = []
    for node in graph.nodes:
        trips = values.get(operand(node, 0))
        if flow.operator_name(node) == "Loop" and (trips is None or trips.item is None):
            counters += [value.name for body in flow.bodies(node) for value in body.input]
    return graph.downstream(counters)


def _infer(model: ModelProto, dims: Mapping[str, int], operators: Operators) -> Mapping[str, Value]:
    """Each free axis gets a name of its own, as the runtime lets equally named dims differ."""
    inputs = {}
    for port in model.graph.input:
        if (shape := declared_dims(port.type.tensor_type)) is not None:
            sizes = (dims.get(dim, dim) if isinstance(dim, str) else dim for dim in shape)
            inputs[port.name] = [
                size if isinstance(size, int) else f"{port.name}[{axis}]"
                for axis, size in enumerate(sizes)
            ]
    if model.ir_version < 4:  # where an initializer is listed as an input, and cannot be fed
        inputs = {n: s for n, s in inputs.items() if n not in flow.weight_names(model.graph)}
    return infer_if_possible(model, operators, inputs, fixed_weights=False)[1]


def _forget_unproved_sizes(graph: GraphProto, values: Mapping[str, Value]) -> None:
    """A model whose inputs were made dynamic after its export still declares the old sizes inside.

    The runtime would trust them, and fold a guard away or fix its shape.
    """
    for declared in graph.value_info:
        dims, inferred = (
            declared.type.tensor_type.shape.dim,
            values.get(declared.name, Value()).shape,
        )
        for dim, size in zip(dims, inferred or (), strict=False):
            if dim.HasField("dim_value") and not isinstance(size, int):
                dim.ClearField("dim_value")
