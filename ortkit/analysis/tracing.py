"""Following a value through a graph: back to the inputs behind it, or on to its readers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from onnx import NodeProto

from ortkit import ops
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute, operand
from ortkit.ops import Trait

GROUP_QUERY_ATTENTION = "com.microsoft.GroupQueryAttention"

_SAME_LAYOUT = ops.names(Trait.CONVERTS)
_RESHAPING = _SAME_LAYOUT | ops.names(Trait.PERMUTES) | {"Expand"}
_MOVING = _RESHAPING | ops.names(Trait.MOVES) | {"Concat"}
_OVERWRITING = ops.names(Trait.OVERWRITES)
_BLENDING = frozenset({"Add", "Sub", "Mul", "Sum", "Max", "Min", "Where"})
_ALL_OPERANDS = _BLENDING | {"Concat"}
_BEFORE_ATTENTION = _MOVING | _BLENDING | _OVERWRITING | {"Div", "RotaryEmbedding"}
_PRODUCTS = ops.names(Trait.PRODUCT) | {"Einsum"}

_Place = tuple[str, bool]  # a value, and whether depending on its shape alone counts


class Origin(NamedTuple):
    """Where a value comes from: one of a node's outputs or, with no node, an input or a weight."""

    value: str
    node: NodeProto | None

    @property
    def operator(self) -> str:
        return flow.operator_name(self.node) if self.node else ""

    @property
    def slot(self) -> int:
        return list(self.node.output).index(self.value) if self.node else 0

    @property
    def continued(self) -> str:
        """The operand that this output is the next state of, or ""."""
        slot = ops.of(self.node).state.get(self.slot) if self.node else None
        return operand(self.node, slot) if self.node and slot is not None else ""


def origins(graph: Graph, value: str, through: Collection[str] = _SAME_LAYOUT) -> list[Origin]:
    """What a value is made from, looking through these operators and into an If's branches.

    They come in the order of the operands, so what a Concat appends to is first.
    """
    found, seen, pending = [], set(), [value]
    while pending:
        if not (value := pending.pop()) or value in seen:
            continue
        seen.add(value)
        origin = Origin(value, node := graph.producer(value))
        if node and origin.operator == "If":
            pending += _branch_results(node, origin.slot)
        elif node and origin.operator in through:
            pending += reversed(node.input) if origin.operator in _ALL_OPERANDS else node.input[:1]
        else:
            found.append(origin)
    return found


def continued_by_operator(graph: Graph, output: str) -> list[str]:
    """The inputs that an attention or recurrent operator takes as state, and gives as `output`."""
    states = (origin.continued for origin in origins(graph, output, _MOVING))
    return _inputs(graph, [each for state in states for each in origins(graph, state, _MOVING)])


def carried_on(graph: Graph, output: str) -> list[str]:
    """The inputs that `output` is made of, by appending, overwriting a part or looping."""
    found = origins(graph, output, _MOVING)
    inputs = _inputs(graph, found) if len(found) > 1 else []
    for origin in found:
        inputs += _inputs(graph, origins(graph, _updated(origin), _MOVING))
    return list(dict.fromkeys(inputs))


def joined(graph: Graph, output: str) -> list[str]:
    """The inputs that `output` holds beside other values, with nothing cut off their front."""
    parts = origins(graph, output, _RESHAPING | {"Concat"})
    if len(parts) > 1:
        return _inputs(graph, parts)
    cut = parts[0].node if parts and parts[0].operator == "Slice" else None
    keeps_the_front = cut is not None and not any(graph.integers(operand(cut, 1)) or [1])
    return joined(graph, cut.input[0]) if cut and keeps_the_front else []


def scattered(graph: Graph, output: str) -> list[str]:
    """The inputs that `output` is, with a part replaced by an operator not made for caches."""
    found = origins(graph, output, _MOVING)
    updated = (_updated(each) for each in found if each.operator.startswith("Scatter"))
    return _inputs(graph, [each for value in updated for each in origins(graph, value, _MOVING)])


def put_after(graph: Graph, output: str, *, as_a_whole: bool) -> list[str]:
    """The inputs that a Concat puts in front of `output`.

    Without `as_a_whole`, those put in front of the value that `output` is a slice of.
    """
    wholes = origins(graph, output)
    if not as_a_whole:
        slices = (each.node.input[0] for each in wholes if each.node and each.operator == "Slice")
        wholes = [whole for value in slices for whole in origins(graph, value)]
    joins = (
        node
        for whole in wholes
        for node, slot in graph.readers(whole.value)
        if node.op_type == "Concat" and slot == 1
    )
    return _inputs(graph, [each for node in joins for each in origins(graph, node.input[0])])


