import shlex

import numpy as np
import onnxruntime
import pytest

import graphs
import operators
from graphs import node, tensor
from plugins import installer

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def embedder():
    """Ids of a vocabulary of 50, at up to 32 positions, flattened to 8 numbers each."""
    nodes = [
        node("Gather", ["words", "ids"], ["embedded"]),
        node("Shape", ["ids"], ["length"], start=1),
        node("Slice", ["positions", "zero", "length", "zero"], ["placed"]),
        node("Add", ["embedded", "placed"], ["summed"]),
        node("Flatten", ["embedded"], ["flat"]),
    ]
    weights = {
        "words": np.ones((50, 8), np.float32),
        "positions": np.ones((32, 8), np.float32),
        "zero": np.int64([0]),
    }
    inputs = [tensor("ids", ["batch", "tokens"], np.int64)]
    return graphs.model(nodes, inputs, [tensor("flat", None), tensor("summed", None)], weights)


@pytest.fixture
def inspect(cli, tmp_path):
    def run(proto, *arguments):
        return cli("inspect", graphs.save(proto, tmp_path / "my model.onnx"), *arguments)

    return run


def test_the_contract(inspect):
    report = inspect(embedder(), "--json").json
    [ids], flat = report["inputs"], report["outputs"][0]
    assert (ids["dtype"], ids["shape"], ids["range"]) == ("int64", ["batch", "tokens"], [0, 49])
    assert {dim["name"]: dim["max"] for dim in report["dims"]} == {"batch": None, "tokens": 32}
    assert flat["shape"] == ["batch", "8*tokens"]
    assert (flat["random"], flat["shape_depends_on_values"], report["stops"]) == (False, False, [])
    assert report["parameters"] == {"count": 657, "bytes": 656 * 4 + 8}
    assert report["operators"] == {"Add": 1, "Flatten": 1, "Gather": 1, "Shape": 1, "Slice": 1}


def test_a_limit_is_not_put_on_a_length_that_it_may_not_concern(inspect):
    proto = embedder()
    proto.graph.input.append(tensor("encoder_states", ["batch", "encoder_tokens", 8]))
    dims = inspect(proto, "--json").json["dims"]
    assert [dim["max"] for dim in dims] == [None, 32, None]


def test_each_length_has_the_limit_of_its_own_table(inspect):
    proto = embedder()
    proto.graph.input.append(tensor("target_ids", ["batch", "target_tokens"], np.int64))
    more = [
        node("Shape", ["target_ids"], ["count"], start=1),
        node("Slice", ["words", "zero", "count", "zero"], ["other"]),
    ]
    proto.graph.node.extend(more)
    assert [dim["max"] for dim in inspect(proto, "--json").json["dims"]] == [None, 32, 50]


def test_a_past_counts_towards_the_limit(inspect):
    proto = embedder()
    proto.graph.input.append(tensor("past_key", ["batch", 1, "past", 8]))
    assert "at most 32, less past" in inspect(proto).out
    assert inspect(proto, "--dim", "tokens=2", "--dim", "past=30").status == 0
    assert "3 after a past of 30" in inspect(proto, "--dim", "tokens=3", "--dim", "past=30").err


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("Shape", ["b"], ["s"]), node("Reshape", ["a", "s"], ["y"])], "m"),
        ([node("Add", ["a", "b"], ["y"])], "max(m, n)"),
        ([node("Slice", ["a", "three", "end"], ["y"])], "n - 3"),
        ([node("Slice", ["a", "zero", "back"], ["y"])], "n - 3"),
        ([node("Slice", ["a", "last", "end"], ["y"])], 1),
        ([node("Slice", ["a", "zero", "three"], ["y"])], "min(n, 3)"),
    ],
)
def test_shapes_are_those_of_tensors_that_are_not_empty(inspect, nodes, expected):
    weights = {"zero": [0], "three": [3], "back": [-3], "last": [-1], "end": [2**63 - 1]}
    inputs = [tensor("a", ["n"]), tensor("b", ["m"])]
    proto = graphs.model(nodes, inputs, [tensor("y", None)], weights)
    assert inspect(proto, "--json").json["outputs"][0]["shape"] == [expected]
    assert f"y: float32 [{expected}]" in inspect(proto).out


@pytest.mark.parametrize(("name", "size"), [("past + tokens", 5), ("past + 1", "past + 1")])
def test_a_dim_named_by_a_formula_is_worked_out(inspect, name, size):
    proto = embedder()
    past, mask = tensor("past_key", ["batch", 1, "past", 8]), tensor("mask", ["batch", name])
    proto.graph.input.extend([past, mask])
    report = inspect(proto, "--dim", "tokens=2", "--dim", "past=3", "--json").json
    assert report["inputs"][-1]["shape"] == ["batch", size]


def test_the_printed_command_runs(cli, inspect):
    ran = inspect(embedder(), "--dim", "tokens=5")
    *lines, last = ran.out.splitlines()
    assert (ran.status, ran.err) == (0, "")
    assert "flat: float32 [batch, 40]" in ran.out
    assert max(map(len, lines)) <= 80
    command = shlex.split(last.replace("\\", "/"))
    arguments = command[command.index("ortkit") + 1 :]
    timed = cli(*arguments, "--scenario", "single", "--iterations", 2, "--warmup", 0, "--json")
    assert timed.json["inputs"][0]["shape"] == [1, 5]


