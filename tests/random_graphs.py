"""Seeded random graphs over symbolic inputs, grown a node at a time so that they run."""

import random

import numpy as np
from onnx import ValueInfoProto, helper

import graphs
from real_shapes import observer

NAMES = ("a", "b", "c")
HUGE = 2**63 - 1
MOST_ITEMS = 5000


class RandomGraph:
    """`sizes` are those at which it was grown, and so is sure to run."""

    def __init__(self, seed, steps=8):
        self.random = random.Random(seed)
        self.opset = self.pick(13, 17, 18, 19, 21)
        self.sizes = {name: self.pick(1, 2, 3, 4, 6) for name in NAMES}
        self.inputs = {
            f"x{index}": [self.pick(*NAMES, *NAMES, 1, 2, 4) for _ in range(self.pick(1, 2, 3, 3))]
            for index in range(3)
        }
        self.nodes, self.weights = [], {}
        self.shapes = {name: self.feeds(self.sizes)[name].shape for name in self.inputs}
        for _ in range(steps):
            self._grow()

    def model(self):
        inputs = [graphs.tensor(name, shape) for name, shape in self.inputs.items()]
        inputs.append(graphs.tensor("n", [1], np.int64))
        outputs = [ValueInfoProto(name=node.output[0]) for node in self.nodes[-1:]]
        return graphs.model(self.nodes, inputs, outputs, self.weights, opset=self.opset)

    def feeds(self, sizes, n=1):
        generator = np.random.default_rng(n + 10)
        feeds = {
            name: generator.integers(0, 2, [sizes.get(dim, dim) for dim in shape]).astype("f")
            for name, shape in self.inputs.items()
        }
        return {**feeds, "n": np.int64([n])}

    def pick(self, *choices):
        return self.random.choice(choices)

    def _grow(self):
        count = len(self.nodes)
        x = self.pick(*self.shapes, *list(self.shapes)[-2:] * 3)
        result = self.pick(*STEPS)(self, x, len(self.shapes[x]))
        try:
            shape = observer(self.model())(self.feeds(self.sizes))[result].shape
        except Exception:  # the runtime has an exception class for each kind of refusal
            shape = ()
        if shape and np.prod(shape) <= MOST_ITEMS:
            self.shapes[result] = shape
        else:
            del self.nodes[count:]

    def add(self, op_type, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        results = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(graphs.node(op_type, names, results, **attributes))
        return results[0]

    def _constant(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = value if isinstance(value, np.ndarray) else np.int64(value)
        return name

    def other(self):
        return self.pick(*self.shapes)

    def axis(self, rank):
        return self.random.randrange(-rank, rank)

    def number(self, *constants, depth=2):
        """A one-item tensor: a constant, a dim, arithmetic on those, or a run-time argument."""
        chance = self.random.random()
        if chance < 0.35:
            return self._constant([self.pick(*constants or range(-2, 5))])
        if chance < 0.40:
            return "n"
        if chance < 0.70 or not depth:
            x = self.other()
            return self.add("Gather", self.add("Shape", x), [self.axis(len(self.shapes[x]))])
        op_type = self.pick("Add", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Where", "Neg", "Abs")
        left, right = self.number(depth=depth - 1), self.number(depth=depth - 1)
        if op_type == "Where":
            flag = self.add(self.pick("Equal", "Less", "GreaterOrEqual"), left, right)
            return self.add("Where", flag, left, self.number(depth=0))
        if op_type in ("Neg", "Abs"):
            return self.add(op_type, left)
        return self.add(
            op_type, left, [self.pick(2, 3, -2)] if op_type in ("Div", "Mod") else right
        )

    def numbers(self, count, *constants):
        return self.add("Concat", *(self.number(*constants) for _ in range(count)), axis=0)


def broadcast(g, x, rank):
    return g.add(g.pick("Add", "Max", "Mul"), x, g.other())


def matmul(g, x, rank):
    return g.add("MatMul", x, g.pick(g.other(), g.add("Transpose", x)))


def cut(g, x, rank):
    bounds = (*range(-5, 6), HUGE, -HUGE, 2**31 - 1)
    step = g.pick(1, 1, 1, 2, 3, -1, -2)
    return g.add("Slice", x, g.number(*bounds), g.number(*bounds), [g.axis(rank)], [step])


def reshape(g, x, rank):
    dims = [g.add("Gather", g.add("Shape", x), [axis]) for axis in range(rank)]
    g.random.shuffle(dims)
    dims[g.axis(rank)] = g.pick([-1], [-1], [0], g.number())
    target = g.add("Concat", *dims, *g.pick([], [[1]], [[2]], [[-1]]), axis=0)
    return g.add("Reshape", x, target, allowzero=g.pick(0, 0, 1) if g.opset > 13 else None)


def rearrange(g, x, rank):
    op_type = g.pick("Flatten", "Squeeze", "Unsqueeze", "Concat", "ReduceSum")
    if op_type in ("Flatten", "Concat"):
        return g.add(op_type, x, *[g.pick(x, g.other())][: op_type == "Concat"], axis=g.axis(rank))
    axis = g.random.randrange(rank) if op_type == "ReduceSum" else g.axis(rank)
    return g.add(op_type, x, *g.pick([[axis]], [[axis]], ["n"], []))


def split(g, x, rank):
    count = g.pick(2, 3)
    return g.add(
        "Split", x, outputs=count, axis=g.axis(rank), num_outputs=count if g.opset >= 18 else None
    )


def enlarge(g, x, rank):
    op_type = g.pick("Expand", "Tile", "Pad")
    return g.add(op_type, x, g.numbers(2 * rank if op_type == "Pad" else rank, 0, 1, 1, 2))


def generate(g, x, rank):
    if g.pick(True, False):
        return g.add("ConstantOfShape", g.numbers(g.pick(1, 2, 3), 0, 1, 3))
    start, limit = (g.add("Squeeze", g.number()) for _ in range(2))
    return g.add("Cast", g.add("Range", start, limit, g.pick(1, 2, -1, -3)), to=1)


def select(g, x, rank):
    if g.pick(True, False):
        table = g.add("Pad", g.add("Flatten", x), [0, 0, 1, 1])  # 1.24 crashes on an empty one
        return g.add("TopK", table, g.number(1, 2), outputs=2, axis=g.axis(2))
    return g.add("Cast", g.add("NonZero", x), to=1)


def window(g, x, rank):
    line = g.add("Unsqueeze", g.add("Flatten", x, axis=g.pick(0, 1)), [1])
    kernel, op_type = g.pick(1, 2, 3, 5), g.pick("Conv", "ConvTranspose", "MaxPool", "AveragePool")
    pads = {"pads": [g.random.randrange(kernel) for _ in range(2)]}
    attributes = g.pick(pads, pads, {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")})
    attributes |= {"strides": [g.pick(1, 2, 3)], "dilations": g.pick(None, None, [2])}
    line = g.add("Pad", line, [0, 0, 0, 0, 0, 1])  # only the batch may be empty
    if op_type.startswith("Conv"):
        return g.add(op_type, line, np.ones([1, 1, kernel], "f"), **attributes)
    return g.add(op_type, line, kernel_shape=[kernel], ceil_mode=g.pick(0, 1), **attributes)


def resize(g, x, rank):
    table = g.add("Flatten", x)  # the runtime aborts if a run gives Resize an unexpected rank
    scales = np.float32([g.pick(1, 2, 0.5, 0.7, 1.5) for _ in range(2)])
    return g.add("Resize", table, "", *g.pick([scales], ["", g.numbers(2, 1, 3)]))


def branch(g, x, rank):
    def body(source):
        name = f"branch{g.random.getrandbits(32)}"
        nodes = [graphs.node("Neg", [source], [name])]
        return helper.make_graph(nodes, name, [], [graphs.tensor(name, None)])

    flag = g.add("Less", g.number(), g.number())
    return g.add("If", flag, then_branch=body(x), else_branch=body(g.other()))


def loop(g, x, rank):
    go, before, after, seen = (f"{name}{len(g.nodes)}" for name in ("go", "old", "new", "seen"))
    step = g.pick(
        graphs.node("Concat", [before, x], [after], axis=g.axis(rank)),
        graphs.node("Transpose", [before], [after]),
        graphs.node("Add", [before, g.other()], [after]),
    )
    inputs = [graphs.tensor(f"{go}_count", [], np.int64), graphs.tensor(go, [], bool)]
    body = helper.make_graph(
        [step, graphs.node("Neg", [g.pick(x, before)], [seen])],
        "body",
        [*inputs, graphs.tensor(before, None)],
        [inputs[1], graphs.tensor(after, None), graphs.tensor(seen, g.pick(None, [None] * rank))],
    )
    count = g.add("Min", g.number(0, 1, 2, 3), [3])
    return g.add("Loop", count, np.array(True), x, outputs=2, body=body)


STEPS = (broadcast, broadcast, matmul, cut, cut, reshape, reshape, rearrange, rearrange, split)
STEPS += (enlarge, generate, select, window, resize, branch, loop)
