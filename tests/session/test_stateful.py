"""A State gives what the plain loop gives, on the host and on a device."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import decoders
import graphs
import operators
import ortkit
from decoders import CELL_LINKS, check, empty_cache, frames, live, plain_loop, text_steps
from ortkit.errors import InputError, LimitError, RunError
from ortkit.runtime import NativeBinding
from ortkit.session.stateful import storage

each_decoder = pytest.mark.parametrize(
    "build", [decoders.growing, decoders.grouped, decoders.merged]
)
KEY = "past_key_values.0.key"


@pytest.fixture
def runs(monkeypatch):
    """The run options of each bound run."""
    seen, run = [], NativeBinding.run
    monkeypatch.setattr(NativeBinding, "run", lambda s, c=None: (seen.append(c), run(s, c))[1])
    return seen


@each_decoder
def test_decoding_equals_the_plain_loop(engine, provider, build, runs):
    session = engine.session(build(), provider=provider)
    state = session.stateful()
    assert set(state.links.values()) == set(empty_cache(session)) == set(state.tensors)
    for batch, lengths in ((1, (5, 1, 1, 3, 1, 1)), (3, (2, 1, 1)), (1, (1, 1))):
        runs.clear()
        check(state, session, text_steps(session, lengths, batch), empty_cache(session, batch))
        assert (state.length, len(runs)) == (sum(lengths), len(lengths))
        assert {each.device for each in state.tensors.values()} == {session.device}
        state.reset()
        assert state.length == 0


@each_decoder
def test_state_is_never_copied_after_the_first_step(engine, provider, build, monkeypatch):
    session = engine.session(build(), provider=provider)
    state, (first, *later) = session.stateful(), text_steps(session)
    state.run(first)
    monkeypatch.setattr(ortkit.plugin.provider.Provider, "copy", lambda *_: pytest.fail("copied"))
    for feeds in later:
        state.run(feeds)


def test_group_query_attention_has_one_buffer(engine, provider):
    session = engine.session(decoders.grouped(), provider=provider)
    state, seen = session.stateful(max_length=12), set()
    for feeds in text_steps(session):
        state.run(feeds)
        seen.add((live(state, KEY).address, live(state, KEY).shape))
    assert [shape for _, shape in seen] == [(1, 2, 12, 16)]


def test_a_cache_in_place_outgrows_its_buffer(engine, provider, monkeypatch):
    monkeypatch.setattr(storage, "_FIRST_CAPACITY", 4)
    session = engine.session(decoders.grouped(), provider=provider)
    state = session.stateful()
    check(state, session, text_steps(session, (3, 1, 1, 2, 5, 1)), empty_cache(session))
    assert live(state, KEY).shape[2] == 16


def test_a_growing_cache_reuses_its_memory(engine, provider):
    session = engine.session(decoders.growing(), provider=provider)
    state, addresses = session.stateful(), set()
    for feeds in text_steps(session, (40, *[1] * 20)):
        state.run(feeds)
        addresses.add(live(state, KEY).address)
    assert len(addresses) <= 4
    assert state.tensors[KEY].shape == (1, 2, 60, 16)


def test_the_branch_flag_may_be_fed(engine):
    session = engine.session(decoders.merged())
    state = session.stateful()
    for seed in (0, 1):  # a false flag starts again, with another cross-attention cache
        steps = enumerate(text_steps(session, seed=seed))
        flagged = [feeds | {"use_cache": np.array([number > 0])} for number, feeds in steps]
        check(state, session, flagged, empty_cache(session))


@pytest.mark.parametrize(
    ("build", "steps", "zeros"),
    [
        (decoders.lstm, frames(6, (2, 3, 4)), dict.fromkeys("ab", (1, 3, 8))),
        (decoders.cell, frames(6, (3, 4), "u"), {"a": (3, 8)}),
    ],
)
def test_recurrent_state(engine, provider, build, steps, zeros):
    session = engine.session(build(), provider=provider)
    state = session.stateful(CELL_LINKS if build is decoders.cell else None)
    check(state, session, steps, {name: np.zeros(shape, "f") for name, shape in zeros.items()})
    initial = {name: np.full(shape, 0.5, "f") for name, shape in zeros.items()}
    state.reset(initial)
    check(state, session, steps, initial)
    assert all((value == 0.5).all() for value in initial.values())
    assert state.length == 6


@each_decoder
def test_a_state_can_be_copied_to_another(engine, provider, build):
    session = engine.session(build(), provider=provider)
    first, second, steps = session.stateful(), session.stateful(), list(text_steps(session))
    for feeds in steps[:3]:
        first.run(feeds)
    second.reset(first.tensors)
    first.reset(first.tensors)
    assert first.length == second.length == 7
    second.reset(second.tensors)
    assert second.length == 7
    expected = list(plain_loop(session, steps, empty_cache(session), first.links))
    for state in (first, second):
        for feeds, wanted in zip(steps[3:], expected[3:], strict=True):
            np.testing.assert_allclose(state.run(feeds)["logits"], wanted["logits"], 1e-4, 1e-5)


def test_an_unlinked_input_can_be_kept(engine, provider):
    session = engine.session(decoders.merged(), provider=provider)
    steps, state, plain = list(text_steps(session)), session.stateful(), session.stateful()
    state.reset({"encoder_hidden_states": steps[0]["encoder_hidden_states"]})
    for feeds in steps:
        given = state.run({"input_ids": feeds["input_ids"]})
        np.testing.assert_array_equal(given["logits"], plain.run(feeds)["logits"])
    state.reset()
    with pytest.raises(InputError, match="'encoder_hidden_states' is missing"):
        state.run({"input_ids": steps[0]["input_ids"]})


@each_decoder
def test_failed_steps_leave_the_state_as_it_was(engine, provider, build):
    session = engine.session(build(), provider=provider)
    state, steps = session.stateful(max_length=10), list(text_steps(session))
    too_long = list(text_steps(session, (10, 11)))[1]
    expected = plain_loop(session, steps, empty_cache(session), state.links)
    for feeds, wanted in zip(steps, expected, strict=True):
        with pytest.raises(LimitError, match="max_length is 10"):
            state.run(too_long)
        with pytest.raises(InputError, match="must be int64"):
            state.run(feeds | {"input_ids": feeds["input_ids"].astype("f")})
        if provider == "cpu":  # elsewhere an id is checked only against a table outside any If
            with pytest.raises(RunError):
                state.run(feeds | {"input_ids": feeds["input_ids"] + 1000})
        np.testing.assert_allclose(state.run(feeds)["logits"], wanted["logits"], 1e-4, 1e-5)
    assert state.length == 10


def test_a_failure_after_rewinding_leaves_the_state_as_it_was(engine):
    session = engine.session(decoders.grouped())
    state, steps = session.stateful(), list(text_steps(session))
    logits = [state.run({"input_ids": feeds["input_ids"]})["logits"] for feeds in steps]
    state.rewind(4)
    with pytest.raises(RunError):
        state.run({"input_ids": np.int64([[1000]])})
    np.testing.assert_array_equal(state.run(steps[2])["logits"], logits[2])


def test_max_length_counts_the_steps_of_a_fixed_state(engine):
    state = engine.session(decoders.cell()).stateful(CELL_LINKS, max_length=2)
    with pytest.raises(LimitError, match="3 steps, and max_length is 2"):
        list(map(state.run, frames(3, (1, 4), "u")))


@each_decoder
def test_states_are_independent_across_threads(engine, provider, build):
    session = engine.session(build(), provider=provider)

    def decode(seed):
        steps = text_steps(session, (2 + seed, *[1] * 8), seed=seed)
        check(session.stateful(), session, steps, empty_cache(session))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(decode, range(4)))


def test_a_shape_that_cannot_be_foreseen(engine, provider):
    nodes = [
        graphs.node("Concat", ["seen", "x"], ["both"], axis=0),
        graphs.node("Unique", ["both"], ["distinct"]),
        graphs.node("ReduceSum", ["distinct"], ["y"]),
    ]
    inputs = [graphs.tensor(name, [None]) for name in ("x", "seen")]
    outputs = [graphs.tensor("y", [1]), graphs.tensor("distinct", [None])]
    session = engine.session(graphs.model(nodes, inputs, outputs), provider=provider)
    state = session.stateful({"distinct": "seen"})
    with pytest.raises(InputError, match=r"'seen'.* axis 0 .*initial"):
        state.run({"x": np.float32([1])})
    state.reset({"seen": np.float32([9])})
    sums = [state.run({"x": np.float32([x])})["y"].item() for x in (9, 1, 1, 2, 3, 3)]
    assert sums == [9, 10, 10, 12, 15, 15]


def test_a_default_is_the_initial_state(engine, provider):
    proto, start = decoders.cell(), np.full((1, 8), 0.25, "f")
    proto.graph.initializer.append(graphs.numpy_helper.from_array(start, "a"))
    session = engine.session(proto, provider=provider)
    state = session.stateful({"b": "a"})
    for _ in range(2):
        check(state, session, frames(3, (1, 4), "u"), {"a": start})
        state.reset()


def test_a_model_that_no_binding_can_serve(engine, provider):
    proto = decoders.cell()
    proto.graph.node.append(graphs.node("Cast", ["y"], ["text"], to=8))
    proto.graph.output.append(graphs.tensor("text", [None, 3], object))
    session = engine.session(proto, provider=provider)
    state, steps = session.stateful(CELL_LINKS), frames(4, (2, 4), "u")
    expected = plain_loop(session, steps, {"a": np.zeros((2, 8), "f")}, state.links)
    for feeds, wanted in zip(steps, expected, strict=True):
        assert state.run(feeds)["text"].tolist() == wanted["text"].tolist()
    assert list(state.run(steps[0], ["y"])) == ["y"]


@pytest.mark.parametrize("rows", [2, 2**17])  # only small results are copied
def test_results_of_any_dtype_outlive_later_steps_and_the_session(engine, rows):
    proto = decoders.cell()
    proto.graph.node.append(graphs.node("Cast", ["y"], ["brief"], to=TensorProto.BFLOAT16))
    proto.graph.output.append(helper.make_tensor_value_info("brief", TensorProto.BFLOAT16, None))
    session, steps = engine.session(proto), frames(3, (rows, 4), "u")
    expected = list(plain_loop(session, steps, {"a": np.zeros((rows, 8), "f")}, {"b": "a"}))
    got = list(map(session.stateful({"b": "a"}).run, steps))
    session.close()
    gc.collect()
    for actual, wanted in zip(got, expected, strict=True):
        for name, value in wanted.items():
            np.testing.assert_array_equal(actual[name], value, strict=True)


def test_a_model_with_a_python_kernel():
    nodes = [operators.custom("Mix", ["x", "state"], ["y", "new_state"])]
    inputs = [graphs.tensor(name, ["n", 4]) for name in ("x", "state")]
    outputs = [graphs.tensor(name, ["n", 4]) for name in ("y", "new_state")]
    with ortkit.Engine(operators=[operators.MIX]) as engine:
        session = engine.session(operators.model(nodes, inputs, outputs))
        check(session.stateful(), session, frames(3, (2, 4)), {"state": np.zeros((2, 4), "f")})


def test_a_scattered_cache_has_one_buffer(engine):
    try:
        session = engine.session(decoders.scattered())
    except ortkit.ModelError:
        pytest.skip("This runtime has no TensorScatter.")
    ids = enumerate(text_steps(session, [1] * 5))
    steps = [feeds | {"position": np.array([number], np.int64)} for number, feeds in ids]
    state = session.stateful()
    state.run(steps[0])
    address = live(state, "past").address
    first = {"past": state.tensors["past"].to_numpy()}
    check(state, session, steps[1:], first)
    assert live(state, "past").address == address
    with pytest.raises(InputError, match=r"'position' is \[99\].* must be \[5\]"):
        state.run(steps[0] | {"position": np.array([99], np.int64)})
    with pytest.raises(RunError):
        state.run({"input_ids": np.int64([[1000]])})
    with pytest.raises(RunError, match="Call reset"):
        state.run(steps[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.stateful({"a": "b"}), "no output 'a'. It goes from outputs to inputs"),
        (lambda s: s.stateful({"b": "aa"}), "Did you mean 'a'"),
        (lambda s: s.stateful({"b": "u"}), "cannot be fed as 'u'"),
        (lambda s: s.stateful({"b": "a", "y": "a"}), "Keep one"),
        (lambda s: s.stateful(), r"Only shapes.*links=\{'b': 'a'\}"),
        (lambda s: s.stateful({}), "links is a dict"),
        (lambda s: s.stateful(CELL_LINKS, max_length=0), "max_length must be"),
        (lambda s: s.stateful(CELL_LINKS, max_length=2.5), "max_length must be"),
        (lambda s: s.stateful(CELL_LINKS).run([1]), "Feeds are a dict"),
        (lambda s: s.stateful(CELL_LINKS).run({"a": np.zeros((1, 8), "f")}), "'a' is state"),
        (lambda s: s.stateful(CELL_LINKS).run({}, ["b"]), r"tensors\['a'\]"),
        (lambda s: s.stateful(CELL_LINKS).reset({"b": 0}), "Give 'b' as 'a'"),
        (lambda s: s.stateful(CELL_LINKS).reset({"a": np.zeros((1, 7), "f")}), "must have shape"),
    ],
)
def test_mistakes(engine, call, message):
    with pytest.raises(InputError, match=message):
        call(engine.session(decoders.cell()))


@pytest.mark.parametrize(
    ("build", "given", "lacking"),
    [
        (decoders.merged, "past_key_values.0.decoder.key", "0.encoder.key"),
        (decoders.grouped, KEY, "0.value"),
    ],
)
def test_a_part_of_a_cache_cannot_start_a_decoder(engine, build, given, lacking):
    with pytest.raises(InputError, match=f"lacks 'past_key_values.{lacking}'"):
        engine.session(build()).stateful().reset({given: np.zeros((1, 2, 3, 16), "f")})


def test_closing(engine):
    session = engine.session(decoders.cell())
    state, dropped = session.stateful(CELL_LINKS), weakref.ref(session.stateful(CELL_LINKS))
    state.run(*frames(1, (1, 4), "u"))
    kept, values = state.tensors["a"], state.tensors["a"].to_numpy()
    gc.collect()
    assert dropped() is None
    session.close()
    for call in (state.reset, session.stateful, lambda: state.run({})):
        with pytest.raises(ortkit.ClosedError):
            call()
    np.testing.assert_array_equal(kept.to_numpy(), values)
