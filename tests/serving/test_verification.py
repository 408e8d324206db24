"""Models whose answers merging would change: callers get solo results, and a warning."""

import re
import warnings

import numpy as np
import pytest

import graphs
import ortkit
from graphs import model, node, tensor
from ortkit import Batching
from pools import assert_as_if_alone, clear_every_graph, largest_batch, together

PADDED = Batching(pad={"length": 0})
ROWS, SEQUENCES = ["n", 4], ["n", "length"]
CONSTANTS = {
    "zero": [0],
    "one": [1],
    "back": [-1],
    "least": [-(2**62)],
    "ten": [10],
    "row": [1, 4],
    "fifty": np.float32(50),
    "nought": np.float32(0),
    "window": np.ones((1, 1, 3), np.float32),
}
rng = np.random.default_rng(0)

COLUMN_SUMS = node("Einsum", ["x"], ["sums"], equation="ij->j")
PLUS_COLUMN_SUMS = [COLUMN_SUMS, node("Add", ["x", "sums"], ["y"])]
TIMES_SHAPE = [node("Cast", ["size"], ["by"], to=1), node("Mul", ["x", "by"], ["y"])]


def build(nodes, shape=ROWS, declared=None):
    used = {name: value for name, value in CONSTANTS.items() if any(name in n.input for n in nodes)}
    return model(nodes, [tensor("x", shape)], [tensor("y", declared)], used)


def rows(count):
    return [{"x": row} for row in rng.standard_normal((count, 1, 4), np.float32)]


def sequences(lengths):
    return [{"x": rng.uniform(1, 2, (1, length)).astype(np.float32)} for length in lengths]


@pytest.fixture
def misjudged(monkeypatch):
    """Every graph is cleared, so that only the comparison with solo runs is left."""
    clear_every_graph(monkeypatch)


def assert_caught(pool, requests, reason, outputs=None):
    with pytest.warns(RuntimeWarning, match=f"for now.*{reason}"):
        assert_as_if_alone(pool, requests, outputs)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            assert_as_if_alone(pool, requests, outputs)
    assert re.search(reason, pool.stats().solo_reason)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (PLUS_COLUMN_SUMS, "changes by"),
        ([node("Slice", ["x", "back", "least", "zero", "back"], ["y"])], "changes by"),
        ([node("Trilu", ["x"], ["y"])], "changes by"),
        ([node("Shape", ["x"], ["size"], end=1), *TIMES_SHAPE], "changes by"),
        ([node("Concat", ["x", "x"], ["y"], axis=0)], "cannot be split"),
        ([node("NonZero", ["x"], ["at"]), node("Cast", ["at"], ["y"], to=1)], "cannot be split"),
        ([node("Reshape", ["x", "row"], ["r"]), node("Add", ["x", "r"], ["y"])], "fail when"),
    ],
)
@pytest.mark.usefixtures("misjudged")
def test_coupling_that_the_graph_check_misses(engine, nodes, reason):
    assert_caught(engine.pool(build(nodes), batching=Batching()), rows(24), reason)


def test_coupling_that_the_graph_shows(engine):
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "offset"]),
        node("DequantizeLinear", ["q", "scale", "offset"], ["y"]),
    ]
    with pytest.warns(RuntimeWarning, match="one at a time: its DynamicQuantizeLinear") as caught:
        pool = engine.pool(build(nodes), batching=Batching())
    assert [warning.filename for warning in caught] == [__file__]
    assert_as_if_alone(pool, rows(16))
    assert largest_batch(pool) == 1


def test_only_requests_for_a_coupled_output_run_alone(engine):
    nodes = [node("Neg", ["x"], ["y"]), node("ReduceSum", ["x"], ["total"], keepdims=0)]
    proto = model(nodes, [tensor("x", ROWS)], [tensor("y", ROWS), tensor("total", [])])
    with pytest.warns(RuntimeWarning, match="Requests for 'total'"):
        pool = engine.pool(proto, batching=Batching())
    assert_as_if_alone(pool, rows(16), [None, ["y"]] * 8)
    assert pool.stats().batch_sizes[8] == 1


