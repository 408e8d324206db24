"""Live comparisons on sets of samples."""

import json

import numpy as np
import pytest

import decoders
import encoders
import graphs
from graphs import node, tensor
from ortkit.report.pages import lay_out
from ortkit.report.reading import read_document
from ortkit.tools.compare import answers, cases
from ortkit.tools.compare.sides import SideTimer
from tokenizer import save_tokenizer

QUICK = ("--iterations", 2, "--warmup", 1, "--provider", "cpu")
ROWS = [[9, 1]] * 20 + [[1, 0.9]] + [[1, 9]] * 11


@pytest.fixture
def compare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what --metric adds is undone
    np.savetxt("rows.csv", ROWS, delimiter=",", header="a,b", comments="")
    np.savez("rows.npz", x=ROWS)

    def run(a, b, *flags):
        paths = [graphs.save(model, tmp_path / f"{n}.onnx").name for n, model in enumerate((a, b))]
        return cli("compare", *paths, *QUICK, *flags)

    return run


def classifier(bias=0, rows="n", classes=2):
    nodes = [node("Add", ["x", "bias"], ["logits"])]
    ports = ([tensor(name, [rows, classes])] for name in ("x", "logits"))
    return graphs.model(nodes, *ports, {"bias": np.float32([0, bias][-classes:])})


def test_columns_are_chosen_on_the_command_line(compare, cli, tmp_path):
    (tmp_path / "wide.csv").write_text('id,"size, cm",net weight,label\n7,1,2,0\n')
    chosen = "--inputs", "wide.csv", "--columns", 'net weight, "size, cm"'
    compare(classifier(), classifier(), *chosen, "--save-inputs", "saved.npz")
    assert np.load("saved.npz")["x"].tolist() == [[2, 1]]
    refused = cli("optimize", "0.onnx", "--output", "fast.onnx", *chosen[:3], "net wieght")
    assert "Did you mean 'net weight'?" in " ".join(refused.err.split())


def quantised():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["logits"]),
    ]
    return graphs.model(nodes, [tensor("x", ["n", 2])], [tensor("logits", ["n", 2])])


@pytest.mark.parametrize(
    ("file", "label", "timed"),
    [("rows.csv", "line 22", "32 samples"), ("rows.npz", "row 21", "batch=32")],
)
def test_one_changed_label_in_32_is_found_and_named(compare, file, label, timed):
    ran = compare(classifier(), classifier(0.5), "--inputs", file, "--min-cosine=0.99", "--json")
    [output], [row] = ran.json["outputs"], ran.json["rows"]
    assert (ran.status, row["name"]) == (1, timed)
    assert (output["samples"], output["differing"], output["top_agreement"]) == (32, 32, 31 / 32)
    assert output["cosine"] == pytest.approx(2.26 / np.sqrt(1.81 * 2.96))
    assert output["mean_cosine"] > 0.99
    assert (output["worst"][0]["label"], output["worst"][0]["top_changed"]) == (label, True)
    assert label in ran.json["failures"][0]


@pytest.mark.parametrize(
    ("limit", "status", "tone", "words"),
    [
        ("", 0, "warning", "Its outputs differ: the top class is the same in 96.8%"),
        ("--min-cosine=0.9", 0, "warning", "differ, within the limits"),
        ("--min-agreement=0.95", 0, "plain", "differ, within the limits"),
        ("--min-agreement=0.99", 1, "bad", "Its outputs differ: "),
    ],
)
def test_the_verdict_says_that_outputs_differ(compare, limit, status, tone, words):
    flags = ("--inputs=rows.csv", "--output=c.json", "--format=markdown", *limit.split())
    ran = compare(classifier(), classifier(0.5), *flags)
    assert (ran.status, lay_out(read_document("c.json")).tone) == (status, tone)
    assert words in ran.out
    assert "line 22" in ran.out


def test_the_samples_may_take_many_turns(compare, monkeypatch):
    flags = (classifier(), classifier(0.5), "--inputs=rows.csv", "--json")
    [at_once] = compare(*flags).json["outputs"]
    monkeypatch.setattr(answers, "_MOST_HELD", 5)
    [in_turns] = compare(*flags).json["outputs"]
    so_far = dict.fromkeys(("worst_position", "kept_away", "top_agreement_away"))
    assert in_turns | so_far == at_once | so_far


