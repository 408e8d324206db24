"""Folders of several models, and the files that go with a model."""

import json
import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import ortkit
import translators
from networks import mlp, samples
from ortkit.cli import main
from ortkit.model.source import locate
from ortkit.optimize import Speedup, optimize, speed
from ortkit.optimize.decoding import Decoder, Generation
from ortkit.optimize.export import find_export
from ortkit.report.pages import lay_out
from ortkit.samples.companions import read_companion
from tokenizer import save_tokenizer
from translators import ENCODER, FIRST, LATER, MERGED, START

ALL = [ENCODER, MERGED, FIRST, LATER]
SOURCE, TARGET = np.int64([[2, 9, 30, 17, 3]]), [START, 11, 40, 7, 25]
FEW = [{"input_ids": np.random.default_rng(0).integers(50, size=(12, 6))}]  # in one batch


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """Every version is run once, and is then taken to be twice as fast."""

    def measure(before, after, requests, *_, **__):
        before.run(requests[0]), after.run(requests[0])
        return Speedup(2, 1.9, 2.1, 2, 1)

    monkeypatch.setattr(speed, "measure", measure)


@pytest.fixture
def texts(tmp_path):
    rows = np.random.default_rng(0).integers(46, size=(54, 6))
    (path := tmp_path / "texts.txt").write_text(
        "\n".join(" ".join(f"w{n}" for n in r) for r in rows)
    )
    return path


@pytest.fixture
def run(tmp_path, texts):
    def run(model, output="fast", given=texts, **keywords):
        keywords = {"provider": "cpu", "precision": "int8", "min_kept": 0.9} | keywords
        options = ortkit.Options(intra_threads=1)
        return optimize(model, given, tmp_path / output, options=options, **keywords)

    return run


def loaded(folder, stems):
    """The scores on the bare runtime."""

    def run(stem, known):
        session = onnxruntime.InferenceSession(folder / f"{stem}.onnx")
        outputs = session.run(None, {each.name: known[each.name] for each in session.get_inputs()})
        return dict(zip((each.name for each in session.get_outputs()), outputs, strict=True))

    return translators.scores(run, stems, SOURCE, TARGET)


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.parametrize(
    ("stems", "subfolder", "loaders"),
    [
        (ALL, "", [[MERGED], [FIRST, LATER], [FIRST]]),
        ([ENCODER, FIRST, LATER], "onnx", [[FIRST, LATER], [FIRST]]),
        ([ENCODER, FIRST], "", [[FIRST]]),
    ],
)
def test_every_file_that_a_loader_may_pick_is_rewritten(run, tmp_path, stems, subfolder, loaders):
    pytest.importorskip("tokenizers")
    old = translators.save(tmp_path / "old", stems, subfolder)
    shutil.copy(old / subfolder / f"{ENCODER}.onnx", old / subfolder / "encoder_model_fp16.onnx")
    before, report, new = contents(old), run(old), tmp_path / "fast"
    after = contents(new)
    assert contents(old) == before
    assert after.keys() == before.keys()
    assert {name.stem for name in after if after[name] != before[name]} == set(stems)
    assert report.rewritten == tuple(f"{stem}.onnx" for stem in stems)
    assert report.copied == ("encoder_model_fp16.onnx",)
    assert report.output_bytes == sum(len(v) for name, v in after.items() if name.stem in stems)
    assert [each.part for each in report.versions if each.written] == stems[:2]
    for stem in stems:
        one, other = (onnx.load(each / subfolder / f"{stem}.onnx").graph for each in (old, new))
        assert (one.input, one.output) == (other.input, other.output)
    for files in loaders:
        expected, actual = (loaded(each / subfolder, files) for each in (old, new))
        assert 0 < np.abs(actual - expected).max() < 0.1 * expected.std()


def test_a_file_that_is_not_the_merged_decoders_branch_is_only_copied(run, tmp_path):
    old = translators.save(tmp_path / "old", ALL)
    onnx.save(translators.decoder(has_past=True, seed=1), old / f"{LATER}.onnx")
    assert run(old, given=FEW, metric=len).copied == (f"{LATER}.onnx",)
    np.testing.assert_equal(*((e / f"{LATER}.onnx").read_bytes() for e in (old, tmp_path / "fast")))


def test_external_weights_keep_their_names_and_a_subfolder_gets_its_configs(run, tmp_path):
    old = translators.save(tmp_path / "old", ALL[:2], "onnx", save_as_external_data=True)
    (old / "private.json").write_text("{}")
    report = run(old / "onnx", given=FEW, metric=len)
    names = {file.name for file in old.rglob("*.*")} - {"private.json"}
    assert {file.name for file in (tmp_path / "fast").iterdir()} == names
    assert report.output_bytes < report.original_bytes
    np.testing.assert_allclose(
        *(loaded(e, [MERGED]) for e in (old / "onnx", tmp_path / "fast")), 0, 0.1
    )


