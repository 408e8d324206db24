import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortkit.samples import search

LIGHT_CLASSIFIERS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def first_guess(workload, model):
    found = workload(model)
    assert not any(guess.startswith("rejected") for guess in found.guesses)
    return found


@pytest.mark.download
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm(workload, hub_model, file):
    found = first_guess(workload, hub_model(f"hf://Xenova/all-MiniLM-L6-v2/onnx/{file}"))
    feeds = found.feeds(77)
    assert feeds["input_ids"].shape[1] >= 16
    assert 30000 < feeds["input_ids"].max() < 30522
    assert feeds["attention_mask"].all()
    assert not feeds["token_type_ids"].any()
    assert found.shorten(feeds)[1].startswith("sequence_length")


@pytest.mark.download
def test_piper_speaks_for_a_real_length(workload, engine, hub_model, monkeypatch):
    monkeypatch.setattr(search, "MOST_SECONDS_PER_ITEM", math.inf)  # however slow the machine
    path = hub_model(PIPER)
    feeds = first_guess(workload, path).feeds()
    assert feeds["input_lengths"] == feeds["input"].shape[1]
    assert engine.session(path).run(feeds)["output"].size > 10_000


@pytest.mark.parametrize("path", LIGHT_CLASSIFIERS, ids=lambda path: path.stem)
def test_light_classifiers(workload, path):
    (note,) = first_guess(workload, path).notes
    assert note.shape == (1, 3, 224, 224)


def test_magika(workload):
    magika = pytest.importorskip("magika")
    path = next(Path(magika.__file__).parent.glob("models/*/model.onnx"))
    (values,) = first_guess(workload, path).feeds(4).values()
    assert values.shape[0] == 4
    assert 250 < values.max() <= 256


def test_a_scikit_learn_pipeline(workload, engine):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    colours = np.array([["red"], ["green"], ["blue"]] * 2)
    pipeline = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(colours, list("abcabc"))
    proto = skl2onnx.to_onnx(pipeline, colours, target_opset={"": 17, "ai.onnx.ml": 3})
    feeds = first_guess(workload, proto).feeds(50)
    assert set(engine.session(proto).run(feeds)["output_label"]) == set("abc")
