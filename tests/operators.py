"""Custom operators for tests, and models that use them."""

import numpy as np

import graphs
import ortkit

DOMAIN = "com.example"


def custom(op_type, inputs, outputs, **attributes):
    return graphs.node(op_type, inputs, outputs, domain=DOMAIN, **attributes)


def model(nodes, inputs=None, outputs=None, weights=None):
    """By default, from x of shape [n, 4] to y of a shape left open."""
    inputs = [graphs.tensor("x", ["n", 4])] if inputs is None else inputs
    outputs = outputs or [graphs.tensor("y", None)]
    return graphs.model(nodes, inputs, outputs, weights, domains=[DOMAIN])


def same_shape(ctx):
    ctx.set_output_shape(0, ctx.input_shape(0))


def operator(kernel, infer=same_shape, op_type="Mine", **fields):
    return ortkit.Operator(DOMAIN, op_type, infer, kernel=kernel, **fields)


def _infer_repeat(ctx):
    rows, columns = ctx.input_shape(0)
    ctx.set_output_shape(0, (rows, columns * ctx.attribute("times")))


def _repeat(inputs, outputs, attributes):
    outputs[0][...] = np.tile(inputs[0], (1, attributes["times"]))


def _infer_mix(ctx):
    for index in filter(ctx.is_output_valid, range(ctx.output_count)):
        ctx.set_output_shape(index, ctx.input_shape(0))


def _mix(inputs, outputs, attributes):
    """The sum of the inputs that are there, plus the output's index."""
    total = sum(each for each in inputs if each is not None)
    for index, output in enumerate(outputs):
        if output is not None:
            output[...] = total + index


REPEAT = operator(_repeat, _infer_repeat, "Repeat", defaults={"times": 2})
MIX = operator(_mix, _infer_mix, "Mix")


def sandwich():
    """y = -tile(relu(x), 3)."""
    repeat = custom("Repeat", ["a"], ["b"], times=3)
    return model([graphs.node("Relu", ["x"], ["a"]), repeat, graphs.node("Neg", ["b"], ["y"])])
