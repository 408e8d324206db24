"""Making a new version of a model, by giving some of its values new producers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortkit.model import flow
from ortkit.rewrite import bodies
from ortkit.rewrite.working import WorkingModel

CONTRIB_DOMAIN = "com.microsoft"


def named_after(value: str, known: Container[str]) -> str:
    """The known value that a pass named this one after, or else nothing."""
    while value and value not in known:
        value = value.rpartition("/")[0]
    return value


class Editor:
    """Collects nodes and weights. A node replaces whichever one wrote its outputs before.

    One editor makes many versions, and they share its weights.
    """

    def __init__(self, model: WorkingModel, tag: str) -> None:
        self.model = model
        while any(f"/{tag}/" in name for name in model.scope_of):
            tag += "_"
        self._tag = tag
        self._nodes: list[NodeProto] = []
        self._weights: dict[str, TensorProto] = {}

    def name(self, value: str, part: str) -> str:
        """A name for something that belongs to `value`, which the model does not use."""
        return f"{value}/{self._tag}/{part}"

    def weight(self, value: str, part: str, array: NDArray[Any] | np.generic) -> str:
        return self.lazy_weight(value, part, lambda: array)

    def weight_by_contents(self, value: str, part: str, array: NDArray[Any] | np.generic) -> str:
        """The name of a weight that may differ from one version to the next."""
        return self.weight(
            value, f"{part}/{hashlib.sha256(array.tobytes()).hexdigest()[:8]}", array
        )

    def lazy_weight(
        self, value: str, part: str, make: Callable[[], NDArray[Any] | np.generic]
    ) -> str:
        """The name of a weight, which is made the first time that it is asked for."""
        name = self.name(value, part)
        if name not in self._weights:
            self._weights[name] = self.model.store(name, make())
        return name

    def add(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        """Adds a node, and returns `output`."""
        name = self.name(output, op_type)
        self._nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def add_node(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def finish(self) -> WorkingModel:
        """The model with the nodes added since the last call, less what it no longer needs."""
        proto = self.model.draft()
        added, self._nodes = self._nodes, []
        rebuild(proto, added, list(self._weights.values()))
        return self.model.with_proto(proto)


def rebuild(model: ModelProto, added: Sequence[NodeProto], weights: Sequence[TensorProto]) -> None:
    """Put nodes and weights into a model, in place, and drop what no output depends on."""
    bodies.place_nodes(model.graph, added)
    bodies.place_weights(model.graph, weights)
    if any(node.domain == CONTRIB_DOMAIN for node in flow.all_nodes(model.graph.node)):
        import_contrib_operators(model)


def import_contrib_operators(model: ModelProto) -> None:
    if all(opset.domain != CONTRIB_DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))


def sole_reader(model: WorkingModel, value: str, *op_types: str) -> NodeProto | None:
    """The node that alone uses `value`, if it is in the same body and one of these operators."""
    readers = [node for node, _ in model.graph.readers(value)]
    if len(readers) != 1 or value in model.graph.outputs:
        return None
    is_wanted = flow.operator_name(readers[0]) in op_types
    is_beside = model.scope_of.get(readers[0].output[0]) is model.scope_of[value]
    return readers[0] if is_wanted and is_beside else None