def test_rows_are_timed_alone_if_their_batch_is_slow_or_b_takes_none(compare, monkeypatch):
    def timed(b, *flags):
        return compare(classifier(), b, "--inputs=rows.npz", "--json", *flags).json["rows"][0]

    assert timed(classifier(rows=1))["name"] == "32 samples"
    monkeypatch.setattr(cases, "_SLOWEST_BATCH_SECONDS", 0)
    monkeypatch.setattr(cases, "_QUICKEST_ROW_SECONDS", 0)
    assert timed(classifier())["a"]["items"] == 1
    assert timed(classifier(), "--dim=n=32")["a"]["items"] == 32


def test_both_sides_time_the_same_samples_in_each_round(compare, monkeypatch):
    time_case, starts = SideTimer._time_case, {"A": [], "B": []}

    def noting(self, target, case, count):
        starts[self.spec.letter].append(self._sent[case])
        return time_case(self, target, case, count)

    monkeypatch.setattr(SideTimer, "_time_case", noting)
    compare(classifier(), classifier(), "--inputs=rows.csv", "--iterations=4")
    assert starts["A"] == starts["B"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("inputs", "is_measured"), [("", True), ("0.3,1\n9,2", True), ("1,2", False)]
)
def test_answers_that_depend_on_their_batch_are_reported(compare, tmp_path, inputs, is_measured):
    (tmp_path / "in.csv").write_text(inputs)
    ran = compare(classifier(), quantised(), "--output=c.json", *["--inputs=in.csv"] * bool(inputs))
    [effect] = read_document("c.json").batch_effects
    assert (effect.side, effect.name, bool(effect.max_error)) == ("B", "logits", is_measured)
    assert "DynamicQuantizeLinear" in effect.cause
    assert "B's answers depend on their batch." in " ".join(ran.out.split())


def test_a_batching_side_is_judged_on_its_merged_runs(compare, tmp_path):
    (tmp_path / "b.toml").write_text("[batching]\nverify = false\nmax_delay_ms = 50")
    np.savetxt("in.csv", np.random.default_rng(0).normal(size=(32, 2)), delimiter=",")
    ran = compare(quantised(), quantised(), "--inputs=in.csv", "--options-b=b.toml", "--json")
    assert ran.json["outputs"][0]["agreement"] == "differs"


def test_agreement_never_passes_for_lack_of_classes(compare):
    ran = compare(classifier(classes=1), classifier(classes=1), "--min-agreement=1")
    assert ran.status == 0  # a lone logit has two classes
    ran = compare(graphs.double(("n", 1)), graphs.double(("n", 1)), "--min-agreement=1")
    assert (ran.status, "No output has classes" in ran.err) == (1, True)


def test_a_sample_that_fails_is_named(compare, tmp_path):
    (tmp_path / "in.jsonl").write_text("[0]\n[1]\n[2]\n" * 200 + "[0]\n[7]")
    ran = compare(graphs.lookup(), graphs.lookup(), "--inputs=in.jsonl", "--json")
    assert (ran.status, ran.json["stop_reason"][:22]) == (2, "A (0.onnx): line 602: ")


@pytest.mark.parametrize(
    "command",
    [
        "bench m.onnx --scenario all,server --batch-sizes 2 --candidates 4 --keep 2",
        "profile m.onnx",
        "compare m.onnx m.onnx",
        pytest.param("tune m.onnx --budget 8", marks=pytest.mark.slow),
    ],
)
def test_every_command_reads_text(cli, tmp_path, monkeypatch, command):
    pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    graphs.save(encoders.encoder(), tmp_path / "m.onnx")
    save_tokenizer(tmp_path / "elsewhere")
    (tmp_path / "in.txt").write_text("w1 w2 w3\nw4\nw5 w6 w7\nw8 w9 w10 w11 w12\n")
    flags = ("--inputs=in.txt", "--tokenizer=elsewhere", "--json")
    ran = cli(*command.split(), *flags, *(() if "tune" in command else QUICK))
    assert ran.status == 0, ran.err
    assert ran.json["guesses"][0].startswith("Read 4 samples from in.txt: one for each line")
    assert ran.json["inputs"][0]["shape"] == [1, 5]


