"""The model behind `ortkit bench --demo`: a small transformer encoder with seeded weights."""

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortkit.model.source import ModelSource

_VOCABULARY, _POSITIONS, _WIDTH, _HEADS, _LAYERS = 1000, 32, 32, 2, 2
_OPSET, _IR_VERSION = 17, 8  # pinned: onnx's defaults are too new for some runtimes


def demo_model() -> ModelSource:
    """The same bytes every time: token ids and a mask in, one vector for each token out."""
    graph = _Graph()
    hidden = _embed(graph, "input_ids")
    bias = _mask_bias(graph, "attention_mask")
    for _ in range(_LAYERS):
        hidden = graph.normalize(graph.add("Add", hidden, _attend(graph, hidden, bias)))
        hidden = graph.normalize(graph.add("Add", hidden, _feed_forward(graph, hidden)))
    graph.nodes[-1].output[0] = "last_hidden_state"

    tokens = ["batch_size", "sequence_length"]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, tokens)
        for name in ("input_ids", "attention_mask")
    ]
    output = helper.make_tensor_value_info(
        "last_hidden_state", TensorProto.FLOAT, [*tokens, _WIDTH]
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "demo", inputs, [output], graph.weights),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return ModelSource("<demo>", data=model.SerializeToString())


class _Graph:
    """Collects nodes and weights. Each method returns the name of the value that it made."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        # Unlike Generator's, RandomState's stream is the same in every numpy release.
        self._random = np.random.RandomState(0)

    def add(self, op_type: str, *inputs: str, **attributes: int | list[int]) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        node = helper.make_node(op_type, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return name

    def floats(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.float32))

    def ints(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.int64))

    def table(self, rows: int, scale: float) -> str:
        return self.floats(self._random.normal(0, scale, (rows, _WIDTH)))

    def dense(self, value: str, rows: int = _WIDTH, columns: int = _WIDTH) -> str:
        weight = self.floats(self._random.normal(0, rows**-0.5, (rows, columns)))
        return self.add("MatMul", value, weight)

    def normalize(self, value: str) -> str:
        return self.add("LayerNormalization", value, self.floats(np.ones(_WIDTH)))

    def _constant(self, values: ArrayLike) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def _embed(graph: _Graph, ids: str) -> str:
    length = graph.add("Gather", graph.add("Shape", ids), graph.ints(1))
    positions = graph.add("Range", graph.ints(0), length, graph.ints(1))
    words = graph.add("Gather", graph.table(_VOCABULARY, 1.0), ids)
    places = graph.add("Gather", graph.table(_POSITIONS, 0.1), positions)
    return graph.normalize(graph.add("Add", words, places))


def _mask_bias(graph: _Graph, mask: str) -> str:
    """0 where a token may be attended to, and very negative where it is padding."""
    keep = graph.add("Cast", mask, to=TensorProto.FLOAT)
    bias = graph.add("Mul", graph.add("Sub", keep, graph.floats(1)), graph.floats(10_000))
    return graph.add("Unsqueeze", bias, graph.ints([1, 2]))


def _attend(graph: _Graph, hidden: str, bias: str) -> str:
    def heads(order: list[int]) -> str:
        split = graph.ints([0, 0, _HEADS, _WIDTH // _HEADS])
        return graph.add("Transpose", graph.add("Reshape", graph.dense(hidden), split), perm=order)

    scores = graph.add("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    scores = graph.add("Mul", scores, graph.floats((_WIDTH // _HEADS) ** -0.5))
    shares = graph.add("Softmax", graph.add("Add", scores, bias))
    mixed = graph.add("MatMul", shares, heads([0, 2, 1, 3]))
    mixed = graph.add("Transpose", mixed, perm=[0, 2, 1, 3])
    return graph.dense(graph.add("Reshape", mixed, graph.ints([0, 0, _WIDTH])))


def _feed_forward(graph: _Graph, hidden: str) -> str:
    wide = graph.add("Relu", graph.dense(hidden, _WIDTH, 4 * _WIDTH))
    return graph.dense(wide, 4 * _WIDTH, _WIDTH)