def test_dropout_in_training_mode_is_random(engine):
    weights = {"half": np.float32(0.5), "training": np.True_}
    dropout = node("Dropout", ["x", "half", "training"], ["y"])
    proto = model([dropout], [tensor("x", ROWS)], [tensor("y", ROWS)], weights)
    with pytest.warns(RuntimeWarning, match="draws random numbers"):
        pool = engine.pool(proto, batching=Batching())
    together(pool, rows(16))
    assert largest_batch(pool) == 1


@pytest.mark.usefixtures("misjudged")
def test_identical_rows_are_no_evidence(engine):
    first = node("Slice", ["x", "zero", "one"], ["first"])
    pool = engine.pool(build([first, node("Max", ["x", "first"], ["y"])]), batching=Batching())
    for feeds in rows(30):
        assert_as_if_alone(pool, [feeds, {"x": feeds["x"].repeat(2, 0)}] * 2)
    assert pool.stats().verified == 120
    assert_caught(pool, rows(8), "changes by")


@pytest.mark.parametrize(
    ("nodes", "spoiler"),
    [
        ([node("Relu", ["over"], ["spill"])], 1000),
        ([node("Mul", ["over", "nought"], ["spill"])], np.nan),
    ],
)
@pytest.mark.usefixtures("misjudged")
def test_coupling_that_only_unfamiliar_values_bring_out(engine, nodes, spoiler):
    over = node("Sub", ["sums", "fifty"], ["over"])
    proto = build([COLUMN_SUMS, over, *nodes, node("Add", ["x", "spill"], ["y"])])
    pool, requests = engine.pool(proto, batching=Batching()), rows(8)
    assert_as_if_alone(pool, rows(200))
    requests[3]["x"][0, 0] = spoiler
    assert_caught(pool, requests, "changes")


@pytest.mark.usefixtures("misjudged")
def test_coupling_that_a_shared_input_switches_on(engine):
    nodes = [COLUMN_SUMS, node("Where", ["mix", "sums", "x"], ["y"])]
    proto = model(nodes, [tensor("x", ROWS), tensor("mix", [], bool)], [tensor("y", ROWS)])
    pool = engine.pool(proto, batching=Batching())
    assert_as_if_alone(pool, [{**feeds, "mix": np.False_} for feeds in rows(200)])
    assert_caught(pool, [{**feeds, "mix": np.True_} for feeds in rows(8)], "changes by")


@pytest.mark.usefixtures("misjudged")
def test_padding_that_a_shared_input_makes_matter(engine):
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[1]),
        node("ReduceSum", ["x", "one"], ["sum"]),
        node("Where", ["average", "mean", "sum"], ["y"]),
    ]
    inputs = [tensor("x", SEQUENCES), tensor("average", [], bool)]
    proto = model(nodes, inputs, [tensor("y", ["n", 1])], {"one": [1]})
    pool = engine.pool(proto, batching=PADDED)

    def pair(lengths, average):
        return [{**feeds, "average": np.bool_(average)} for feeds in sequences(lengths)]

    for _ in range(20):
        assert_as_if_alone(pool, pair([12, 11], False))
    assert_as_if_alone(pool, pair([12, 12], True))
    assert_caught(pool, pair([12, 11], True), "with padding")


@pytest.mark.usefixtures("misjudged")
def test_a_shape_that_only_a_single_row_has(engine):
    pool = engine.pool(build([node("Squeeze", ["x"], ["y"])]), batching=Batching())
    assert_as_if_alone(pool, [{"x": feeds["x"].repeat(2, 0)} for feeds in rows(200)])
    assert_caught(pool, rows(8), "cannot be split")


def test_splitting_text_is_found_in_the_graph(engine):
    inputs, outputs = [tensor("x", ["n"], object)], [tensor("y", ["n", "words"], object)]
    proto = model([node("StringSplit", ["x"], ["y", "counts"])], inputs, outputs, opset=20)
    with pytest.warns(RuntimeWarning, match="pads every row to the longest"):
        pool = engine.pool(proto, batching=Batching())
    assert_as_if_alone(pool, [{"x": np.array([text])} for text in ["a", "a b", "a b c"] * 4])


