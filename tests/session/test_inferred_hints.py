"""Bindings and scratchpads size undeclared outputs by inference."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
import routes
from graphs import node, tensor
from isolation import run_isolated
from ortkit.runtime import NativeBinding
from ortkit.shapes import graph


def stacked(shape=("n", 4)):
    """y is x twice over, a shape that the runtime cannot name."""
    concat = node("Concat", ["x", "x"], ["y"], axis=0)
    return graphs.model([concat], [tensor("x", shape)], [tensor("y", None)])


def rows(count):
    return {"x": np.full((count, 4), count, np.float32)}


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or real(*a, **k))
    return calls


@pytest.fixture
def allocations(monkeypatch):
    """The runs in which the runtime had to allocate an output."""
    return spy(monkeypatch, NativeBinding, "outputs")


@pytest.fixture
def inferences(monkeypatch):
    return spy(monkeypatch, graph, "infer")


@pytest.mark.parametrize("shape", [("n", 4), (None, None), None])
def test_one_inference_sizes_every_first_run(engine, provider, shape, allocations, inferences):
    session = engine.session(stacked(shape), provider=provider)
    pad = session.scratchpad()
    for count in range(1, 20):
        assert_array_equal(pad.run(rows(count))["y"], np.full((2 * count, 4), count))
    assert routes.bind(session, rows(30))["y"].shape == (60, 4)
    assert (len(allocations), len(inferences)) == (0, 1)


def test_inference_is_left_alone_where_it_adds_nothing(engine, inferences):
    routes.scratchpad(engine.session(graphs.double()), rows(2))
    engine.session(stacked()).bind(rows(2), out={"y": np.empty((4, 4), np.float32)}).run()
    assert not inferences
    pad = engine.session(graphs.nonzero()).scratchpad()
    for count in range(1, 5):
        assert pad.run({"x": np.ones(count, np.float32)})["y"].shape == (1, count)
    assert len(inferences) == 1


def with_rule(infer):
    return ortkit.Engine(operators=[ortkit.Operator("", "Concat", infer)]).session(stacked())


def test_without_a_formula_the_cost_is_bounded(allocations, inferences):
    session = with_rule(lambda ctx: ctx.set_output_shape(0, (2 * int(ctx.input_shape(0)[0]), 4)))
    pad = session.scratchpad()
    pad.run(rows(1))
    assert not allocations
    for count in range(600):
        assert len(pad.run(rows(count))["y"]) == 2 * count
    assert len(inferences) == 8
    assert len(session._model.inferred._predictions) <= 256


def test_inference_that_gives_nothing_is_not_tried_again(inferences):
    pad = with_rule(lambda ctx: None).scratchpad()
    for count in range(5):
        pad.run(rows(count))
    assert len(inferences) == 2  # with symbols, and with sizes


@pytest.mark.parametrize("route", [routes.bind, routes.scratchpad])
@pytest.mark.parametrize(
    "infer",
    [
        lambda ctx: 1 / 0,
        lambda ctx: ctx.set_output_shape(0, (3, 4)),
        lambda ctx: ctx.set_output_shape(0, (2**50, 4)),
        lambda ctx: ctx.set_output_shape(0, (ctx.input_shape(0)[0] - 9, 4)),
    ],
)
def test_a_wrong_or_failing_inference_fails_no_run(infer, route):
    assert_array_equal(route(with_rule(infer), rows(2))["y"], np.full((4, 4), 2))


def test_a_model_file_that_is_gone_fails_no_run(engine, tmp_path):
    path = graphs.save(stacked(), tmp_path / "model.onnx")
    session = engine.session(path)
    path.unlink()
    assert routes.scratchpad(session, rows(2))["y"].shape == (4, 4)


def test_a_session_that_needs_no_inference_imports_none(tmp_path):
    path = graphs.save(graphs.double(), tmp_path / "model.onnx")
    code = f"""
        def use(engine):
            for route in routes.ALL:
                route(engine.session({str(path)!r}), {{"x": np.ones((2, 4), np.float32)}})

        use(ortkit.Engine())
        assert "ortkit.shapes" not in sys.modules
        use(ortkit.Engine(operators=[ortkit.Operator("other", "Unused", print, kernel=print)]))
        assert not {{"onnx", "ortkit.shapes.graph", "ortkit.session.pieces"}} & sys.modules.keys()
    """
    run_isolated(code, "import sys, numpy as np, ortkit, routes\n")
