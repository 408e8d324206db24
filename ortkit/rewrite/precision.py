"""The layers that a pass may lower: the nodes that multiply by a weight."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto

from ortkit import ops
from ortkit.ops import Trait
from ortkit.rewrite.showing import why_hidden
from ortkit.rewrite.working import WorkingModel

_WEIGHTED = Trait.PRODUCT | Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION | Trait.RECURRENT
_WEIGHTED |= Trait.ATTENTION  # one of which holds its projections


class Form(NamedTuple):
    """One way to rewrite a layer."""

    name: str
    noise: float
    """Its error, as the variance of the white noise on the layer's input that would change its
    output as much, over that input's mean square. For a lookup, the noise is on the output."""
    cost: float = 0
    """The share that it gives back, of the time that the layer's fastest form saves."""


def layer_name(node: NodeProto) -> str:
    """A layer is known by its output, because nodes need not have names, nor different ones."""
    return str(next(filter(None, node.output), ""))


def weighted_layers(model: WorkingModel) -> Iterator[tuple[NodeProto, str | None]]:
    """Each node that multiplies by a weight, with why no pass can change that weight, if so."""
    graph = model.graph
    for node in model.nodes:
        if not ops.has(node, _WEIGHTED):
            continue
        if not any(graph.constant_shape(name) for name in node.input[:2]):
            continue
        if reason := why_hidden(model.scope_of[layer_name(node)], model.opset):
            yield node, reason
        elif model.weight_shape(node.input[1]):
            yield node, None
        elif not graph.constant_shape(node.input[1]):
            yield node, "its weight is its first operand"
        elif any(value.name == node.input[1] for value in model.proto.graph.input):
            yield node, "its weight is also an input of the model, so a feed may replace it"
        else:
            yield node, "its weight is not float32"
