"""Live comparisons: whether the sides agree, and models whose signatures differ."""

import json

import numpy as np
import pytest

import graphs
from graphs import node, tensor

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model{}.onnx"
MASK = [[1, 1, 1, 1], [1, 1, 0, 0]]


@pytest.fixture
def compare(cli, tmp_path):
    def run(a, b, *flags, inputs=None):
        paths = [graphs.save(model, tmp_path / f"{n}.onnx") for n, model in enumerate((a, b))]
        if inputs:
            (tmp_path / "inputs.json").write_text(json.dumps(inputs))
            flags = (*flags, "--inputs", tmp_path / "inputs.json")
        return cli("compare", *paths, "--iterations", 1, "--provider", "cpu", "--json", *flags)

    return run


def plus(amount, *, x="x", y="y", shape=("n", 4), dtype=np.float32):
    nodes = [node("Add", [x, "amount"], [y])]
    weights = {"amount": np.array(amount, dtype)}
    return graphs.model(nodes, [tensor(x, shape, dtype)], [tensor(y, shape, dtype)], weights)


def summing(*names, outputs=("y",)):
    nodes = [node("Sum", names, [output]) for output in outputs]
    return graphs.model(nodes, *([tensor(n, ["n", 4]) for n in each] for each in (names, outputs)))


def noise():
    return graphs.unary("RandomNormalLike")


@pytest.mark.parametrize(
    ("flags", "failure"),
    [
        ("", None),
        ("--tolerance 0.5", None),
        ("--tolerance 0.4", "'y' is off by 0.5 at batch=1, beyond --tolerance 0.4"),
        ("--min-cosine 0.9", None),
        ("--min-cosine 0.99", "has a cosine of 0.981980 at batch=1, below --min-cosine 0.99"),
    ],
)
def test_a_mismatch_fails_only_beyond_a_given_limit(compare, flags, failure):
    ran = compare(plus(0), plus([0.5, 0, 0, 0]), "--value", "x=1", *flags.split())
    assert ran.json["outputs"][0]["agreement"] == "differs"
    assert ran.status == len(ran.json["failures"]) == bool(failure)
    assert (failure or "") in ran.err


@pytest.mark.parametrize("limit", ["--tolerance=1e30", "--min-cosine=-1"])
@pytest.mark.parametrize("b", [plus([0, 0, 0, np.nan]), summing("x", outputs="pq")])
def test_what_has_no_size_breaks_any_limit(compare, b, limit):
    assert compare(plus(0), b, limit).status == 1


def test_outputs_can_be_left_unchecked(compare):
    assert compare(plus(0), plus(1), "--no-check-outputs").json["outputs"] == []


@pytest.mark.parametrize(("a", "sides"), [(noise(), "A and B"), (plus(0), "B")])
def test_a_random_model_is_not_wrong(compare, a, sides):
    ran = compare(a, noise(), "--tolerance", 0)
    [output] = ran.json["outputs"]
    assert (ran.status, output["agreement"], output["max_error"]) == (0, "random", None)
    assert output["note"] == f"it changes from run to run in {sides}"
    assert "No limit can be checked on a random output: 'y'." in ran.json["warnings"]


def noise_plus(amount):
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Add", ["noise", "amount"], ["y"])]
    ports = ([tensor(name, ["n", 4])] for name in "xy")
    return graphs.model(nodes, *ports, {"amount": np.float32(amount)})


@pytest.mark.parametrize(
    ("a", "b", "agreement"),
    [
        (noise(), plus(np.nan), "differs"),
        (noise(), noise_plus([0, 0, 0, np.nan]), "differs"),
        (noise_plus([0, 0, 0, np.nan]), noise_plus([0, 0, 0, np.nan]), "random"),
    ],
)
def test_being_random_does_not_excuse_nans_that_only_b_has(compare, a, b, agreement):
    ran = compare(a, b, "--tolerance", 1)
    assert (ran.json["outputs"][0]["agreement"], ran.status) == (agreement, agreement == "differs")


def test_a_gate_with_too_few_rounds_says_how_to_get_more(compare):
    ran = compare(plus(0), plus(0), "--fail-above=10%")
    assert ran.status == 0
    assert ran.json["warnings"][-1].endswith("counts as a pass. Raise --iterations, or drop it.")


