"""What the proof says of GroupQueryAttention, against merged and solo runs."""

import numpy as np
import onnxruntime
import pytest

import decoders
from ortkit.analysis.coupling import prove
from ortkit.lazy_model import Model
from ortkit.model.source import locate
from ortkit.runtime.loader import version


def proof(model, padding=None):
    analysis = Model(locate(model)).analysis()
    return prove(analysis, {port.name: 0 for port in analysis.ports}, padding or {})


def attention(model):
    return next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")


def request(model, seed, new, past, unused=0):
    random = np.random.default_rng(seed)
    mask = np.int64([[1] * (past + new - unused) + [0] * unused])
    feeds = {"input_ids": random.integers(0, 5, (1, new)), "attention_mask": mask}
    width = next(each.dims[1] for each in model.graph.initializer if each.name == "key")
    shape = (1, decoders.HEADS, past, width // decoders.HEADS)
    return feeds | {
        each.name: random.normal(size=shape).astype("f") for each in model.graph.input[2:]
    }


@pytest.mark.parametrize(("new", "past"), [(5, 0), (1, 6)])
def test_rows_of_different_lengths_get_their_solo_answers(new, past):
    model = decoders.grouped()
    found, session = proof(model), onnxruntime.InferenceSession(model.SerializeToString())
    requests = [request(model, seed, new, past, unused=seed) for seed in range(3)]
    assert not found.faults
    if new > 1 and version() < (1, 30):
        assert all(map(found.conditions.unmet, requests))
        return
    assert not any(map(found.conditions.unmet, requests))
    merged = session.run(None, {k: np.concatenate([r[k] for r in requests]) for k in requests[0]})
    for row, feeds in enumerate(requests):
        for together, alone in zip(merged, session.run(None, feeds), strict=True):
            np.testing.assert_allclose(together[row : row + 1], alone, rtol=1e-4, atol=1e-5)


def test_several_tokens_after_a_past_run_alone():
    model = decoders.grouped()
    assert "one new token" in proof(model).conditions.unmet(request(model, 0, new=3, past=4))


def test_padding_is_not_proved():
    padding = {"input_ids": {1: ("length", 0)}}
    assert "no mask is proved" in proof(decoders.grouped(), padding).faults["logits"]


def test_position_ids_are_not_proved():
    model = decoders.grouped()
    attention(model).input.extend(["", "", "input_ids"])
    assert "logits" in proof(model).faults


def test_a_total_length_taken_from_all_the_rows_is_not_proved():
    model = decoders.grouped()
    total = next(node for node in model.graph.node if node.output[0] == "total_length")
    total.CopyFrom(decoders.node("ReduceMax", ["counts"], ["total_length"], keepdims=0))
    assert "mixes the rows" in proof(model).faults["logits"]
