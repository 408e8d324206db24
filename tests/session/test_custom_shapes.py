"""What a load and a state find out about a graph goes through custom operators too."""

import numpy as np

import decoders
import operators
import ortkit
from graphs import node, tensor
from operators import custom
from ortkit.analysis.replay import why_needs_64_bits
from ortkit.lazy_model import Model
from ortkit.model.source import locate
from ortkit.session.loading import guarded_source
from ortkit.session.plan import plan_load
from ortkit.shapes import Operators


def known():
    return Operators([operators.MIX])


def test_a_known_size_needs_no_guard(cpu):
    nodes = [custom("Mix", ["x"], ["a"]), node("LSTM", ["a", "w", "r"], ["y"], hidden_size=1)]
    weights = decoders.weights(w=(1, 4, 4), r=(1, 4, 1))
    source = locate(operators.model(nodes, [tensor("x", [2, 1, 4])], None, weights))
    for model, is_guarded in [(Model(source), True), (Model(source, known), False)]:
        plan = plan_load(model, cpu, ortkit.Options(), strict=True)
        assert (guarded_source(plan) is not source) == is_guarded


def test_a_product_of_its_int64_results_may_be_large():
    nodes = [node("ArgMax", ["x"], ["i"]), custom("Mix", ["i"], ["a"])]
    nodes += [node("Mul", ["a", "a"], ["square"]), node("Cast", ["square"], ["y"], to=1)]
    source = locate(operators.model(nodes))
    assert "all 64 bits" in why_needs_64_bits(Model(source).graph, known())


def test_a_free_size_of_state_follows_from_what_reads_it():
    nodes = [custom("Mix", ["h"], ["a"]), node("MatMul", ["a", "w"], ["b"])]
    nodes += [node("Add", ["b", "x"], ["next"]), node("Neg", ["next"], ["y"])]
    inputs = [tensor("x", [1, 4]), tensor("h", [1, "size"])]
    outputs = [tensor("y", [1, 4]), tensor("next", [1, None])]
    proto = operators.model(nodes, inputs, outputs, {"w": np.eye(4, dtype=np.float32)})
    session = ortkit.Engine(operators=[operators.MIX]).session(proto, provider="cpu")
    state, x = session.stateful({"next": "h"}), np.ones((1, 4), np.float32)
    assert [state.run({"x": x})["y"][0, 0] for _ in range(2)] == [-1, -2]