def test_a_metric_gets_every_file_with_the_new_encoder_before_the_new_decoder(run, tmp_path):
    old, seen = translators.save(tmp_path / "old", ALL), []

    def metric(sessions):
        def run(stem, known):
            return sessions[stem].run({name: known[name] for name in sessions[stem].inputs})

        assert list(sessions) == ALL
        seen.append(translators.scores(run, [FIRST, LATER], SOURCE, TARGET))
        return 1

    report = run(old, given=FEW, metric=metric)
    assert report.metric.score == 1
    [limits] = (each for each in lay_out(report).sections[0].blocks if each.label == "Limits")
    assert limits.text[0] == "metric: 90% of the original's score"
    for scores, folder in ((seen[0], old), (seen[-1], tmp_path / "fast")):
        np.testing.assert_allclose(scores, loaded(folder, [FIRST, LATER]), atol=1e-5)


def test_the_command_writes_nothing_if_a_copy_fails(tmp_path, texts, capfd):
    pytest.importorskip("tokenizers")
    old = translators.save(tmp_path / "old", ALL[:2])
    (old / "vocab.txt").write_text("")
    (empty := tmp_path / "fast").mkdir()
    arguments = f"optimize {old} --inputs {texts} --output {empty} --precision int8 --min-kept 0.9"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "copy", lambda *_: (tmp_path / "absent").read_bytes())
        assert main(arguments.split()) == 2
    assert "Cannot write" in capfd.readouterr().err
    assert (sorted(tmp_path.iterdir()), contents(empty)) == ([empty, old, texts], {})
    assert main(arguments.split()) == 0
    out = " ".join(capfd.readouterr().out.split())
    assert all(each in out for each in ("decoded them greedily", "encoder_model: int8", "whole"))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("old", "own folder"),
        ("old/fast", "own folder"),
        ("notes", "not an empty folder"),
        ("texts.txt", "its samples"),
        ("absent/fast", "folder does not exist"),
        ("fast.onnx", "has to be a folder"),
    ],
)
def test_an_output_that_must_not_be_written_is_refused_at_once(run, tmp_path, output, message):
    save_tokenizer(tmp_path / "notes")
    with pytest.raises(ortkit.OptionsError, match=message):
        run(translators.save(tmp_path / "old", ALL[:2]), output)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "first token is not known"), ({"decoder_start_token_id": "x"}, "not valid")],
)
def test_faulty_settings_are_named(run, tmp_path, settings, message):
    old = translators.save(tmp_path / "old", ALL[:2])
    (old / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(ortkit.InputError, match=message):
        run(old)


WHISPER = {
    "lang_to_id": {"<|en|>": 4, "<|de|>": 5},
    "task_to_id": {"transcribe": 6, "translate": 7},
}
WHISPER |= {"no_timestamps_token_id": 3, "suppress_tokens": [9], "begin_suppress_tokens": [8]}


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, [0, 9, 9, 9, 9, 9]),
        ({"eos_token_id": [1, 9]}, [0, 9]),
        ({"forced_bos_token_id": 2, "bad_words_ids": [[9], [8, 1]]}, [0, 2, 8, 8, 8, 8]),
        (WHISPER | {"forced_decoder_ids": [[1, None], [2, 6]]}, [0, 5, 6, 3, 7, 8]),
        (WHISPER | {"language": "en", "task": "translate"}, [0, 4, 7, 3, 7, 8]),
    ],
)
def test_tokens_are_chosen_by_the_models_settings(settings, tokens):
    config = {"decoder_start_token_id": 0, "max_target_positions": 6, "suppress_tokens": None}
    rules, chosen = Generation(config, settings), [0]
    while not rules.is_finished(chosen):
        chosen.append(rules.choose(np.arange(10.0), len(chosen)))
    assert chosen == tokens


