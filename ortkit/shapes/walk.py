"""One pass of inference: visiting nodes in order, down into bodies and functions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from ortkit import ops
from ortkit.errors import ShapeError
from ortkit.memory.dtypes import element_of
from ortkit.model import flow
from ortkit.model.functions import DEEPEST_NESTING, Functions, instantiate
from ortkit.model.guards import passes_through
from ortkit.model.names import plain_domain
from ortkit.model.reading import constant_tensor
from ortkit.ops import Trait
from ortkit.shapes import control, rules
from ortkit.shapes.custom import OperatorNode
from ortkit.shapes.formula import Dim, RejectedError, UndecidedError, is_known, unknowns_in
from ortkit.shapes.operators import Operator, Operators
from ortkit.shapes.protos import Attributes
from ortkit.shapes.results import Edge, Rejection, Stop
from ortkit.shapes.rules.call import Call
from ortkit.shapes.standard import OnnxInference, find_schema
from ortkit.shapes.value import Value, either, stored, tensor, typed


class TooComplexError(ShapeError):
    """A graph nests or repeats itself beyond what inference will follow."""


@dataclass
class Pass:
    """What all the scopes of one pass share."""

    operators: Operators
    functions: Functions
    strict: bool
    visits_left: int
    inputs_without_rank: frozenset[str]
    onnx: OnnxInference = field(default_factory=OnnxInference)
    stops: dict[tuple[str, str], Stop] = field(default_factory=dict)
    inner_values: dict[str, Value] = field(default_factory=dict)


@dataclass
class Scope:
    """The values that one graph or function body can see."""

    shared: Pass
    opsets: Mapping[str, int]
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    sizes: ChainMap[Dim, None] = field(default_factory=ChainMap)
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    depth: int = 0
    in_function: bool = False

    def walk(self, graph: onnx.GraphProto, inputs: Mapping[str, Value]) -> None:
        self.declared = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        for sparse in graph.sparse_initializer:
            self._set(sparse.values.name, tensor(sparse.values.data_type, sparse.dims))
        for initializer in graph.initializer:
            self._set(initializer.name, stored(initializer))
        self._walk(graph.node, inputs)

    def run(self, body: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of a control-flow body."""
        # A size is known not to be negative only where the node that made it has run.
        inner = replace(self._deeper(), values=self.values.new_child())
        inner.walk(body, dict(zip((each.name for each in body.input), arguments, strict=False)))
        known = self.shared.inner_values
        for name, value in () if self.in_function else inner.values.maps[0].items():
            known[name] = either(known[name], value) if name in known else value
        return [inner.values.get(each.name, Value()) for each in body.output]

    def sequence_of(self, item: Value) -> Value:
        # The items may differ in a dim that is not known.
        shape = item.shape if item.is_exact else None
        item_type = self.shared.onnx.type_of(replace(item, shape=shape))
        return Value(container=onnx.helper.make_sequence_type_proto(item_type))

    def item_of(self, sequence: Value) -> Value:
        item_type = (sequence.container or onnx.TypeProto()).sequence_type.elem_type
        return replace(self.shared.onnx.value_of(item_type), is_fed=sequence.is_fed)

    def _deeper(self) -> Scope:
        if self.depth == DEEPEST_NESTING:
            raise TooComplexError(
                f"The model's bodies and functions nest more than {DEEPEST_NESTING} deep, or a "
                "function calls itself. Flatten it to infer its shapes."
            )
        return replace(self, depth=self.depth + 1, sizes=self.sizes.new_child())

    def _walk(self, nodes: Iterable[onnx.NodeProto], inputs: Mapping[str, Value]) -> None:
        for name, value in inputs.items():
            self._set(name, value)
        for node in flow.in_order(nodes):
            self.shared.visits_left -= 1
            if self.shared.visits_left < 0:
                raise TooComplexError(
                    "The model's loops or functions nest so that each level multiplies the work. "
                    "Flatten it to infer its shapes."
                )
            self._visit(node)

    def _set(self, name: str, value: Value) -> None:
        self.values[name] = value
        self.sizes.maps[0].update(dict.fromkeys(value.shape or ()))

    def _visit(self, node: onnx.NodeProto) -> None:
        inputs = [self.values.get(name, Value()) if name else None for name in node.input]
        outputs, failure = [], None
        try:
            outputs = list(self._infer(node, inputs))
        except ShapeError as error:
            is_mistake = self.shared.strict and not isinstance(error, UndecidedError)
            if is_mistake or isinstance(error, TooComplexError):
                raise
            failure = error
        outputs += [Value()] * (len(node.output) - len(outputs))
        named = {name: value for name, value in zip(node.output, outputs, strict=False) if name}
        self._record(node, inputs, named, failure)

    def _infer(self, node: onnx.NodeProto, inputs: list[Value | None]) -> Sequence[Value]:
        if passes_through(node):
            return [inputs[0] or Value()]
        domain, op_type = plain_domain(node.domain), node.op_type
        opset = self.opsets.get(domain, 1)
        if operator := self.shared.operators.find(domain, op_type, opset):
            return self._call_operator(operator, node, inputs)
        schema = find_schema(domain, op_type, opset)
        function = self.shared.functions.called_by(node)
        if function and not schema:
            return self._call_function(function, node, inputs)
        call = Call(inputs, Attributes(node), len(node.output), opset, self.sizes)
        if not domain and op_type in control.RULES:
            return rules.apply(lambda call: control.RULES[op_type](call, self), call)
        if not domain and op_type == "Constant":
            return [rules.apply(lambda _: _constant(node), call)]
        if schema and schema.has_type_and_shape_inference_function:
            outputs = self.shared.onnx.outputs(schema, node, inputs, self.opsets)
            return rules.refine(ops.of(node), op_type, call, outputs)
        return rules.infer_without_onnx(ops.of(node), op_type, call)

    def _call_operator(
        self, operator: Operator, node: onnx.NodeProto, inputs: list[Value | None]
    ) -> list[Value]:
        edges = [value.edge() if value else None for value in inputs]
        constants = [value.constant if value else None for value in inputs]
        outputs = OperatorNode(operator, node, self.declared).infer(edges, constants)
        is_fed = _is_fed(node, inputs)
        return [_from_edge(edge, is_fed) for edge in outputs]

    def _call_function(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: list[Value | None]
    ) -> list[Value]:
        inner = replace(
            self._deeper(),
            opsets={**self.opsets, **flow.opset_versions(function)},
            values=ChainMap(),
            declared={each.name: each.type for each in function.value_info},
            in_function=True,
        )
        arguments = zip(function.input, inputs, strict=False)
        inner._walk(instantiate(function, node), {name: v for name, v in arguments if v})
        return [inner.values.get(name, Value()) for name in function.output]

    def _record(
        self,
        node: onnx.NodeProto,
        inputs: list[Value | None],
        outputs: Mapping[str, Value],
        failure: ShapeError | None,
    ) -> None:
        given = [value for value in inputs if value]
        is_open = any(_is_open(value, given) for value in outputs.values())
        by_values = is_open and _is_sized_by_values(node, inputs)
        varies = by_values or any(value.varies for value in given)
        is_fed = _is_fed(node, inputs)
        for name, value in outputs.items():
            if not value.is_typed:
                declared = typed(self.declared.get(name))
                value = replace(value, element=declared.element, container=declared.container)
            value = replace(
                value,
                is_fed=(is_fed or value.is_fed) and value.constant is None,
                varies=(varies or value.varies) and not value.is_exact,
            )
            self._set(name, value)
        if is_open and (why := self._why_open(node, given, failure, by_values)):
            kind = Rejection if isinstance(why, RejectedError) else Stop
            stop = kind(flow.node_name(node), flow.operator_name(node), str(why))
            self.shared.stops.setdefault((stop.node, stop.op_type), stop)

    def _why_open(
        self, node: onnx.NodeProto, given: list[Value], failure: ShapeError | None, by_values: bool
    ) -> ShapeError | str | None:
        """Why an output is unknown, or None if that is reported elsewhere."""
        if names := self.shared.inputs_without_rank.intersection(node.input):
            return f"the model does not declare the rank of {min(names)!r}; give its shape"
        if any(value.lacks_rank for value in given):
            return None
        if failure or self.shared.functions.called_by(node):
            return failure
        if by_values:
            return "the shape of its output depends on values that are known only in a run"
        return "the shape of its output does not follow from what is known of its inputs"


