from collections import defaultdict

import onnx
import pytest

from ortkit.optimize import Speedup, layer_times, speed
from ortkit.optimize.search import PassSearch, Setup
from ortkit.rewrite.passes import float16

COSTS = {"MatMul": 10, "Softmax": 5, "MatMulIntegerToFloat": 1}


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """Counts operators in place of timing them, since a test must not depend on the clock."""
    costs, graphs, really_open = COSTS | {"float16": 1}, {}, Setup.open
    really_start = PassSearch.__init__

    def cost(graph):
        is_half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in graph.initializer)
        total = sum(costs.get(node.op_type, 0) for node in graph.node)
        return total * (costs["float16"] if is_half else 1)

    def open_and_note(setup, model):
        session = really_open(setup, model)
        graphs[session] = model.proto.graph
        return session

    def measure(before, after, requests, seconds, **_):
        old, new = cost(graphs[before]), cost(graphs[after])
        return Speedup(old / new, old / new * 0.99, old / new * 1.01, old, new)

    def note_original(search, setup, model):
        graphs[setup.original] = model.proto.graph
        really_start(search, setup, model)

    monkeypatch.setattr(float16, "_IS_X86", False)  # these costs are those of any processor
    monkeypatch.setattr(Setup, "open", open_and_note)
    monkeypatch.setattr(speed, "measure", measure)
    monkeypatch.setattr(layer_times, "measure", lambda *_: defaultdict(float))
    monkeypatch.setattr(PassSearch, "__init__", note_original)
    return costs
