"""Models that other people made must benchmark from their path alone."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/"
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


@pytest.fixture
def bench(cli, monkeypatch):
    # Or a busy machine would leave scenarios out, to end the whole run in time.
    monkeypatch.setattr("ortkit.bench.budget._RUN_SECONDS", 3600)

    def run(model):
        ran = cli("bench", model, "--json")
        assert ran.status == 0, ran.err
        return ran.json

    return run


def scenarios(report):
    return {result["scenario"] for result in report["results"]}


def scratchpad_outputs(report):
    return report["findings"][-1]["values"]["outputs"]


@pytest.mark.download
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm(bench, hub_model, file):
    hub_model(MINILM + file)
    report = bench(MINILM + file)
    assert scenarios(report) == {"single", "batch", "coarse", "scratchpad"}
    assert all(note["shape"][1] >= 16 for note in report["inputs"])
    assert scratchpad_outputs(report) == "match"


@pytest.mark.download
def test_piper(bench, hub_model):
    hub_model(PIPER)
    report = bench(PIPER)
    assert scenarios(report) >= {"single", "scratchpad"}
    assert scratchpad_outputs(report) == "random"
    plain_run = report["results"][-2]
    assert plain_run["allocated_bytes"] / plain_run["items"] > 4 * 22_050  # a second of audio


@pytest.mark.slow
def test_magika(bench):
    if (package := find_spec("magika")) is None:
        pytest.skip("magika is not installed")
    report = bench(max(Path(package.origin).parent.rglob("model.onnx")))
    assert scenarios(report) == {"single", "batch", "scratchpad"}
    assert scratchpad_outputs(report) == "match"


@pytest.mark.slow
@pytest.mark.parametrize("model", LIGHT, ids=lambda path: path.stem)
def test_light_classifier(bench, model):
    report = bench(model)
    assert scenarios(report) == {"single", "scratchpad"}
    assert [note["shape"] for note in report["inputs"]] == [[1, 3, 224, 224]]
    assert scratchpad_outputs(report) == "match"


@pytest.mark.slow
def test_scikit_learn_export(bench, tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.linear_model import LogisticRegression

    rows = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    classifier = LogisticRegression().fit(rows, ["cat", "dog", "eel"] * 10)
    proto = skl2onnx.to_onnx(classifier, rows[:1], target_opset=17)
    report = bench(graphs.save(proto, tmp_path / "classifier.onnx"))
    assert scenarios(report) == {"single", "batch", "scratchpad"}
    assert scratchpad_outputs(report) == "match"
