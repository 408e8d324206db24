"""What Predictor does with a batch, and what `put` refuses. None of this starts Ray."""

import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import graphs
import ortkit
from graphs import node, tensor
from isolation import run_isolated
from ortkit.ray import Predictor, put

X = np.arange(12, dtype=np.float32).reshape(3, 4)
IDS = np.arange(3)


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


def cells(*values):
    return np.fromiter(values, object)


def mean_and_copy():
    """The mean would change if rows were padded."""
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[1], keepdims=0),
        node("Identity", ["x"], ["copy"]),
        node("ReduceSum", ["x"], ["total"], keepdims=0),
    ]
    outputs = [tensor("mean", ["n"]), tensor("copy", ["n", "length"]), tensor("total", [])]
    return graphs.model(nodes, [tensor("x", ["n", "length"])], outputs)


@pytest.mark.parametrize(
    ("keep", "columns"), [(None, ["id", "y"]), ("x", ["x", "y"]), ((), ["y"])], ids=str
)
def test_outputs_join_the_kept_columns(keep, columns):
    batch = Predictor(graphs.double(), keep=keep)({"id": IDS, "x": X})
    assert list(batch) == columns
    np.testing.assert_array_equal(batch["y"], 2 * X)


def test_keywords_override_the_options():
    predictor = Predictor(graphs.double(), ortkit.Options(mem_arena=False), intra_threads=3)
    options = predictor.session.options
    assert (options.mem_arena, options.intra_threads) == (False, 3)


def test_rows_of_several_lengths_get_their_own_answers_in_order():
    rows = cells(np.float32([1, 3]), np.float32([5]), np.float32([2, 6]))
    batch = Predictor(mean_and_copy(), outputs=["mean", "copy"])({"x": rows})
    assert (batch["mean"].dtype, batch["mean"].tolist()) == (np.float32, [2, 5, 4])
    assert [row.tolist() for row in batch["copy"]] == [[1, 3], [5], [2, 6]]


def parsed(body, rows="n", output="float[n, 4]"):
    return onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]> '
        f"g (float[{rows}, 4] x) => ({output} y) {{ {body} }}"
    )


CENTRED = "m = ReduceMean<axes = [0]>(x)  y = Sub(x, m)"
QUANTISED = "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)"


@pytest.mark.parametrize("body", [CENTRED, QUANTISED, "y = Softmax<axis = 0>(x)"])
@pytest.mark.parametrize("rows", ["n", 2])
@pytest.mark.parametrize("column", [X, cells(*X)], ids=["dense", "lists"])
def test_rows_that_affect_each_other_get_their_solo_answers(engine, body, rows, column):
    with pytest.warns(RuntimeWarning, match="one at a time.*its .* the rows"):
        predictor = Predictor(parsed(body, rows, f"float[{rows}, 4]"), provider="cpu")
    alone = engine.session(parsed(body), provider="cpu")
    copies = 1 if rows == "n" else rows
    expected = [alone.run({"x": np.stack([row] * copies)})["y"][0] for row in X]
    np.testing.assert_array_equal(np.stack(predictor({"x": column})["y"]), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "batching", "runs"),
    [
        (parsed("y = Neg(x)"), None, [3]),
        (parsed("y = Neg(x)", 2, "float[2, 4]"), None, [2, 2]),
        (parsed("y = Neg(x)", 1, "float[1, 4]"), None, [1, 1, 1]),
        (parsed("m = ReduceMin(x)  n = Neg(x)  y = Add(n, m)"), ortkit.Batching(verify=False), [3]),
    ],
    ids=["free", "fixed", "one", "trusted"],
)
def test_independent_rows_share_runs(monkeypatch, model, batching, runs):
    seen, run = [], ortkit.Session.run
    monkeypatch.setattr(
        ortkit.Session,
        "run",
        lambda s, feeds, *a: seen.append(len(feeds["x"])) or run(s, feeds, *a),
    )
    np.testing.assert_array_equal(Predictor(model, batching=batching)({"x": X})["y"], -X)
    assert seen == runs