@pytest.mark.parametrize("takes_batches", [True, False])
@pytest.mark.parametrize("stem", [MERGED, FIRST])
def test_a_batch_of_unequal_texts_is_decoded_as_each_is_alone(engine, stem, takes_batches):
    proto = translators.merged() if stem == MERGED else translators.decoder(gives_cache=False)
    for each in () if takes_batches else proto.graph.input[:2]:
        each.type.tensor_type.shape.dim[0].dim_value = 1
    encoder, session = (engine.session(e, provider="cpu") for e in (translators.encoder(), proto))
    decoder, random = Decoder(session, None), np.random.default_rng(0)
    texts = [random.integers(50, size=(1, length)) for length in range(2, 14)]
    feeds = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in texts]
    contexts = [decoder.context(each, encoder.run(each)) for each in feeds]
    settings = {"decoder_start_token_id": START, "eos_token_id": list(range(0, 50, 4))}
    rules = Generation({"max_position_embeddings": 9}, settings)
    alone = [decoder.generate(session, [each], rules)[0] for each in contexts]
    assert len(set(map(len, alone))) > 1
    assert decoder.generate(session, contexts, rules) == alone


@pytest.mark.parametrize(
    ("keywords", "count", "is_cut"),
    [
        ({}, 132, True),
        ({"budget": 600}, 150, False),
        ({"budget": 1e-6}, 65, True),
        ({"budget": 1e-6, "min_cosine": 0.9}, 132, True),
    ],
)
def test_the_budget_bounds_the_rows_that_are_decoded(run, tmp_path, keywords, count, is_cut):
    old = translators.save(tmp_path / "old", ALL[:2])
    given = [{"input_ids": np.random.default_rng(0).integers(50, size=(150, 6))}]
    report = run(old, given=given, precision="float32", min_kept=None, **keywords)
    assert report.judged_samples == count
    assert ("A larger --budget" in report.samples) == is_cut


def test_a_file_that_cannot_be_copied_is_named_before_the_search(run, tmp_path, monkeypatch):
    old = translators.save(tmp_path / "old", ALL[:2])
    monkeypatch.setattr(os, "access", lambda path, _: path.name != "config.json")
    with pytest.raises(ortkit.OptionsError, match=r"holds config\.json, which cannot be copied"):
        run(old)


@pytest.mark.skipif(os.name == "nt", reason="making links takes a privilege")
def test_links_are_copied_as_files_unless_they_lead_back(tmp_path):
    old = translators.save(tmp_path / "old", ALL[:2])
    names = contents(old).keys() | contents(save_tokenizer(tmp_path / "data" / "more").parents[1])
    (old / "more").symlink_to(tmp_path / "data" / "more")
    (old / "more" / "back").symlink_to(old)
    find_export(old, new := tmp_path / "fast").write({}, new)
    assert contents(new).keys() == names
    assert not any(each.is_symlink() for each in new.rglob("*"))


def test_keep_float_keeps_a_value_of_that_name_in_every_decoder_file(run, tmp_path):
    old = translators.save(tmp_path / "old", [ENCODER, FIRST, LATER])
    report = run(old, given=FEW, metric=len, keep_float="word")
    assert len(report.rewritten) == 3
    for name in report.rewritten:
        graph = onnx.load(tmp_path / "fast" / name).graph
        tables = {each.input[0] for each in graph.node if each.op_type == "Gather"}
        (table,) = (each for each in graph.initializer if each.name in tables)
        assert table.data_type == onnx.TensorProto.FLOAT


def test_a_folder_with_one_model_is_copied_too(run, tmp_path):
    old = save_tokenizer(tmp_path / "old").parent
    onnx.save(mlp(), old / "model.onnx")
    assert run(old, given=samples(150)).rewritten == ("model.onnx",)
    assert contents(tmp_path / "fast").keys() == contents(old).keys()


def test_a_written_file_keeps_its_tokenizer_and_nothing_private(run, tmp_path, texts, capfd):
    pytest.importorskip("tokenizers")
    old = save_tokenizer(tmp_path / "old").parent
    onnx.save(translators.encoder(), old / "model.onnx")
    private = {"_name_or_path": str(tmp_path), "cache": str(tmp_path)}
    (old / "config.json").write_text(json.dumps(private | {"key": "secret", "vocab_size": 50}))
    (old / "preprocessor_config.json").write_text(json.dumps(private | {"size": 8}))
    (old / "tokenizer_config.json").write_text(json.dumps(private | {"model_max_length": 9}))
    run(old, "fast.onnx")
    shutil.rmtree(old)
    (tmp_path / "tokenizer.json").write_text("that of another model")
    names = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
    held = [read_companion(locate(new := tmp_path / "fast.onnx"), name) for name in names]
    assert held == [{"vocab_size": 50}, {"size": 8}, {"model_max_length": 9}]
    flags = f"--provider cpu --inputs {texts} --scenario single --iterations 2 --warmup 0"
    assert main(["bench", str(new), *flags.split()]) == 0
    assert "tokenised by tokenizer.json" in " ".join(capfd.readouterr().out.split())
