"""Models with something to profile, and a check that a trace follows the Trace Event format."""

import json

import numpy as np
from onnx import helper

import graphs
from graphs import node, tensor

X, Y = tensor("x", [3, 4, 4]), tensor("y", None)

KERNEL_PLUGIN = """
import itertools, os, signal, threading, time
import ortkit
from ortkit.plugin import hookimpl

calls = itertools.count(1)

def infer(ctx):
    ctx.set_output_shape(0, ctx.input_shape(0))

def kernel(inputs, outputs, attributes):
    outputs[0][...] = inputs[0]
    if next(calls) == {at}:
        {action}

@hookimpl
def ortkit_operators():
    return [ortkit.Operator("com.example", "Mine", infer, kernel=kernel)]
"""


def kernel_plugin(action="pass", at=0):
    """The source of an extension whose kernel does `action` at that call, counting from 1."""
    return KERNEL_PLUGIN.format(action=action, at=at)


def around_a_kernel():
    mine = node("Mine", ["a"], ["b"], name="mine", domain="com.example")
    nodes = [node("Abs", ["x"], ["a"]), mine, node("Abs", ["b"], ["y"])]
    return graphs.model(nodes, [X], [Y], domains=["com.example"])


def chain(*steps):
    """Each step is an operator type and a node's name. Node n gives the value "vn"."""
    values = ["x", *(f"v{number}" for number in range(1, len(steps))), "y"]
    nodes = [
        node(op_type, [values[index]], [values[index + 1]], name=name)
        for index, (op_type, name) in enumerate(steps)
    ]
    return graphs.model(nodes, [X], [Y])


def loop(nodes, source, target, steps="steps", name=""):
    """A Loop whose `nodes` lead from "<target>_in" to "<target>_out"."""
    go, again = f"{target}_go", f"{target}_again"
    body = helper.make_graph(
        [node("Identity", [go], [again]), *nodes],
        f"{target}_body",
        [
            tensor(f"{target}_step", [], np.int64),
            tensor(go, [], bool),
            tensor(f"{target}_in", None),
        ],
        [tensor(again, [], bool), tensor(f"{target}_out", None)],
    )
    return node("Loop", [steps, "", source], [target], name=name, body=body)


def looping(nodes, steps):
    return graphs.model(nodes, [X], [Y], {"steps": np.int64(steps)})


def slices(path):
    """A trace's complete events, which on each track must nest or follow one another."""
    events = json.loads(path.read_text("ascii"))["traceEvents"]
    assert {event["ph"] for event in events} <= {"M", "X"}
    named = {event["tid"] for event in events if event["name"] == "thread_name"}
    found = [event for event in events if event["ph"] == "X"]
    ends = {track: [] for track in named}
    for event in sorted(found, key=lambda event: (event["ts"], -event["dur"])):
        assert all(type(event[key]) is int and event[key] >= 0 for key in ("pid", "ts", "dur"))
        around = ends[event["tid"]]
        while around and around[-1] <= event["ts"]:
            around.pop()
        around.append(event["ts"] + event["dur"])
        assert around[-1] == min(around), event
    return found