def _is_sized_by_values(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> bool:
    slots = ops.of(node).sized_by
    return any(value.is_fed for slot, value in enumerate(inputs) if value and slot in slots)


def _is_fed(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> bool:
    """Whether the outputs' contents depend on those of the model's inputs, or on chance."""
    if ops.has(node, Trait.READS_SHAPE):
        return any(value.varies for value in inputs if value)
    return node.op_type in flow.RANDOM_OPERATORS or any(value.is_fed for value in inputs if value)


def _is_open(output: Value, inputs: Sequence[Value]) -> bool:
    """Whether a tensor has an unknown that its node did not get from its inputs."""
    if output.shape is None:
        return output.lacks_rank
    unknown = [dim for dim in output.shape if not is_known(dim)]
    if not unknown:
        return False
    seen = [dim for value in inputs for dim in value.dims()]
    inherited = frozenset().union(*map(unknowns_in, seen))
    return any(not unknowns_in(dim) <= inherited for dim in unknown)


def _from_edge(edge: Edge | None, is_fed: bool) -> Value:
    if edge is None or edge.kind != "tensor":
        return Value()  # the declared type fills it in
    value = tensor(0 if edge.dtype is None else element_of(edge.dtype).code, edge.shape)
    # A shape function sees every dim, so a size that it cannot give must come from values.
    return replace(value, varies=is_fed and None in (edge.shape or ()))


def _constant(node: onnx.NodeProto) -> Value:
    value = constant_tensor(node)
    if isinstance(value, onnx.SparseTensorProto):
        return tensor(value.values.data_type, value.dims)
    return stored(value)