@pytest.mark.download
def test_the_hubs_int8_minilm_on_sentences(cli, hub_model, tmp_path):
    pytest.importorskip("tokenizers")
    models = [f"hf://Xenova/all-MiniLM-L6-v2/onnx/model{kind}.onnx" for kind in ("", "_quantized")]
    for model in models:
        hub_model(model)
    (path := tmp_path / "in.txt").write_text("The cat sat.\nA dog ran.\nIt rained all day today.")
    report = json.loads(cli("compare", *models, "--inputs", path, *QUICK, "--json").out)
    assert report["inputs"][0]["shape"] == [1, 6]
    assert 0.95 < report["outputs"][0]["cosine"] < report["outputs"][0]["mean_cosine"] < 0.999
    assert [(e["side"], e["max_error"] > 0.01) for e in report["batch_effects"]] == [("B", True)]


def test_default_limits_warn_and_min_kept_makes_them_fail(compare):
    np.save("x.npy", 1000 + np.random.default_rng(0).normal(size=(120, 2)).astype("f"))
    flags = (classifier(), classifier(0.8), "--inputs=x.npy", "--json")
    warned, failed = compare(*flags), compare(*flags, "--min-kept=0.99")
    assert (warned.status, failed.status) == (0, 1)
    assert any("give --min-kept 0.99" in each for each in warned.json["warnings"])
    assert failed.json["outputs"][0]["worst_channel"] == pytest.approx(0.8, rel=0.2)
    assert compare(classifier(), classifier(0.01), *flags[2:], "--min-kept=0.99").status == 0


def test_default_limits_never_pass_for_lack_of_samples(compare):
    ran = compare(classifier(), classifier(1e-2), "--value=x=5,1", "--min-kept=0.99")
    assert (ran.status, "too few samples to measure its spread" in ran.err) == (1, True)


@pytest.mark.parametrize(("limit", "status"), [("", 1), ("--min-kept=0.9", 0)])
def test_a_metric_decides(compare, tmp_path, limit, status):
    line = "return 10 - s.run({'x': np.zeros((1, 2), 'f')})['logits'].sum()"
    (tmp_path / "mine.py").write_text(f"import numpy as np\ndef score(s): {line}")
    ran = compare(classifier(), classifier(0.5), "--metric=mine.py:score", *limit.split())
    assert ran.status == status
    assert "score gives 9.5, from 10: 95% kept" in ran.out


def test_each_side_carries_its_own_state(compare, monkeypatch):
    def summing(keep):
        nodes = [
            node("Mul", ["state", "keep"], ["kept"]),
            node("Add", ["kept", "x"], ["new_state"]),
            node("Identity", ["new_state"], ["y"]),
        ]
        ports = ([tensor(n, ["n", 2]) for n in ns] for ns in (("x", "state"), ("y", "new_state")))
        return graphs.model(nodes, *ports, {"keep": np.float32(keep)})

    monkeypatch.setattr(answers, "_MOST_HELD", 5)
    ran = compare(summing(1), summing(0), "--inputs=rows.npz", "--json")
    assert ran.json["outputs"][0]["max_error"] == pytest.approx(np.sum(ROWS[:-1], 0).max())


def test_a_caches_outputs_share_one_line(compare, tmp_path):
    (tmp_path / "in.jsonl").write_text("[1, 2, 3, 4, 5, 6]\n[7, 8]")
    ran = compare(decoders.growing(), decoders.growing(), "--inputs=in.jsonl")
    assert ran.out.count("present.") == 1
    assert "present.{0,1}.{key,value}" in ran.out


def test_a_sorted_file_is_judged_against_the_spread_of_all_of_it(compare, monkeypatch):
    monkeypatch.setattr(answers, "_FIRST_TURN", 16)
    np.savetxt("sorted.csv", np.linspace(0, 1, 200), header="a", comments="")
    flags = "--inputs", "sorted.csv", "--min-kept=0.99", "--json"
    ran = compare(classifier(classes=1), classifier(0.02, classes=1), *flags)
    [output] = ran.json["outputs"]
    assert (ran.status, output["samples"]) == (0, 200)
    assert output["worst_position"] < 0.15  # against the first 16 rows, it is 0.8
