"""`optimize` on a real model."""

from pathlib import Path

import pytest

import ortkit
from ortkit.accuracy.metrics import cosine
from ortkit.model.source import locate
from ortkit.optimize import Speedup, speed
from ortkit.samples.sets import read_samples
from ortkit.session import analysis_of

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SENTENCES = Path(__file__).parents[2] / "examples" / "sentences.txt"


@pytest.mark.download
def test_minilm_keeps_its_accuracy_on_unseen_sentences_and_still_batches(
    cli, engine, hub_model, tmp_path, monkeypatch
):
    hub_model(MINILM)
    monkeypatch.setattr(speed, "measure", lambda *_, **__: Speedup(2, 2, 2, 2, 1))
    lines, output = SENTENCES.read_text("utf-8").splitlines(), tmp_path / "fast.onnx"
    for name, some in (("seen.txt", lines[:50]), ("unseen.txt", lines[50:])):
        (tmp_path / name).write_text("\n".join(some), "utf-8")
    flags = ("--provider", "cpu", "--precision", "int8", "--json")
    ran = cli("optimize", MINILM, "--inputs", tmp_path / "seen.txt", "--output", output, *flags)
    assert ran.json["passes"] == ["fusion", "int8"], ran.json["attempts"]
    original = engine.session(MINILM, provider="cpu")
    requests = [
        s.feeds
        for s in read_samples(tmp_path / "unseen.txt", locate(MINILM), analysis_of(original))
    ]
    batching = ortkit.Batching(pad={"sequence_length": 0})
    pool = engine.pool(output, provider="cpu", batching=batching)
    for feeds, outputs in zip(requests, pool.map(requests), strict=True):
        assert cosine(*original.run(feeds).values(), *outputs.values()) > 0.99
    assert pool.stats().solo_reason is None
    assert pool.stats().padded_cells