def test_a_dim_out_of_range_fails_the_check(inspect):
    ran = inspect(embedder(), "--dim", "tokens=33", "--json")
    assert (ran.status, ran.json["bench_command"]) == (1, None)
    assert "only 32 positions" in ran.err


@pytest.mark.parametrize(
    ("dim", "reason"),
    [("token=3", "Did you mean 'tokens'"), ("tokens=0", "1 or more"), ("tokens=x", "not a size")],
)
def test_a_bad_dim(inspect, dim, reason):
    ran = inspect(embedder(), "--dim", dim, "--json")
    assert ran.status == 2
    assert reason in ran.json["error"]


def test_chance_and_shapes_that_depend_on_values(inspect):
    nodes = [
        node("RandomNormalLike", ["x"], ["noise"]),
        node("Shape", ["noise"], ["size"]),
        node("NonZero", ["x"], ["where"], name="find"),
    ]
    outputs = [tensor("noise", None), *(tensor(n, None, np.int64) for n in ("size", "where"))]
    report = inspect(graphs.model(nodes, [tensor("x", [None])], outputs), "--json").json
    facts = [(o["shape"], o["random"], o["shape_depends_on_values"]) for o in report["outputs"]]
    assert facts == [(["x[0]"], True, False), ([1], False, False), ([1, None], False, True)]
    assert [stop["node"] for stop in report["stops"]] == ["find"]


def test_a_model_that_the_runtime_cannot_load(inspect):
    ran = inspect(operators.sandwich())
    text = " ".join(ran.out.split())
    assert ran.status == 0
    assert "Stops at com.example.Repeat node 'b'" in text
    assert "which ONNX Runtime does not have" in text
    assert "ortkit bench" not in text


def test_a_load_error_of_several_lines_reads_as_prose(inspect, tmp_path, monkeypatch):
    installer(tmp_path, monkeypatch, "ortkit.extensions")("broken", "raise ImportError('gone')")
    text = " ".join(inspect(operators.sandwich()).out.split())
    assert "was set aside" in text
    assert "\\n" not in text


def test_a_plugins_operators_count(inspect, tmp_path, monkeypatch):
    installer(tmp_path, monkeypatch, "ortkit.extensions")(
        "repeats",
        "import operators, ortkit.plugin\n"
        "ortkit_operators = ortkit.plugin.hookimpl(lambda: [operators.REPEAT])",
    )
    report = inspect(operators.sandwich(), "--json").json
    assert (report["outputs"][0]["shape"], report["load_error"]) == (["n", 12], None)


def test_shapes_that_contradict_each_other_fail_the_check(inspect):
    inputs = [tensor("a", ["n"]), tensor("b", [3])]
    proto = graphs.model([node("Add", ["a", "b"], ["y"], name="sum")], inputs, [tensor("y", None)])
    ran = inspect(proto, "--dim", "n=2", "--json")
    assert (ran.status, ran.json["bench_command"]) == (1, None)
    assert "'sum'" in ran.json["problems"][0]


def test_names_are_plain_text(inspect):
    name = "[red]\x1b[2Jx"
    proto = graphs.model([node("Neg", [name], ["y"])], [tensor(name, [name])], [tensor("y", None)])
    ran = inspect(proto)
    assert "\x1b" not in ran.out
    assert r"[red]\x1b[2Jx: float32" in ran.out


def test_an_ort_file_shows_what_it_declares(cli, model_file):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = converted = str(model_file.with_suffix(".ort"))
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(model_file, settings, ["CPUExecutionProvider"])
    assert "y: float32 [n, 4]" in cli("inspect", converted).out


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "is empty"), (b"<html>", "HTML"), (embedder().SerializeToString()[:-40], "truncated")],
    ids=["empty", "page", "truncated"],
)
def test_what_is_not_a_model(cli, tmp_path, data, reason):
    (tmp_path / "model.onnx").write_bytes(data)
    ran = cli("inspect", tmp_path)
    assert (ran.status, ran.out) == (2, "")
    assert reason in ran.err


@pytest.mark.parametrize("op_type", ["Gather", "Add", "OneHot"])
def test_a_node_that_lacks_an_operand_is_named(inspect, op_type):
    ids = tensor("ids", ["n", "m"], np.int64)
    ran = inspect(graphs.model([node(op_type, ["ids"], ["y"])], [ids], [tensor("y", None)]))
    assert ran.status == 2
    assert "is not a valid model" in ran.err
    assert op_type in ran.err


@pytest.mark.download
def test_minilm(cli, hub_model):
    report = cli("inspect", hub_model(MINILM), "--json").json
    assert [each["range"] for each in report["inputs"]] == [[0, 30521], None, [0, 1]]
    assert [dim["max"] for dim in report["dims"]] == [None, 512]
    assert report["outputs"][0]["shape"] == ["batch_size", "sequence_length", 384]


@pytest.mark.download
def test_piper(cli, hub_model):
    report = cli("inspect", hub_model(PIPER), "--json").json
    assert report["outputs"][0]["random"]
    assert report["outputs"][0]["shape_depends_on_values"]
    assert report["stops"]
