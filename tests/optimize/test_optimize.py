"""The search, its gate and its files, with real sessions and a made-up clock."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import decoders
import encoders
import graphs
import networks
import ortkit
from networks import mlp, samples
from ortkit.accuracy import metrics
from ortkit.cli import main
from ortkit.optimize import Speedup, layer_times, optimize, speed
from ortkit.report.reading import read_document
from ortkit.rewrite import saving
from ortkit.rewrite.editing import Editor
from ortkit.session import model_of


@pytest.fixture
def run(tmp_path):
    def run(model, given, **keywords):
        return optimize(model, given, tmp_path / "fast.onnx", provider="cpu", **keywords)

    return run


def worst_cosine(model, path, feeds):
    old, new = (onnxruntime.InferenceSession(each) for each in (model.SerializeToString(), path))
    return min(metrics.cosine(old.run(None, each)[0], new.run(None, each)[0]) for each in feeds)


def statuses(report):
    """Without the pass for float16 originals, where it has nothing to do."""
    found = ((each.name, each.status) for each in report.attempts)
    return dict(each for each in found if each != ("float32", "inapplicable"))


def test_the_bare_runtime_runs_the_result_as_it_did_the_original(run):
    model = mlp()
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    report = run(model, iter(samples(150)))
    assert statuses(report) == {"fusion": "inapplicable", "float16": "not faster", "int8": "kept"}
    assert (report.calibration_samples, report.judged_samples) == (50, 100)
    assert 0.99 < report.outputs[0].cosine < 1
    assert worst_cosine(model, report.output, samples(50, seed=2)) > 0.99
    onnx.checker.check_model(written := onnx.load(report.output))
    assert written.graph.input == model.graph.input
    assert written.graph.output == model.graph.output
    assert written.metadata_props == model.metadata_props
    assert report.output_bytes < report.original_bytes / 2


def in_float16(feeds):
    return [{name: array.astype(np.float16) for name, array in each.items()} for each in feeds]


def test_a_float16_original_gains_from_int8_and_keeps_its_dtypes(run):
    model = decoders.in_float16(mlp())
    report = run(model, in_float16(samples(150)))
    assert report.passes == ("float32", "int8")
    onnx.checker.check_model(written := onnx.load(report.output), full_check=True)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert worst_cosine(model, report.output, in_float16(samples(50, seed=2))) > 0.99


@pytest.mark.parametrize(("cost", "passes"), [(2, ("float32",)), (0.5, ())], ids=["CPU", "GPU"])
def test_a_float16_original_is_widened_only_where_that_is_faster(run, costs, cost, passes):
    costs["float16"] = cost
    assert run(decoders.in_float16(mlp()), None, precision="float32").passes == passes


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
        model, samples(150), tmp_path / "fast.onnx", provider=provider, precision=precision
    )
    assert list(report.left_alone) == ["product3"]
    assert "of its spread" in report.attempts[-1].reason
    assert worst_cosine(model, report.output, samples(50, seed=2)) > 0.99


def test_the_faster_precision_replaces_the_other(run, costs):
    costs["float16"] = 0.5
    assert statuses(run(mlp(), samples(150)))["float16"] == "replaced"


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
    report = run(mlp(), samples(150), precision="int8", **keywords)
    assert (report.output, statuses(report)["int8"]) == (None, status)
    assert (tmp_path / "fast.onnx").read_text() == "earlier"
    advice = {"unfinished": "Raise --budget", "inaccurate": "accept that", "not faster": "tune"}
    assert advice[status] in report.summary


@pytest.mark.parametrize(
    ("output", "given", "limits"),
    [
        ("logits", {}, {"min_kept": 0.99, "max_median_channel": 0.2}),
        ("logits", {"min_kept": 0.9}, {"min_kept": 0.9, "max_median_channel": 0.2}),
        ("embedding", {}, {"max_median_channel": 0.1}),
        ("embedding", {"tolerance": 9}, {"tolerance": 9, "max_median_channel": 0.1}),
        ("logits", {"min_cosine": 0.9}, {"min_cosine": 0.9}),
        ("logits", {"min_agreement": 0.8}, {"min_agreement": 0.8}),
    ],
)
def test_each_kind_of_output_has_its_default_limits(run, output, given, limits):
    found = vars(run(mlp(output=output), samples(150), precision="int8", **given).limits[output])
    assert {n: v for n, v in found.items() if v is not None and "worst" not in n} == limits


def test_an_output_that_agreement_says_nothing_of_is_still_judged(run):
    model = mlp(output="logits")
    model.graph.node.append(graphs.node("Identity", ["tanh1"], ["hidden"]))
    model.graph.output.append(graphs.tensor("hidden", ["n", 96]))
    assert run(model, samples(150), min_agreement=0.8).limits["hidden"].max_worst_channel == 0.2


@pytest.mark.parametrize(
    ("count", "keywords", "judged", "total"),
    [(1, {}, 100, 132), (131, {}, 100, 132), (300, {"min_agreement": 0.99}, 299, 331)],
)
def test_too_few_samples_allow_only_exact_passes(run, count, keywords, judged, total):
    model = mlp(output="logits")
    report = run(model, samples(count) * 3, **keywords)
    assert (report.output, list(statuses(report))) == (None, ["fusion"])
    assert f"Repeats left out: {2 * count}" in report.samples
    assert f"need {judged} samples" in report.summary
    assert f"at least {total} different samples" in report.summary
    assert "int8" in statuses(run(model, samples(total), budget=1e-6, **keywords))


def test_too_few_samples_still_allow_fusion(run):
    report = run(encoders.encoder(width=64), networks.sentences(6))
    assert report.passes == ("fusion",)
    assert "different samples in all" in report.warnings[0]


def test_the_budget_does_not_weaken_the_evidence(run):
    report = run(mlp(), samples(900), precision="int8", budget=1e-6)
    assert (report.judged_samples, report.outputs[0].samples) == (644, 644)


def test_a_judged_sample_beyond_the_calibrated_range_widens_it(run, costs, engine):
    costs |= {"Conv": 10, "QLinearConv": 1}
    given = samples(150, (1, 3, 8, 8))
    given[75]["x"] *= 3  # which is drawn for judging
    report = run(networks.convnet(), given, precision="int8", min_cosine=0.9)
    session = engine.session(report.output, provider="cpu")
    assert session.run(given[75])["features"].any()
    with pytest.raises(ortkit.LimitError, match="'x'"):
        session.run({"x": 10 * given[75]["x"]})


def recurrent():
    random, names = np.random.default_rng(0), {"u": 100, "w": 9, "v": 8}
    weights = {name: np.float32(random.normal(size=(64, 64)) / by) for name, by in names.items()}
    nodes = [
        graphs.node("MatMul", ["x", "u"], ["a"]),
        graphs.node("MatMul", ["state", "w"], ["b"]),
        graphs.node("Add", ["a", "b"], ["sum"]),
        graphs.node("Tanh", ["sum"], ["new_state"]),
        graphs.node("MatMul", ["new_state", "v"], ["y"]),
    ]
    ports = (
        [graphs.tensor(n, ["n", 64]) for n in ns] for ns in (("x", "state"), ("y", "new_state"))
    )
    return graphs.model(nodes, *ports, weights)


def test_a_recurrent_model_is_right_after_its_first_step(run, engine):
    report = run(recurrent(), samples(300), precision="int8")
    assert "with the state 'state' carried along" in report.samples
    old, new = (engine.session(e, provider="cpu").stateful() for e in (recurrent(), report.output))
    for feeds in samples(40, seed=2):
        assert metrics.cosine(old.run(feeds)["y"], new.run(feeds)["y"]) > 0.99


def test_a_float_input_that_the_samples_lack_is_asked_for(run):
    model = decoders.renamed(recurrent(), {"state": "noise", "new_state": "latent"})
    with pytest.raises(ortkit.InputError, match=r"lack 'noise'.*--link"):
        run(model, samples(150))
    assert run(model, samples(150), links={"latent": "noise"}).passes == ("int8",)
    assert list(statuses(run(model, samples(5), precision="float32"))) == ["fusion"]


def score(session):
    """Minus the error on new rows, with an offset so that a share of it means something."""
    rows = samples(1, (200, 64), seed=3)[0]
    right = onnxruntime.InferenceSession(mlp((64,) * 5, fragile=1).SerializeToString())
    return -1 - np.abs(session.run(rows)["embedding"] - right.run(None, rows)[0]).mean() / 2


def test_a_metric_replaces_the_default_limits(run):
    model = mlp((64,) * 5, fragile=1)
    report = run(model, samples(30), metric=score, precision="int8")
    assert list(report.left_alone) == ["product1"]
    assert report.metric.original == pytest.approx(-1)
    assert 0.99 < report.metric.kept < 1
    assert "The metric 'score' falls from -1 to" in report.attempts[-1].reason
    loose = float(report.versions[0].flags.removeprefix("--min-kept "))
    assert not run(model, samples(30), metric=score, min_kept=loose, precision="int8").left_alone


def test_a_version_that_makes_the_metric_raise_fails_and_the_search_goes_on(run):
    def strict(session):
        if (found := score(session)) < -1.01:
            raise ValueError("garbled")
        return found

    report = run(mlp((64,) * 5, fragile=1), samples(30), metric=strict, precision="int8")
    assert list(report.left_alone) == ["product1"]
    assert "raised ValueError: garbled" in report.versions[0].failure
    assert report.versions[0].flags == ""


def test_no_flag_selects_a_version_without_a_score(run):
    scores = itertools.chain([1], itertools.repeat(np.nan))
    report = run(mlp(), samples(30), metric=lambda session: next(scores), precision="int8")
    assert (report.output, {each.flags for each in report.versions}) == (None, {""})


def test_the_table_offers_no_limit_on_classes_for_an_embedding(run):
    report = run(mlp((64,) * 5, fragile=1), samples(150), precision="int8")
    assert report.versions[0].flags.startswith("--min-cosine ")


def test_a_metric_can_judge_float16_without_samples(run, costs):
    costs["float16"] = 0.5
    assert run(mlp(), None, metric=lambda session: 1).passes == ("float16",)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("score", "must be a function"),
        (lambda session: None, "must return one number"),
        (lambda session: np.nan, "no finite score for the original"),
        (lambda session: {}["label"], "raised KeyError: 'label'"),
    ],
)
def test_a_faulty_metric_is_named(run, metric, message):
    with pytest.raises(ortkit.OptionsError, match=message):
        run(mlp(), samples(9), metric=metric)


def operators(path):
    return [each.op_type for each in onnx.load(path).graph.node]


@pytest.mark.parametrize("pattern", ["product1", "middle/*", ["*dle/Mat?ul"]])
def test_keep_float_leaves_nodes_by_name(run, pattern):
    model = mlp()
    next(n for n in model.graph.node if n.output == ["product1"]).name = "middle/MatMul"
    report = run(model, samples(150), keep_float=pattern)
    assert report.left_alone == {"product1": "--keep-float names it"}
    assert operators(report.output).count("MatMul") == 1


def test_keep_float_follows_a_node_into_fused_attention(run, costs, engine):
    model, costs["float16"] = encoders.encoder(width=64), 0.5
    softmax = next(each for each in model.graph.node if each.op_type == "Softmax")
    for kept, dtype in (([], np.float16), (softmax.output, np.float32)):
        path = run(model, networks.sentences(60), precision="float16", keep_float=kept).output
        fused = next(n for n in onnx.load(path).graph.node if n.op_type == "MultiHeadAttention")
        assert engine.infer_shapes(path)[fused.output[0]].dtype == dtype


def test_keep_float_leaves_one_layer_of_those_that_compute_one_token(run):
    model = encoders.encoder(width=64)
    place = graphs.node("Constant", [], ["place"], value_int=0)
    head = graphs.node("MatMul", ["hidden", "w"], ["head"])
    first = graphs.node("Gather", ["head", "place"], ["first"], axis=1)
    model.graph.node.extend([place, head, first])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f"), "w"))
    del model.graph.output[:]
    model.graph.output.append(graphs.tensor("first", None))
    for layer in [each.output[0] for each in model.graph.node if each.op_type == "MatMul"][-2:]:
        report = run(model, networks.sentences(150), keep_float=layer, min_cosine=0.5)
        nodes = onnx.load(report.output).graph.node
        assert [n.output[0] for n in nodes if n.op_type == "MatMul"] == [f"{layer}/only for first"]
        assert report.left_alone == {layer: "--keep-float names it"}


@pytest.mark.parametrize(
    ("again", "is_trusted"),
    [((1.9, 1.8, 2), True), ((1.3, 0.9, 2), False), ((0.9, 0.5, 2), True), ((1, 0.9, 1.1), True)],
    ids=["a gain", "too noisy to tell", "noisy, and no gain", "clearly no gain"],
)
def test_the_last_timing_counts_unless_it_only_fails_to_tell(again, is_trusted):
    first, second = Speedup(2, 1.9, 2.1, 2, 1), Speedup(*again, 2, 1)
    assert speed.surest(second, first) == (second if is_trusted else first)


def test_keep_float_keeps_any_node_out_of_float16(run, costs):
    costs["float16"] = 0.5
    report = run(mlp(), samples(150), precision="float16", keep_float="tanh0")
    nodes = onnx.load(report.output).graph.node
    assert [each.input for each in nodes if each.output == ["tanh0"]] == [["sum0"]]


def test_the_flags_in_the_table_select_their_versions(run):
    model = mlp((64,) * 5, fragile=1)
    versions = run(model, samples(150), precision="int8").versions
    assert [each.written for each in versions].count(True) == 1
    assert {each.samples for each in versions} == {100}
    assert versions[0].failure
    name, value = versions[0].flags.split()
    again = run(model, samples(150), precision="int8", **{name[2:].replace("-", "_"): float(value)})
    assert [(each.name, each.written) for each in again.versions] == [("int8", True)]


def test_an_endless_iterable_that_reuses_its_array_is_cut_short(run, monkeypatch):
    monkeypatch.setattr("ortkit.optimize.requests._MOST_SAMPLES", 150)
    random, x = np.random.default_rng(0), np.empty((1, 64), np.float32)
    endless = ({"x": random.standard_normal(out=x, dtype=x.dtype)} for _ in itertools.count())
    assert run(mlp(), endless).judged_samples == 100


def test_samples_with_a_nan_are_named_and_so_is_the_layer_that_they_keep_in_float32(run):
    given = samples(150)
    for feeds in given[4:]:
        feeds["x"][0, 0] = np.nan
    report = run(mlp(), given, precision="int8")
    assert "hold a NaN: 146, first sample 5." in report.samples
    assert "'product0' cannot, as the samples gave it a NaN" in report.attempts[-1].reason


def test_without_samples_the_precision_is_kept(run):
    report = run(encoders.encoder(), None)
    assert (report.passes, report.outputs[0].agreement) == (("fusion",), "same")
    assert "Only passes that keep the precision" in report.warnings[0]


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
        (samples(3), {"keep_float": "prodcut1"}, "matches no node. Did you mean 'product1'"),
        (samples(3), {"links": {"embeding": "x"}}, "no output 'embeding'"),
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
        report = run(path, samples(150, seed=seed))
    assert len(list(tmp_path.glob("fast.onnx.*.data"))) == 1
    assert report.output_bytes == sum(file.stat().st_size for file in tmp_path.glob("fast*"))
    assert worst_cosine(mlp(), report.output, samples(9)) > 0.99
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_model_too_large_for_one_file_gets_two(run, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 10_000)
    report = run(mlp(), samples(150))
    assert len(list(tmp_path.iterdir())) == 2
    assert worst_cosine(mlp(), report.output, samples(9)) > 0.99


def test_a_version_that_cannot_pass_is_dropped_early_and_gets_no_figures(run):
    report = run(mlp(), samples(150), precision="int8", tolerance=1e-6)
    whole, *others = report.versions
    assert (whole.samples, whole.worst_channel > 0) == (100, True)
    assert {(e.samples, e.worst_channel, e.flags) for e in others} == {(16, None, "")}
    assert "(16 samples judged)" in others[0].failure
    assert f"would change too much. You can accept that with {whole.flags}," in report.summary


@pytest.mark.parametrize(("cost", "left"), [(50, {"product1": "it is slower in int8"}), (1, {})])
def test_a_layer_that_the_profile_finds_slower_is_left_if_a_race_agrees(
    run, monkeypatch, cost, left
):
    def time_layers(engine, options, feeds, names, base, version):
        return {name: 10 if version is base else 50 if name == "product1" else 1 for name in names}

    def race(before, after, requests, seconds, **_):
        nodes = onnx.load(model_of(after).original.source.path, load_external_data=False).graph.node
        ratio = 30 / (2 + (10 if any(each.op_type == "MatMul" for each in nodes) else cost))
        return Speedup(ratio, ratio, ratio, 30, 30 / ratio)

    monkeypatch.setattr(layer_times, "measure", time_layers)
    monkeypatch.setattr(speed, "measure", race)
    assert run(mlp(), samples(150), precision="int8").left_alone == left


def test_a_table_goes_to_int8_even_if_the_profile_finds_it_slower(run, monkeypatch):
    def time_layers(engine, options, feeds, names, base, version):
        tables = [name for name in names if base.graph.made_by[name].op_type == "Gather"]
        assert tables
        return {name: 10 if version is base else 20 if name in tables else 1 for name in names}

    def race(before, after, requests, seconds, **_):
        graph = onnx.load(model_of(after).original.source.path, load_external_data=False).graph
        tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
        kinds = {each.data_type for each in graph.initializer if each.name in tables}
        ratio = 2 if onnx.TensorProto.INT8 in kinds else 3
        return Speedup(ratio, ratio, ratio, ratio, 1)

    monkeypatch.setattr(layer_times, "measure", time_layers)
    monkeypatch.setattr(speed, "measure", race)
    model, texts = encoders.encoder(width=64), networks.sentences(150)
    report = run(model, texts, precision="int8", min_cosine=0.5)
    assert "int8" in report.passes
    assert "it is slower in int8" not in report.left_alone.values()


def test_a_pass_that_adds_nothing_to_its_base_is_not_judged(run, costs):
    costs |= {"MultiHeadAttention": 24.2, "float16": 0.985}  # only together are they a gain
    report = run(encoders.encoder(width=64), networks.sentences(60), precision="float16")
    assert (report.attempts[-1].reason, report.versions) == (
        "It is no faster than fusion alone.",
        (),
    )


def test_a_clear_gain_is_not_lost_to_a_noisy_race_of_its_base(run, monkeypatch):
    races = itertools.chain([(1.31, 0.8, 2.14)], itertools.repeat((1.64, 1.38, 1.95)))
    monkeypatch.setattr(speed, "measure", lambda *_, **__: Speedup(*next(races), 2, 1))
    report = run(encoders.encoder(width=64), networks.sentences(60), precision="int8")
    assert report.passes == ("fusion", "int8")


@pytest.mark.parametrize(("again", "gain"), [((1.5, 0.7, 3.2), 1.96), ((1, 0.9, 1.1), None)])
def test_the_last_race_overrules_a_clear_gain_unless_it_is_noisy(run, monkeypatch, again, gain):
    races = iter([(1.96, 1.8, 2.12), again])
    monkeypatch.setattr(speed, "measure", lambda *_, **__: Speedup(*next(races), 2, 1))
    report = run(mlp(), samples(150), precision="int8")
    assert (report.output and report.speedup.value) == gain


def test_a_wrong_exact_pass_is_dropped_and_the_others_start_again(run, monkeypatch):
    def spoil(model):
        editor = Editor(model, "wrong")
        editor.add("Identity", ["sum0"], "tanh0")
        return editor.finish()

    monkeypatch.setattr("ortkit.rewrite.passes.fusion.fold", spoil)
    report = run(mlp(), samples(150), precision="int8")
    assert statuses(report) == {"fusion": "inaccurate", "int8": "kept"}
    assert worst_cosine(mlp(), report.output, samples(9)) > 0.99


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what --metric adds is undone
    graphs.save(mlp((64,) * 5, fragile=1), tmp_path / "model.onnx")
    np.save("rows.npy", np.concatenate([each["x"] for each in samples(150)]))

    def run(arguments):
        status = main(f"optimize model.onnx --provider cpu --inputs rows.npy {arguments}".split())
        out, err = capfd.readouterr()
        return status, " ".join(out.split()), err

    return run


def test_the_command_reports_in_text_and_json(command, tmp_path):
    status, out, err = command("--output fast.onnx")
    assert status == 0
    for expected in (
        "Read 150 samples",
        "against spread",
        "to select it",
        "'product1': among",
        "Wrote fast.onnx",
    ):
        assert expected in out
    assert "fusion" not in out  # since the model has no attention
    assert "calibrating..." in err
    (tmp_path / "report.json").write_text(command("--output fast.onnx --json")[1])
    assert read_document(tmp_path / "report.json").passes == ("int8",)


def test_the_command_takes_a_metric_and_nodes_to_keep(command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "print('loading')\ndef f(session): return len(session.inputs)"
    )
    for address in ("mine.py:f", "mine:f"):
        flags = f"--output fast.onnx --metric {address} --keep-float product0 --json"
        report = json.loads(command(flags)[1])
        assert (report["metric"]["score"], list(report["left_alone"])) == (1, ["product0"])
    for address, cause in [
        ("mine.py", "FILE.py:NAME"),
        ("mine.py:g", "no function 'g'"),
        ("no.py:f", "no.py"),
    ]:
        status, _, err = command(f"--output fast.onnx --metric {address}")
        assert (status, cause in err) == (2, True)


def test_the_command_writes_a_page(command, tmp_path):
    pytest.importorskip("matplotlib")
    assert command("--output fast.onnx --html page.html")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert all(each in page for each in ("Speed against accuracy", "Speed-up", "product1"))


def test_the_commands_exit_status_tells_no_gain_from_bad_usage(command, tmp_path):
    status, out, _ = command("--output fast.onnx --precision float32 --json")
    assert (status, json.loads(out)["output"]) == (1, None)
    assert not (tmp_path / "fast.onnx").exists()
    assert [command(each)[0] for each in ("", "--output model.onnx", "--output rows.npy")] == [
        2
    ] * 3
