import numpy as np
import pytest

import graphs
import ortkit
import routes
from graphs import node, tensor

X = np.ones((2, 4), np.float32)

pytestmark = pytest.mark.parametrize("route", routes.ALL)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"X": X}, r"no input 'X'\. Did you mean 'x'\?"),
        ({"x": X, "mask": X}, "no input 'mask'"),
        ({}, r"Input 'x' is missing\. It must be float32 \[n, 4\]"),
        ([X], "Feeds are a dict"),
        ({"x": X.astype(np.float64)}, "Input 'x' must be float32, not float64"),
        ({"x": X.astype(np.int32)}, "Input 'x' must be float32, not int32"),
        ({"x": X.astype(np.complex64)}, "Input 'x'.*no tensors of complex64"),
        ({"x": X.astype(str)}, "Input 'x' must be float32, not string"),
        ({"x": X[0]}, r"Input 'x' must have shape \[n, 4\], not \[4\]: rank 1 where 2"),
        ({"x": X.T.copy()}, r"Input 'x' .* not \[4, 2\]: dim 1 is 2 where 4"),
        ({"x": X.tolist()}, "Input 'x' must be"),
        ({"x": None}, "Input 'x' must be"),
        ({"x": np.ma.masked_equal(X, 1)}, "Input 'x'.*mask"),
    ],
)
def test_the_error_names_the_input_and_both_sides(engine, route, feeds, message):
    session = engine.session(graphs.double())
    with pytest.raises(ortkit.InputError, match=message):
        route(session, feeds)
    assert route(session, {"x": X})["y"].sum() == 16


def test_a_declared_scalar_takes_no_vector_but_an_unknown_rank_does(engine, route):
    with pytest.raises(ortkit.InputError, match="rank 2 where 0"):
        route(engine.session(graphs.double(())), {"x": X})
    assert route(engine.session(graphs.double(None)), {"x": X})["y"].shape == X.shape


def test_a_named_dim_with_two_sizes_explains_the_failure(engine, route):
    a, b, y = (tensor(name, ["n"]) for name in "aby")
    session = engine.session(graphs.model([node("Add", ["a", "b"], ["y"])], [a, b], [y]))
    with pytest.raises(ortkit.InputError, match=r"'b'.* its 'n' is 3, but input 'a' makes it 4"):
        route(session, {"a": X[0], "b": X[0, :3]})


def test_a_failing_node_is_a_run_error_and_prints_nothing(engine, route, capfd):
    model = graphs.lookup()
    model.graph.node.insert(0, node("Abs", ["x"], ["index"]))
    model.graph.node[1].input[1] = "index"
    session = engine.session(model)
    with pytest.raises(ortkit.RunError, match=r"failed while running Gather node.*idx=9"):
        route(session, {"x": np.int64([-9])})
    assert capfd.readouterr() == ("", "")
    assert route(session, {"x": np.int64([2])})["y"] == 7


def test_a_closed_tensor_is_refused_by_name(engine, cpu, route):
    x = cpu.from_host(X)
    x.close()
    with pytest.raises(ortkit.ClosedError, match="Input 'x'"):
        route(engine.session(graphs.double()), {"x": x})