def marked(name, shape, dtype, times):
    """Multiplies x: by position in "y", and in "pooled" as features of the same count."""
    nodes = [
        node("Mul", ["x", "times"], ["y"]),
        node("ReduceMax", ["y"], ["peak"], axes=[1]),
        node("MatMul", ["peak", "ones"], ["pooled"]),
        node("Identity", [name], ["marks"]),
    ]
    inputs = [tensor("x", ["batch", "length"]), tensor(name, shape, dtype)]
    outputs = [
        tensor("y", ["batch", "length"]),
        tensor("pooled", ["batch", 4]),
        tensor("marks", shape, dtype),
    ]
    weights = {"times": np.float32(times), "ones": np.ones((1, 4), np.float32)}
    return graphs.model(nodes, inputs, outputs, weights)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "marks"),
    [
        ("attention_mask", ["batch", "length"], np.int64, MASK),
        ("attention_mask", ["batch", "length"], np.float32, [[0, 0, 0, 0], [0, 0, -1e4, -1e4]]),
        ("padding_mask", ["batch", "length"], bool, (np.array(MASK) == 0).tolist()),
        ("x_lengths", ["batch"], np.int64, [4, 2]),
    ],
)
def test_padded_positions_are_left_out(compare, name, shape, dtype, marks):
    a, b = (marked(name, shape, dtype, times) for times in (1, 2))
    y, pooled, _ = compare(a, b, inputs={"x": np.where(MASK, 0.25, 9).tolist(), name: marks}).json[
        "outputs"
    ]
    assert (y["max_error"], y["note"]) == (0.25, "padding left out (25% of the values)")
    assert (pooled["max_error"], pooled["note"]) == (9, "")


def test_other_names_and_dtypes_are_bridged(compare):
    report = compare(plus(1), plus(1, x="in", y="out", dtype=np.float64)).json
    assert report["outputs"][0]["max_error"] < 1e-6
    assert report["outputs"][0]["note"] == "A gives float32 and B float64; B calls it 'out'"
    assert report["warnings"] == [
        "B's input 'in' was given the values of A's 'x'.",
        "Input 'in' was converted to float64 for B, outside the timings.",
    ]


def test_b_may_take_less_and_give_more(compare):
    ran = compare(summing("x", "z"), summing("x", outputs="yq"), "--value=z=0", "--tolerance=0")
    assert [each["agreement"] for each in ran.json["outputs"]] == ["same", "unpaired"]
    assert (ran.status, ran.json["warnings"]) == (0, ["B does not take 'z', which A does."])


def test_sizes_that_b_has_fixed_are_chosen(compare):
    assert compare(plus(0), plus(0, shape=(3, 4))).json["inputs"][0]["shape"] == [3, 4]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (plus(0), summing("x", "z"), "B also needs 'z'. A takes 'x'. Swap A and B."),
        (summing("p", "q"), summing("x", "z"), "Give them the same names."),
        (plus(0), plus(0, shape=("n", 5)), "float32 [n, 4] in A and float32 [n, 5] in B"),
        (plus(0), plus(0, dtype=np.int64), "A's values for B's input 'x'"),
    ],
)
def test_sides_that_cannot_share_inputs(compare, a, b, message):
    ran = compare(a, b)
    assert ran.status == 2
    assert message in ran.json["error"]


@pytest.mark.download
def test_quantised_minilm_is_close_where_it_is_not_padding(cli, hub_model, tmp_path):
    ids = np.zeros((2, 32), np.int64)
    ids[0, :9] = [101, 1996, 4937, 2938, 2006, 1996, 13523, 1012, 102]
    ids[1, :4] = [101, 7592, 2088, 102]
    np.savez(tmp_path / "in.npz", input_ids=ids, attention_mask=ids > 0, token_type_ids=0 * ids)
    models = [hub_model(MINILM.format(kind)) for kind in ("", "_quantized")]
    ran = cli("compare", *models, "--inputs", tmp_path / "in.npz", "--iterations=1", "--json")
    [output] = ran.json["outputs"]
    assert 0.97 < output["cosine"] < output["mean_cosine"] < 0.999
    assert [each["side"] for each in ran.json["batch_effects"]] == ["B"]
    assert output["note"] == "padding left out (80% of the values)"
