"""The search, its gate and its files, with real sessions and a made-up clock."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import encoders
import graphs
import networks
import ortkit
from networks import mlp, samples
from ortkit.accuracy import metrics
from ortkit.cli import main
from ortkit.optimize import layers, optimize
from ortkit.report.reading import read_document
from ortkit.rewrite import saving


@pytest.fixture
def run(tmp_path):
    def run(model, given, **keywords):
        return optimize(model, given, tmp_path / "fast.onnx", provider="cpu", **keywords)

    return run


def worst_cosine(model, path, feeds):
    old, new = (onnxruntime.InferenceSession(each) for each in (model.SerializeToString(), path))
    return min(metrics.cosine(old.run(None, each)[0], new.run(None, each)[0]) for each in feeds)


def statuses(report):
    return {each.name: each.status for each in report.attempts}


def test_the_bare_runtime_runs_the_result_as_it_did_the_original(run):
    model = mlp()
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    report = run(model, iter(samples(90)))
    assert statuses(report) == {"fusion": "inapplicable", "float16": "not faster", "int8": "kept"}
    assert (report.calibration_samples, report.judged_samples) == (30, 60)
    assert 0.99 < report.outputs[0].cosine < 1
    assert worst_cosine(model, report.output, samples(50, seed=2)) > 0.99
    onnx.checker.check_model(written := onnx.load(report.output))
    assert written.graph.input == model.graph.input
    assert written.graph.output == model.graph.output
    assert written.metadata_props == model.metadata_props
    assert report.output_bytes < report.original_bytes / 2


def test_fusion_and_int8_combine_and_a_pool_merges_and_pads_the_result(run, engine):
    report = run(encoders.encoder(width=64), networks.sentences(60))
    assert report.passes == ("fusion", "int8")
    requests, batching = networks.sentences(48, seed=2), ortkit.Batching(pad={"tokens": 0})
    pool = engine.pool(report.output, provider="cpu", batching=batching)
    merged, alone = list(pool.map(requests)), engine.session(report.output, provider="cpu")
    stats = pool.stats()
    assert (stats.solo_reason, max(stats.batch_sizes) > 1, stats.padded_cells > 0) == (None, 1, 1)
    for feeds, outputs in zip(requests, merged, strict=True):
        np.testing.assert_allclose(outputs["hidden"], alone.run(feeds)["hidden"], atol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_only_the_layer_that_costs_the_accuracy_is_left(run, costs, provider, tmp_path, precision):
    costs["float16"] = 0.5
    model = mlp((64,) * 7, fragile=3)
    report = optimize(
        model, samples(60), tmp_path / "fast.onnx", provider=provider, precision=precision
    )
    assert list(report.left_alone) == ["product3"]
    assert "has a cosine of" in report.attempts[-1].reason
    assert worst_cosine(model, report.output, samples(50, seed=2)) > 0.99


def test_the_faster_precision_replaces_the_other(run, costs):
    costs["float16"] = 0.5
    assert statuses(run(mlp(), samples(30)))["float16"] == "replaced"


@pytest.mark.parametrize(
    ("keywords", "cost", "status"),
    [
        ({"min_cosine": 1 - 1e-9}, 1, "inaccurate"),
        ({"tolerance": 1e-6}, 1, "inaccurate"),
        ({"tolerance": 1e-6, "budget": 1e-6}, 1, "unfinished"),
        ({}, 10, "not faster"),
    ],
)
def test_nothing_is_written_unless_it_passes_and_is_faster(
    run, costs, tmp_path, keywords, cost, status
):
    costs["MatMulIntegerToFloat"] = cost
    (tmp_path / "fast.onnx").write_text("earlier")
    report = run(mlp(), samples(30), precision="int8", **keywords)
    assert (report.output, statuses(report)["int8"]) == (None, status)
    assert (tmp_path / "fast.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("output", "given", "limits"),
    [
        ("logits", {}, (None, 0.99)),
        ("embedding", {}, (0.99, None)),
        ("logits", {"min_cosine": 0.9}, (0.9, None)),
        ("logits", {"min_agreement": 0.8}, (None, 0.8)),
    ],
)
def test_each_kind_of_output_has_its_default_limit(run, output, given, limits):
    report = run(mlp(output=output), samples(30), **given)
    assert (report.limits[output].min_cosine, report.limits[output].min_agreement) == limits


def test_an_output_that_agreement_says_nothing_of_is_still_judged(run):
    model = mlp(output="logits")
    model.graph.node.append(graphs.node("Identity", ["tanh1"], ["hidden"]))
    model.graph.output.append(graphs.tensor("hidden", ["n", 96]))
    assert run(model, samples(30), min_agreement=0.8).limits["hidden"].min_cosine == 0.99


def test_few_samples_are_warned_of_and_repeats_do_not_count(run):
    report = run(mlp(output="logits"), samples(30) * 20, min_agreement=0.9)
    assert "Repeats left out: 570" in report.samples
    assert "20 samples, too few to show 90%" in report.warnings[0]
    assert "which is few" in run(mlp(), samples(30)).warnings[0]
    assert not run(mlp(), samples(150)).warnings
    assert "int8 needs a sample" in run(mlp(), samples(1)).warnings[0]


def test_an_endless_iterable_that_reuses_its_array_is_cut_short(run, monkeypatch):
    monkeypatch.setattr("ortkit.optimize.requests._MOST_SAMPLES", 30)
    random, x = np.random.default_rng(0), np.empty((1, 64), np.float32)
    endless = ({"x": random.standard_normal(out=x, dtype=x.dtype)} for _ in itertools.count())
    assert run(mlp(), endless).judged_samples == 20


def test_samples_with_a_nan_are_named_and_so_is_the_layer_that_they_keep_in_float32(run):
    given = samples(30)
    for feeds in given[4:]:
        feeds["x"][0, 0] = np.nan
    report = run(mlp(), given, precision="int8")
    assert "hold a NaN: 26, first sample 5." in report.samples
    assert "'product0' cannot, as the samples gave it a NaN" in report.attempts[-1].reason


def test_without_samples_the_precision_is_kept(run):
    report = run(encoders.encoder(), None)
    assert (report.passes, report.outputs[0].agreement) == (("fusion",), "same")
    assert "only passes that keep the precision" in report.warnings[0]


def test_a_random_model_keeps_its_precision(run):
    model = mlp()
    model.graph.node[-1].op_type = "RandomNormalLike"
    report = run(model, samples(10))
    assert list(statuses(report)) == ["fusion"]
    assert "random output" in report.warnings[0]


@pytest.mark.parametrize(
    ("given", "keywords", "message"),
    [
        (None, {"precision": "int8"}, "Give some with --inputs"),
        (samples(3), {"precision": "int4"}, "Did you mean 'int8'"),
        (samples(3), {"budget": 0}, "--budget must be"),
        (samples(3), {"min_agreement": 99}, "share from 0 to 1"),
        (samples(3), {"tokenizer": "tokenizer.json"}, "has no text to read"),
        ([], {}, "holds no inputs"),
        (samples(1)[0], {}, "samples cannot be of type dict"),
        ([np.zeros(64)], {}, "Sample 1 is of type ndarray"),
        ([*samples(2), {"y": 1}], {}, "sample 3: the model has no input 'y'"),
        ([*samples(2), *samples(1, (1, 63))], {}, "sample 3"),
    ],
)
def test_bad_arguments_are_named(run, given, keywords, message):
    with pytest.raises(ortkit.OrtkitError, match=message):
        run(mlp(), given, **keywords)


@pytest.mark.parametrize(
    "name", ["model.onnx", "weights.bin", "absent/fast.onnx", "fast.json", "notes.txt"]
)
def test_an_output_that_must_not_be_written_is_refused_at_once(tmp_path, name):
    onnx.save(mlp(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    with pytest.raises(ortkit.OptionsError, match="Give another path"):
        optimize(tmp_path / "model.onnx", samples(3), tmp_path / name)


def test_external_weights_stay_external_and_replace_the_earlier_ones(run, tmp_path):
    (tmp_path / "old").mkdir()
    onnx.save(mlp(), path := tmp_path / "old" / "model.onnx", save_as_external_data=True)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    for seed in (1, 2):
        report = run(path, samples(30, seed=seed))
    assert len(list(tmp_path.glob("fast.onnx.*.data"))) == 1
    assert report.output_bytes == sum(file.stat().st_size for file in tmp_path.glob("fast*"))
    assert worst_cosine(mlp(), report.output, samples(9)) > 0.99
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_model_too_large_for_one_file_gets_two(run, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 10_000)
    report = run(mlp(), samples(30))
    assert len(list(tmp_path.iterdir())) == 2
    assert worst_cosine(mlp(), report.output, samples(9)) > 0.99


def test_a_block_is_left_whole():
    work = dict.fromkeys("abcd", 1)
    assert layers.in_blocks(work, ["bcx"]) == {("a",): 1, ("b", "c"): 2, ("d",): 1}


@pytest.mark.parametrize("fewest", [1, 2, 5, 30, 49])
def test_the_fewest_layers_to_leave_are_found(fewest):
    tried = []
    layers.close_in(50, lambda count: tried.append(count) or count >= fewest, lambda: True)
    assert fewest in tried
    assert len(tried) < 12


def test_ranking_finds_the_harmful_layers_in_few_trials():
    errors, trials = dict.fromkeys(map(str, range(200)), 0.001) | {"17": 5, "140": 3}, []

    def error_of(chosen):
        trials.append(chosen)
        return sum(map(errors.get, chosen))

    assert layers.rank(dict.fromkeys(errors, 1), error_of, lambda: True)[:2] == ["17", "140"]
    assert len(trials) < 40


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    graphs.save(mlp((64,) * 5, fragile=1), tmp_path / "model.onnx")
    np.save("rows.npy", np.concatenate([each["x"] for each in samples(45)]))

    def run(arguments):
        status = main(f"optimize model.onnx --provider cpu --inputs rows.npy {arguments}".split())
        out, err = capfd.readouterr()
        return status, " ".join(out.split()), err

    return run


def test_the_command_reports_in_text_and_json(command, tmp_path):
    status, out, err = command("--output fast.onnx")
    assert status == 0
    for expected in ("Read 45 samples", "a cosine of 0.99", "'product1': among", "Wrote fast.onnx"):
        assert expected in out
    assert "calibrating..." in err
    (tmp_path / "report.json").write_text(command("--output fast.onnx --json")[1])
    assert read_document(tmp_path / "report.json").passes == ("int8",)


def test_the_command_writes_a_page(command, tmp_path):
    pytest.importorskip("matplotlib")
    assert command("--output fast.onnx --html page.html")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert all(each in page for each in ("<svg", "Speed-up", "product1"))


def test_the_commands_exit_status_tells_no_gain_from_bad_usage(command, tmp_path):
    status, out, _ = command("--output fast.onnx --precision float32 --json")
    assert (status, json.loads(out)["output"]) == (1, None)
    assert not (tmp_path / "fast.onnx").exists()
    assert [command(each)[0] for each in ("", "--output model.onnx", "--output rows.npy")] == [
        2
    ] * 3
