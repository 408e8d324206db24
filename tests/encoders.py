"""A small transformer encoder, written as PyTorch exports one, whose attention can be fused."""

import numpy as np

from graphs import model, node, tensor

VOCABULARY, POSITIONS, WIDTH, HEADS = 50, 64, 32, 4
LOWEST = float(np.finfo(np.float32).min)


def encoder(layers=({}, {}), *, seed=0, width=WIDTH, fill=LOWEST):
    """Token ids and a mask in, a vector for each token out.

    Each of `layers` holds keywords for `Encoder.attend`. `fill` is what padding adds to a score.
    """
    graph = Encoder(seed, width)
    hidden, mask = graph.embed(), graph.padding(fill)
    for layer in layers:
        attended = graph.dense(graph.attend(hidden, mask, **layer))
        hidden = graph.normalize(graph.add("Add", attended, hidden))
    graph.nodes.append(node("Identity", [hidden], ["hidden"]))
    inputs = [tensor(name, ["batch", "tokens"], np.int64) for name in ("ids", "attention_mask")]
    outputs = [tensor("hidden", ["batch", "tokens", width]), *graph.extra_outputs]
    return model(graph.nodes, inputs, outputs, graph.weights)


def tokens(batch=2, length=6):
    """Feeds for `encoder`, without padding."""
    ids = np.random.default_rng(length).integers(0, VOCABULARY, (batch, length), np.int64)
    return {"ids": ids, "attention_mask": np.ones_like(ids)}


def awkward_mask(length):
    """A row each: whole, padded right, padded left, with holes, all hidden, and not 0 or 1."""
    mask = np.ones((6, length), np.int64)
    mask[1, length // 2 + 1 :] = mask[2, : length // 2] = mask[3, 1::2] = mask[4] = 0
    mask[5, ::3] = 2
    return mask


class Encoder:
    """Collects nodes and weights. Each method returns the name of the value that it made."""

    def __init__(self, seed, width):
        self.nodes, self.weights, self.extra_outputs = [], {}, []
        self.width = width
        self.random = np.random.default_rng(seed)

    def add(self, op_type, *inputs, **attributes):
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, values, dtype=np.float32):
        name = f"weight_{len(self.weights)}"
        self.weights[name] = np.asarray(values, dtype)
        return name

    def ints(self, values):
        return self.constant(values, np.int64)

    def normal(self, *shape, spread=1.0):
        return self.constant(self.random.normal(0, spread, shape))

    def dense(self, value):
        weight = self.normal(self.width, self.width, spread=self.width**-0.5)
        return self.add("Add", self.normal(self.width), self.add("MatMul", value, weight))

    def normalize(self, value):
        gain, bias = self.constant(np.ones(self.width)), self.normal(self.width, spread=0.1)
        return self.add("LayerNormalization", value, gain, bias)

    def embed(self):
        length = self.add("Gather", self.add("Shape", "ids"), self.ints(1))
        self.positions = self.add("Range", self.ints(0), length, self.ints(1))
        words = self.add("Gather", self.normal(VOCABULARY, self.width), "ids")
        places = self.add("Gather", self.normal(POSITIONS, self.width), self.positions)
        return self.normalize(self.add("Add", words, places))

    def padding(self, fill):
        keep = self.add("Cast", self.add("Unsqueeze", "attention_mask", self.ints([1, 2])), to=1)
        return self.add("Mul", self.add("Sub", self.constant(1), keep), self.constant(fill))

    def causality(self):
        column = self.add("Unsqueeze", self.positions, self.ints([1]))
        is_later = self.add("Greater", self.positions, column)
        return self.add("Where", is_later, self.constant(-1e9), self.constant(0))

    def attend(self, hidden, mask, *, heads=HEADS, masking="add", temperature=1, axis=-1, **odd):
        """`odd` may give these flags.

        `memory` attends to other values, and `shown` makes the shares an output. `flat` joins the
        heads to the batch, and `sdpa` has the spelling of PyTorch's function of that name. With
        `one_row`, every row attends to the first.
        """
        size = self.width // heads
        stated = heads if heads == HEADS else -1  # exporters write either

        def split(value, order):
            by_head = self.add("Reshape", self.dense(value), self.ints([0, 0, stated, size]))
            return self.add("Transpose", by_head, perm=order)

        memory = self.add("Neg", hidden) if odd.get("memory") else hidden
        if odd.get("one_row"):
            memory = self.add("Gather", memory, self.ints([0]))
        query, key = split(hidden, [0, 2, 1, 3]), split(memory, [0, 2, 3, 1])
        if odd.get("sdpa"):
            root = self.add("Sqrt", self.constant([1 / temperature / size**0.5]))
            scores = self.add("MatMul", self.add("Mul", query, root), self.add("Mul", root, key))
        else:
            scores = self._product(query, key, heads if odd.get("flat") else 0)
            scores = self.add("Div", scores, self.constant(temperature * size**0.5))
        shares = self.add("Softmax", self._masked(scores, mask, masking), axis=axis)
        if odd.get("sdpa"):
            shares = self.add("Where", self.add("IsNaN", shares), self.constant(0), shares)
        if odd.get("shown"):
            self.extra_outputs.append(tensor(shares, ["batch", heads, "tokens", "tokens"]))
        mixed = self._product(shares, split(memory, [0, 2, 1, 3]), heads if odd.get("flat") else 0)
        mixed = self.add("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.add("Reshape", mixed, self.ints([0, 0, self.width]))

    def _product(self, left, right, heads):
        """With `heads`, those are joined to the batch meanwhile, as for PyTorch's bmm."""
        if not heads:
            return self.add("MatMul", left, right)
        batch = self.add("Shape", "ids", end=1)
        joined = self.ints([-1])

        def reshaped(value, *first):
            shape = self.add("Concat", *first, self.add("Shape", value, start=-2), axis=0)
            return self.add("Reshape", value, shape)

        flat = self.add("MatMul", reshaped(left, joined), reshaped(right, joined))
        return reshaped(flat, batch, self.ints([heads]))

    def _masked(self, scores, mask, masking):
        if masking == "none":
            return scores
        if masking == "scaled":
            return self.add("Mul", self.add("Add", scores, mask), self.constant(0.5))
        if masking in ("replace", "fill"):
            is_padding = self.add("Less", mask, self.constant(0))
            return self.add(
                "Where", is_padding, self.constant(-3 if masking == "replace" else LOWEST), scores
            )
        if masking == "add, then fill":
            is_later = self.add("Less", self.causality(), self.constant(0))
            return self.add("Where", is_later, self.constant(LOWEST), self.add("Add", scores, mask))
        if masking == "causal":
            scores = self.add("Add", self.causality(), scores)
        return self.add("Add", scores, mask)
