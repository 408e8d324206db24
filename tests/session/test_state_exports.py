"""State on real exports. `.ci/libraries` makes them, in the folder ORTKIT_TEST_EXPORTS."""

import os
from pathlib import Path

import numpy as np
import pytest

import manual
import reader

follow = reader.follow
pytestmark = pytest.mark.exports
equal = np.testing.assert_array_equal


@pytest.fixture
def exports():
    if "ORTKIT_TEST_EXPORTS" not in os.environ:
        pytest.skip("There are no exported models. Run .ci/libraries.")
    return Path(os.environ["ORTKIT_TEST_EXPORTS"])


@pytest.mark.parametrize("samples", list(manual.walks("exports")))
def test_a_reader_can_follow(samples, exports, follow):
    for name in ("distilgpt2", "whisper", "speech.wav"):
        Path(name).symlink_to(exports / name)
    follow(samples)


def as_past(outputs):
    return {n.replace("present", "past_key_values"): v for n, v in outputs.items() if n != "logits"}


def test_distilgpt2_equals_the_plain_loop(engine, exports):
    session = engine.session(exports / "distilgpt2")
    state, ids = session.stateful(), np.random.default_rng(0).integers(50_000, size=(2, 9))
    cache = dict.fromkeys(state.links.values(), np.zeros((2, 12, 0, 64), "f"))
    for end in (5, 6, 7, 9):
        feeds = {
            "input_ids": ids[:, state.length : end],
            "position_ids": np.int64([range(state.length, end)] * 2),
            "attention_mask": np.ones((2, end), np.int64),
        }
        expected = session.run(feeds | cache)
        cache = as_past(expected)
        equal(state.run(feeds)["logits"], expected["logits"])


def test_whispers_decoders_equal_the_plain_loop(engine, exports):
    first, later, merged = (
        engine.session(exports / "whisper" / f"decoder_{name}.onnx")
        for name in ("model", "with_past_model", "model_merged")
    )
    heard = {"encoder_hidden_states": np.random.default_rng(0).random((1, 1500, 384), "f")}
    start = heard | {"input_ids": np.int64([[50258, 50259]])}
    cache, separate, together = as_past(first.run(start)), later.stateful(), merged.stateful()
    separate.reset(as_past(first.run_tensors(start)))
    together.run(start)
    for token in (50359, 50363, 440):
        feeds = {"input_ids": np.int64([[token]])}
        expected = later.run(feeds | cache)
        cache |= as_past(expected)
        equal(separate.run(feeds)["logits"], expected["logits"])
        np.testing.assert_allclose(
            together.run(feeds | heard)["logits"], expected["logits"], 0, 1e-3
        )
