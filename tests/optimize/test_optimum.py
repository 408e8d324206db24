"""Optimum exports small models of real architectures, and loads what `optimize` makes of them."""

import numpy as np
import pytest

from ortkit.optimize import Speedup, optimize, speed

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]
TOKENS = {"vocab_size": 200, "decoder_start_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
TOKENS |= {"tie_word_embeddings": False}  # or a random model only repeats its first token


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """Models so small gain nothing, and a test must not depend on the clock."""
    monkeypatch.setattr(speed, "measure", lambda *_, **__: Speedup(2, 1.9, 2.1, 2, 1))


def t5(transformers, random):
    config = transformers.T5Config(
        d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2, **TOKENS
    )
    config.max_position_embeddings = 32
    ids = random.integers(3, 200, (9, 1, 12))
    feeds = [{"input_ids": each, "attention_mask": np.ones_like(each)} for each in ids]
    return transformers.T5ForConditionalGeneration(config), feeds


def whisper(transformers, random):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        d_model=64,
        bos_token_id=1,
        max_target_positions=32,
        begin_suppress_tokens=[1],
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **TOKENS,
    )
    feeds = [{"input_features": each} for each in random.standard_normal((9, 1, 80, 3000), "f")]
    return transformers.WhisperForConditionalGeneration(config), feeds


@pytest.mark.parametrize(
    ("make", "task", "loader", "is_merged"),
    [
        (t5, "text2text-generation", "ORTModelForSeq2SeqLM", True),
        (t5, "text2text-generation", "ORTModelForSeq2SeqLM", False),
        (whisper, "automatic-speech-recognition", "ORTModelForSpeechSeq2Seq", True),
    ],
)
def test_optimum_loads_the_new_folder_in_every_way(tmp_path, make, task, loader, is_merged):
    loader = getattr(pytest.importorskip("optimum.onnxruntime"), loader)
    import torch
    import transformers
    from optimum.exporters.onnx import onnx_export_from_model

    torch.manual_seed(0)
    model, feeds = make(transformers, np.random.default_rng(0))
    old, new, settings = tmp_path / "old", tmp_path / "new", {"no_post_process": not is_merged}
    onnx_export_from_model(model, old, task=f"{task}-with-past", do_validation=False, **settings)
    report = optimize(old, feeds, new, provider="cpu", precision="int8", metric=len)
    assert sorted(report.rewritten) == sorted(file.name for file in old.glob("*.onnx"))
    assert sorted(e.name for e in new.iterdir()) == sorted(e.name for e in old.iterdir())

    given = {
        name: torch.from_numpy(np.concatenate([e[name] for e in feeds[:2]])) for name in feeds[0]
    }
    given |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    texts = loader.from_pretrained(old).generate(**given).sequences.tolist()
    given["prefix_allowed_tokens_fn"] = lambda row, ids: [texts[row][len(ids)]]  # despite near-ties
    for way in ({}, {"use_merged": False}, {"use_merged": False, "use_cache": False}):
        expected, actual = (
            torch.stack(loader.from_pretrained(each, **way).generate(**given).logits)
            for each in (old, new)
        )
        assert 0 < (actual - expected).std() < 0.1 * expected.std()