def test_without_the_proof_an_output_that_the_model_pads_to_its_longest_row(engine):
    inputs, outputs = [tensor("x", ["n"], object)], [tensor("y", ["n", "words"], object)]
    proto = model([node("StringSplit", ["x"], ["y", "counts"])], inputs, outputs, opset=20)
    pool = engine.pool(proto, batching=Batching(verify=False))
    assert_as_if_alone(pool, [{"x": np.array([f"row {index}"])} for index in range(64)])
    assert largest_batch(pool) == 8
    assert_caught(
        pool, [{"x": np.array([text])} for text in ["a b", "a b c"] * 4], "cannot be split"
    )


def test_an_output_of_shared_inputs_holds_back_only_its_own_requests(engine):
    nodes = [node("Neg", ["x"], ["y"]), node("Neg", ["table"], ["negated"])]
    inputs = [tensor("x", ROWS), tensor("table", ["k"])]
    proto = model(nodes, inputs, [tensor("y", ROWS), tensor("negated", ["k"])])
    with pytest.warns(RuntimeWarning, match="Requests for 'negated'"):
        pool = engine.pool(proto, batching=Batching())
    requests = [{**feeds, "table": np.float32([1, 2, 3])} for feeds in rows(16)]
    assert_as_if_alone(pool, requests, [None, ["y"]] * 8)
    assert largest_batch(pool) == 8


def test_checks_go_on_as_a_sample(engine):
    pool = engine.pool(graphs.double(), batching=Batching(max_batch=2))
    familiar = [{"x": np.float32([[-5, 5, index / 1000, 0]])} for index in range(1000)]
    together(pool, familiar[:100])
    before = pool.stats().verified
    together(pool, familiar)
    together(pool, familiar)
    assert 5 < pool.stats().verified - before < 100


@pytest.mark.usefixtures("misjudged")
def test_outputs_that_nobody_asked_for_are_checked_too(engine):
    nodes = [*PLUS_COLUMN_SUMS, node("Greater", ["y", "fifty"], ["label"])]
    outputs = [tensor("y", ROWS), tensor("label", ROWS, bool)]
    proto = model(nodes, [tensor("x", ROWS)], outputs, {"fifty": CONSTANTS["fifty"]})
    assert_caught(engine.pool(proto, batching=Batching()), rows(8), "'y'", [["label"]] * 8)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([node("ReduceMean", ["x"], ["y"], axes=[1])], "with padding"),
        ([node("Softmax", ["x"], ["y"])], "with padding"),
        ([node("Slice", ["x", "back", "least", "one", "back"], ["y"])], "with padding"),
        ([node("Unsqueeze", ["x", "one"], ["u"]), node("Conv", ["u", "window"], ["y"])], "split"),
    ],
)
@pytest.mark.usefixtures("misjudged")
def test_padding_needs_evidence_of_its_own(engine, nodes, reason):
    pool = engine.pool(build(nodes, SEQUENCES), batching=PADDED)
    assert_as_if_alone(pool, sequences([12] * 200))
    assert largest_batch(pool) == 8
    assert_caught(pool, sequences([12, 11] * 4), reason)


@pytest.mark.usefixtures("misjudged")
def test_padding_that_matters_only_at_some_lengths(engine):
    nodes = [node("Slice", ["x", "zero", "ten", "one"], ["y"])]  # the first ten
    pool = engine.pool(build(nodes, SEQUENCES, ["n", "length"]), batching=PADDED)
    assert_as_if_alone(pool, sequences(rng.integers(10, 20, 400)))
    assert pool.stats().padding_waste
    assert_caught(pool, sequences([9, 10]), "cannot be split")


@pytest.mark.usefixtures("misjudged")
def test_padding_that_matters_only_past_a_threshold(engine):
    nodes = [
        node("Shape", ["x"], ["length"], start=1),
        node("Greater", ["length", "ten"], ["size"]),
        *TIMES_SHAPE,
    ]
    pool = engine.pool(build(nodes, SEQUENCES, SEQUENCES), batching=PADDED)
    for _ in range(30):
        assert_as_if_alone(pool, sequences([9, 10]))
    assert pool.stats().verified < 60
    assert_caught(pool, sequences([9, 11]), "with padding")