def test_rows_that_run_alone_may_give_outputs_of_different_shapes():
    body = "b = Cast<to = 9>(x)  i = NonZero(b)  y = ReduceMax<axes = [0]>(i)"
    with pytest.warns(RuntimeWarning, match="one at a time"):
        predictor = Predictor(parsed(body, output="int64[1, found]"))
    assert [row.tolist() for row in predictor({"x": X[:2]})["y"]] == [[1, 2, 3], [0, 1, 2, 3]]


def test_lists_of_lists_are_one_tensor_unless_they_are_uneven():
    predictor = Predictor(graphs.double(("n", 2, 4)))
    batch = predictor({"x": cells(cells(X[0], X[1]), cells(X[1], X[2]))})
    np.testing.assert_array_equal(batch["y"], 2 * np.stack([X[:2], X[1:]]))
    with pytest.raises(ortkit.InputError, match="several lengths"):
        predictor({"x": cells(cells(X[0], X[1, :2]))})


def test_text_goes_in_and_out():
    flat = Predictor(graphs.unary("Identity", ["n"], str))
    assert flat({"x": cells("a", "bc")})["y"].tolist() == ["a", "bc"]
    nested = Predictor(graphs.unary("Identity", ["n", 2], str))
    assert nested({"x": cells(cells("a", "bc"))})["y"].tolist() == [["a", "bc"]]


def test_a_classifiers_maps_are_a_column():
    scores = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    model = graphs.model(
        [node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_strings=list("abcd"))],
        [tensor("x", ["n", 4])],
        [helper.make_value_info("y", helper.make_sequence_type_proto(scores))],
        domains=["ai.onnx.ml"],
    )
    for column in (X, cells(*X)):
        assert [row["b"] for row in Predictor(model)({"x": column})["y"]] == [1, 5, 9]


@pytest.mark.parametrize(
    ("batch", "keep", "message"),
    [
        ({"X": X}, None, "no column for the input 'x'. Did you mean 'X'"),
        ({"x": X, "id": IDS}, ["ids"], "no column for 'ids' in keep. Did you mean 'id'"),
        ({"x": X, "y": IDS}, None, "'y' would replace the column"),
        ({"x": X.astype(np.float64)}, None, "must be float32"),
        ({"x": cells(X[0], None)}, None, "'x' has a null"),
        ([X], None, 'batch_format="numpy"'),
    ],
)
def test_a_bad_batch_names_the_fix(batch, keep, message):
    with pytest.raises(ortkit.InputError, match=message):
        Predictor(graphs.double(), keep=keep)(batch)


def test_an_output_that_is_unknown_or_has_no_rows_is_refused():
    with pytest.raises(ortkit.InputError, match="Did you mean 'mean'"):
        Predictor(mean_and_copy(), outputs=["means"])
    with pytest.warns(RuntimeWarning, match="one at a time"):
        predictor = Predictor(mean_and_copy())
    with pytest.raises(ortkit.RunError, match=r"'total' has shape \[\].*outputs"):
        predictor({"x": X})


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gone.bin", "missing"),
        ("../beside.bin", "outside its own folder"),
        ("{root}/beside.bin", "outside its own folder"),
    ],
)
def test_put_sends_only_weights_from_the_models_folder(tmp_path, location, message):
    (tmp_path / "beside.bin").write_bytes(bytes(4))
    model = graphs.double()
    [weight] = model.graph.initializer
    onnx.external_data_helper.set_external_data(weight, location.format(root=tmp_path))
    with pytest.raises(ortkit.ModelError, match=message):
        put(graphs.save(model, tmp_path / "folder" / "model.onnx"))


def test_put_says_how_to_install_ray():
    with pytest.raises(ortkit.OrtkitError, match=r"ortkit\[ray\]"):
        put(graphs.double())


def test_a_predictor_outside_an_actor_does_not_import_ray():
    run_isolated("""
        import ortkit.ray
        ortkit.ray.Predictor(graphs.double())
        assert "ray" not in sys.modules
    """)