def blended(graph: Graph, output: str) -> list[str]:
    """The inputs that reach `output` by scaling and adding alone."""
    return _inputs(graph, origins(graph, output, _MOVING | _BLENDING))


def gated(graph: Graph, output: str) -> set[str]:
    """The inputs that are scaled and then added to. A cell's state is, and a residual is not."""
    if not any(origin.operator == "Add" for origin in origins(graph, output, _MOVING)):
        return set()
    unscaled = _inputs(graph, origins(graph, output, (_MOVING | _BLENDING) - {"Mul"}))
    return set(blended(graph, output)).difference(unscaled)


def readers_through(
    graph: Graph, value: str, passes_on: Callable[[NodeProto, int], bool]
) -> Iterator[tuple[NodeProto, int]]:
    """The readers of a value, and in turn those of each reader that `passes_on` accepts."""
    pending, seen = [value], {value, ""}
    while pending:
        for node, slot in graph.readers(pending.pop()):
            yield node, slot
            if passes_on(node, slot):
                pending += [name for name in node.output if name not in seen]
                seen.update(node.output)


def is_convolved(graph: Graph, value: str) -> bool:
    """Whether a value is, or becomes a part of, the data of a convolution or a pooling."""
    readers = readers_through(graph, value, lambda node, _: node.op_type in _MOVING)
    return any(not slot and ("Conv" in n.op_type or "Pool" in n.op_type) for n, slot in readers)


def is_attended(graph: Graph, value: str) -> bool:
    """Whether a value is multiplied by something other than a weight, as keys and values are."""
    for node, _ in readers_through(graph, value, lambda n, _: n.op_type in _BEFORE_ATTENTION):
        factors = filter(None, (operand(node, 0), operand(node, ops.of(node).weight)))
        are_computed = (graph.fold((name, False), _operands, _sources) for name in factors)
        is_product = flow.operator_name(node) in _PRODUCTS
        if ops.has(node, Trait.ATTENTION) or (is_product and all(are_computed)):
            return True
    return False


def upstream(graph: Graph, value: str, *, by_shape: bool = False) -> set[str]:
    """The graph's inputs whose contents a value depends on and, with `by_shape`, whose sizes."""
    found = graph.fold((value, by_shape), _operands, _sources)
    return {name for name, index in graph.feedable.items() if found >> index & 1}


def is_made_from(graph: Graph, value: str, name: str) -> bool:
    """Whether a value depends on the contents of the input `name`."""
    found = graph.fold((value, False), _operands, _sources)
    return name in graph.feedable and bool(found >> graph.feedable[name] & 1)


def _sources(graph: Graph, place: _Place, known: dict[_Place, int]) -> int:
    """The inputs behind a value, as a bit for each. Sets would take far more memory."""
    if place[0] in graph.feedable:
        return 1 << graph.feedable[place[0]]
    return reduce(or_, (known.get(each, 0) for each in _operands(graph, place)), 0)


def _operands(graph: Graph, place: _Place) -> list[_Place]:
    value, by_shape = place
    node = graph.producer(value)
    if node is None or (ops.has(node, Trait.READS_SHAPE) and not by_shape):
        return []
    if node.op_type == "If":
        results = _branch_results(node, Origin(value, node).slot)
        return [(name, by_shape) for name in (*node.input, *results)]
    return [(name, by_shape) for name in flow.reads(node)]


def _updated(origin: Origin) -> str:
    """The operand that a node gives back with changes, or ""."""
    node, slot = origin.node, origin.slot
    if node and origin.operator in _OVERWRITING:
        return operand(node, 0)
    if node and origin.operator == "Loop":
        return operand(node, slot + 2)
    if node and origin.operator == "Scan":
        is_state = slot < len(node.input) - attribute(node, "num_scan_inputs", 0)
        return operand(node, slot) if is_state else ""
    return ""


def _branch_results(node: NodeProto, slot: int) -> Iterator[str]:
    return (result.name for body in flow.bodies(node) for result in body.output[slot : slot + 1])


def _inputs(graph: Graph, found: list[Origin]) -> list[str]:
    return list(dict.fromkeys(each.value for each in found if each.value in graph.feedable))