@pytest.mark.usefixtures("misjudged")
def test_padding_that_matters_only_for_some_values(engine):
    pool = engine.pool(build([node("Hardmax", ["x"], ["y"])], SEQUENCES), batching=PADDED)
    assert_as_if_alone(pool, sequences(rng.integers(10, 16, 400)))
    requests = sequences([12, 14])
    requests[0]["x"] *= -1
    assert_caught(pool, requests, "with padding")


@pytest.mark.usefixtures("misjudged")
def test_padding_does_not_rescue_a_request_that_is_too_short(engine):
    nodes = [node("Gather", ["x", "ten"], ["y"], axis=1)]
    pool = engine.pool(build(nodes, SEQUENCES), batching=PADDED)
    assert_as_if_alone(pool, sequences(rng.integers(11, 16, 200)))
    with pytest.warns(RuntimeWarning, match="fails alone"):
        good, short = together(pool, sequences([12, 10]))
    assert good.result()
    assert isinstance(short.exception(), ortkit.RunError)


@pytest.mark.parametrize(("tolerance", "largest"), [(1e-4, 1), (0.1, 8)])
@pytest.mark.usefixtures("misjudged")
def test_the_tolerance_is_relative_to_small_outputs(engine, tolerance, largest):
    nodes = [COLUMN_SUMS, node("Mul", ["x", "large"], ["own"]), node("Add", ["own", "sums"], ["y"])]
    proto = model(nodes, [tensor("x", ROWS)], [tensor("y", ROWS)], {"large": np.float32(1000)})
    pool = engine.pool(proto, batching=Batching(tolerance=tolerance))
    with warnings.catch_warnings(action="error"):  # which must not cost a caller its answer
        futures = together(pool, [{"x": feeds["x"] * 1e-12} for feeds in rows(16)])
    assert all(future.result() for future in futures)
    assert largest_batch(pool) == largest


@pytest.mark.filterwarnings("error")
def test_the_checks_can_be_turned_off(engine):
    proto = build([node("Softmax", ["x"], ["y"], axis=0)])
    pool = engine.pool(proto, batching=Batching(verify=False))
    results = [future.result()["y"] for future in together(pool, rows(8))]
    np.testing.assert_allclose(np.sum(results, axis=0), 1, rtol=1e-5)
    assert pool.stats().verified == 0


@pytest.mark.download
@pytest.mark.parametrize(("file", "merges"), [("model", True), ("model_quantized", False)])
def test_minilm(engine, hub_model, file, merges):
    path = hub_model(f"hf://Xenova/all-MiniLM-L6-v2/onnx/{file}.onnx")
    tokens = [rng.integers(1000, 30000, (1, length)) for length in rng.integers(8, 20, 64)]
    requests = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        for ids in tokens
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        pool = engine.pool(path, batching=Batching(pad={"sequence_length": 0}))
        assert_as_if_alone(pool, requests)
    assert (pool.stats().padding_waste > 0, len(caught)) == (merges, int(not merges))
    if merges:
        requests[3]["attention_mask"] *= 0
        before = pool.stats().batch_sizes[1]
        with pytest.warns(RuntimeWarning, match="Some requests merge with less padding"):
            assert_as_if_alone(pool, requests)
        assert pool.stats().batch_sizes[1] - before < 16


def test_without_the_proof_the_first_run_of_a_new_shape_cannot_set_a_wrong_size(engine):
    inputs, outputs = [tensor("x", ["n", "m"], object)], [tensor("y", ["n", "m", "words"], object)]
    proto = model([node("StringSplit", ["x"], ["y", "counts"])], inputs, outputs, opset=20)
    pool = engine.pool(proto, batching=Batching(verify=False))
    assert_as_if_alone(pool, [{"x": np.array([[f"row {index}"] * 7])} for index in range(64)])
    smaller = [{"x": np.array([[text] * 6])} for text in ["a b", "a b c"] * 4]
    assert_caught(pool, smaller, "cannot be split")


