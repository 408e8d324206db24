"""Steps of one shape: in place, and replayed under `capture_graph`."""

import numpy as np
import pytest

import decoders
from decoders import check, empty_cache, frames, plain_loop, text_steps
from mock_cuda import needs_capture
from ortkit.session import replayed_runs
from ortkit.session.replay.captured import CapturedGraph

each_replaying_provider = pytest.mark.parametrize(
    "provider",
    [
        pytest.param("webgpu", marks=pytest.mark.webgpu),
        pytest.param("cuda", marks=[pytest.mark.cuda, needs_capture]),
    ],
)
KEY = "past_key_values.0.key"


@each_replaying_provider
@pytest.mark.parametrize("capture_graph", [True, "all"])
def test_steps_of_one_shape_are_replayed(engine, provider, capture_graph):
    session = engine.session(decoders.cell(), provider=provider, capture_graph=capture_graph)
    plain = engine.session(decoders.cell(), provider=provider)
    state = session.stateful(decoders.CELL_LINKS)
    for rows in (2, 2, 3):
        before = replayed_runs(session)
        check(state, plain, frames(16, (rows, 4), "u"), {"a": np.zeros((rows, 8), "f")})
        assert replayed_runs(session) - before >= 8
        state.reset()


@each_replaying_provider
def test_a_replay_that_differs_leaves_the_state_right(engine, provider, monkeypatch):
    monkeypatch.setattr(CapturedGraph, "_upload", lambda *arguments: None)
    session = engine.session(decoders.cell(), provider=provider, capture_graph=True)
    plain = engine.session(decoders.cell(), provider=provider)
    with pytest.warns(RuntimeWarning, match="not replayed"):
        check(
            session.stateful(decoders.CELL_LINKS),
            plain,
            frames(9, (2, 4), "u"),
            {"a": np.zeros((2, 8), "f")},
        )
    assert replayed_runs(session) == 0


@pytest.mark.cuda
@needs_capture
def test_decoding_is_replayed_although_the_mask_grows(engine):
    proto = decoders.in_float16(decoders.grouped())
    session = engine.session(proto, provider="cuda", capture_graph=True)
    plain = engine.session(proto, provider="cuda")
    check(session.stateful(), plain, text_steps(plain, (5, *[1] * 12)), empty_cache(plain), 0.05)
    assert replayed_runs(session) >= 4


def fixed_steps(session):
    for feeds in text_steps(session, (5, *[1] * 12)):
        mask = feeds["attention_mask"]
        yield feeds | {"attention_mask": np.pad(mask, [(0, 0), (0, 24 - mask.shape[1])])}


def check_a_fixed_cache(state, plain, tolerance=1e-3):
    zeros = dict.fromkeys(state.links.values(), np.zeros((1, 2, 24, 16), plain.inputs[KEY].dtype))
    addresses, steps = set(), list(fixed_steps(plain))
    for feeds, wanted in zip(steps, plain_loop(plain, steps, zeros, state.links), strict=True):
        logits = state.run(feeds)["logits"]
        np.testing.assert_allclose(logits, wanted["logits"], tolerance, tolerance / 10)
        addresses.add(decoders.live(state, KEY).address)
    assert len(addresses) == 1


def test_a_cache_of_fixed_length_has_one_buffer(engine, provider):
    session = engine.session(decoders.grouped_and_fixed(), provider=provider)
    check_a_fixed_cache(
        session.stateful(), engine.session(decoders.grouped_and_fixed(), provider="cpu")
    )


@each_replaying_provider
def test_a_cache_of_fixed_length_is_replayed_in_place(engine, provider):
    proto, reference, tolerance = decoders.grouped_and_fixed(), "cpu", 1e-3
    if provider == "cuda":
        proto, reference, tolerance = decoders.in_float16(proto), "cuda", 0.05
    session = engine.session(proto, provider=provider, capture_graph=True)
    check_a_fixed_cache(session.stateful(), engine.session(proto, provider=reference), tolerance)
    assert replayed_runs(session) >= 8
