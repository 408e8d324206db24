"""Samples reach a model with its state carried along."""

from contextlib import closing

import numpy as np
import pytest

import decoders
from ortkit._util.spool import Spool
from ortkit.measure.samples import Player
from ortkit.model.source import locate
from ortkit.optimize.requests import read_requests
from ortkit.samples import InputFlags

IDS = np.random.default_rng(0).integers(0, decoders.VOCABULARY, (1, 9))


@pytest.fixture
def read(engine):
    def read(model, feeds, links=None):
        session = engine.session(model, provider="cpu")
        with closing(Spool()) as spool:
            requests = read_requests(locate(model), session, InputFlags(), feeds, links, spool)
            return session, requests, list(spool)

    return read


@pytest.mark.parametrize("kind", ["growing", "grouped", "merged"])
def test_a_text_is_a_prompt_and_then_single_tokens(read, kind):
    given = {"input_ids": IDS}
    if kind == "merged":
        given["encoder_hidden_states"] = np.ones((1, 3, decoders.WIDTH), np.float32)
    session, requests, [sample] = read(getattr(decoders, kind)(), [given])
    assert [step["input_ids"].shape[1] for step in sample.steps] == [5, 1, 1, 1, 1]
    assert (requests.timed, requests.generated) == ("a step of decoding", [])
    answer, state = Player(session.run, requests.links).answer(sample), session.stateful()
    logits = np.concatenate([state.run(step)["logits"] for step in sample.steps], axis=1)
    np.testing.assert_allclose(answer["logits"], logits, atol=1e-5)
    assert logits.shape[1] == max(value.shape[2] for n, value in answer.items() if n != "logits")


def test_an_encoders_output_is_never_made_up(read):
    assert read(decoders.merged(), [{"input_ids": IDS}])[1].generated == ["encoder_hidden_states"]


def test_chunks_form_streams_that_start_from_zeros(read):
    frames = decoders.frames(12, (1, 4), "u")
    model = decoders.cell()
    links = {model.graph.output[-1].name: model.graph.input[-1].name}
    session, requests, samples = read(model, frames, links)
    assert requests.streams == [range(4), range(4, 8), range(8, 12)]
    player, state = Player(session.run, requests.links), session.stateful(links)
    for number, (sample, feeds) in enumerate(zip(samples, frames, strict=True)):
        if number % 4 == 0:
            state.reset()
        answer = player.answer(sample)
        for name, value in state.run(feeds).items():
            np.testing.assert_allclose(answer[name], value, atol=1e-6)


def test_state_that_the_samples_give_is_used_as_it_is(read):
    model = decoders.cell()
    given = [
        feeds | {model.graph.input[-1].name: np.ones((1, 8), "f")}
        for feeds in decoders.frames(3, (1, 4), "u")
    ]
    _, requests, samples = read(model, given)
    assert (requests.links, requests.generated, len(requests.streams)) == ([], [], 3)
    assert samples[1].steps[0].keys() == given[1].keys()


def test_a_stream_keeps_its_repeats_and_has_no_gaps(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("ortkit.optimize.requests._MOST_SAMPLES", 6)
    model, levels = decoders.cell(), [1, 0, 0, 0, 2, 3, 4, 5, 6, 7, 8, 9]
    links = {model.graph.output[-1].name: model.graph.input[-1].name}
    np.savez(tmp_path / "chunks.npz", u=np.float32(levels)[:, None].repeat(4, 1))
    session, flags = engine.session(model, provider="cpu"), InputFlags(path=tmp_path / "chunks.npz")
    with closing(Spool()) as spool:
        read_requests(locate(model), session, flags, None, links, spool)
        assert [sample.steps[0]["u"].flat[0] for sample in spool] == levels[:6]