def test_equal_lengths_merge_where_padding_is_not_cleared(engine):
    peak = node("ReduceMax", ["x"], ["y"], axes=[1])
    with pytest.warns(RuntimeWarning, match="no padding along 'length'.*ReduceMax") as caught:
        pool = engine.pool(build([peak], SEQUENCES), batching=PADDED)
    assert_as_if_alone(pool, sequences([11, 12] * 8))
    assert (largest_batch(pool), pool.stats().padding_waste) == (8, 0)
    assert pool.stats().solo_reason in str(caught[0].message)
    mixed = [node("ReduceMax", ["x"], ["m"], axes=[1]), node("Softmax", ["m"], ["y"], axis=0)]
    with pytest.warns(RuntimeWarning, match=r"mixes the rows of a batch\.$"):
        engine.pool(build(mixed, SEQUENCES), batching=PADDED)


def test_only_the_outputs_and_dims_that_are_cleared_are_padded(engine):
    nodes = [node("Neg", ["x"], ["y"]), node("ReduceMean", ["x"], ["mean"], axes=[2])]
    proto = model(nodes, [tensor("x", ["n", "h", "w"])], [tensor("y", None), tensor("mean", None)])
    with pytest.warns(RuntimeWarning, match="no padding along 'w' for output 'mean'"):
        pool = engine.pool(proto, batching=Batching(pad={"h": 0, "w": 0}))
    sizes = [(1, h, w) for h in (20, 21) for w in (20, 21)]
    requests = [{"x": rng.standard_normal(size, np.float32)} for size in sizes]
    assert_as_if_alone(pool, requests)
    assert largest_batch(pool) == 2
    assert_as_if_alone(pool, requests, [["y"]] * 4)
    assert largest_batch(pool) == 4


@pytest.mark.parametrize(
    ("dtype", "verify", "largest"),
    [(np.int64, True, 1), (np.float32, True, 4), (np.int64, False, 8)],
)
def test_a_feed_that_replaces_a_weight_is_not_covered_by_the_proof(engine, dtype, verify, largest):
    inputs = [tensor("x", SEQUENCES), tensor("gain", [1], dtype)]
    nodes = [node("Cast", ["gain"], ["by"], to=1), node("Mul", ["x", "by"], ["y"])]
    proto = model(nodes, inputs, [tensor("y", SEQUENCES)], {"gain": np.ones(1, dtype)})
    pool = engine.pool(proto, batching=Batching(pad={"length": 0}, verify=verify))
    requests = [{**feeds, "gain": np.full(1, 3, dtype)} for feeds in sequences([30, 31] * 4)]
    assert_as_if_alone(pool, requests)
    assert largest_batch(pool) == largest


def sum_of_two(first, second):
    inputs = [tensor("x", [first, 4]), tensor("z", [second, 4])]
    return model([node("Add", ["x", "z"], ["y"])], inputs, [tensor("y", [first, 4])])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [("batch", "batch_size"), ("s0", "s1")])
def test_inputs_may_name_the_batch_dim_differently(engine, names):
    pool = engine.pool(sum_of_two(*names), batching=Batching())
    assert_as_if_alone(pool, [{**feeds, "z": feeds["x"] + 1} for feeds in rows(16)])
    assert (largest_batch(pool), pool.stats().solo_reason) == (8, None)


@pytest.mark.parametrize(("names", "count"), [(("n", "m"), 1), (("s0", "s1"), 3)])
def test_a_name_that_holds_requests_back_is_reported(engine, names, count):
    pool = engine.pool(sum_of_two(*names), batching=Batching())
    requests = [{**feeds, "z": feeds["x"].repeat(count, 0)} for feeds in rows(8)]
    with pytest.warns(RuntimeWarning, match=f"input 'z'.*'{names[1]}'") as caught:
        assert_as_if_alone(pool, requests)
    assert (largest_batch(pool), len(caught)) == (1, 1)
    assert pool.stats().solo_reason in str(caught[0].message)
