import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pluggy
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
from graphs import node, tensor
from ortkit import TensorSpec
from producers import Legacy

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def two_outputs():
    nodes = [node("Neg", ["x"], ["neg"]), node("Relu", ["x"], ["relu"])]
    outputs = [tensor(name, ["n", 4]) for name in ("neg", "relu")]
    return graphs.model(nodes, [tensor("x", ["n", 4])], outputs)


def test_specs_tell_named_unknown_and_absent_dims_apart(engine):
    shapes = {"named": ["n", 4], "blank": [None, -1, "?"], "scalar": [], "rankless": None}
    values = [tensor(name, shape) for name, shape in shapes.items()]
    assert engine.session(graphs.model([], values, values)).inputs == {
        "named": TensorSpec(("n", 4), np.float32),
        "blank": TensorSpec((None, None, None), np.float32),
        "scalar": TensorSpec((), np.float32),
        "rankless": TensorSpec(None, np.float32),
    }


def test_outputs_can_be_chosen(engine, provider):
    session = engine.session(two_outputs(), provider=provider)
    assert list(session.run({"x": X})) == ["neg", "relu"]
    assert list(session.run({"x": X}, ["relu", "neg", "relu"])) == ["relu", "neg"]
    assert list(session.run_tensors({"x": X}, "relu")) == ["relu"]
    with pytest.raises(ortkit.InputError, match=r"no output 'rleu'\. Did you mean 'relu'"):
        session.run({"x": X}, ["rleu"])
    with pytest.raises(ortkit.InputError, match="outputs is empty"):
        session.run({"x": X}, [])


@pytest.mark.parametrize("count", [1, 100_000])
def test_results_are_the_callers_to_keep(engine, provider, count):
    session = engine.session(graphs.double(), provider=provider)
    x = np.ones((count, 4), np.float32)
    array, kept = session.run({"x": x})["y"], session.run_tensors({"x": x})["y"]
    session.run({"x": 5 * x})
    session.run_tensors({"x": 5 * x})
    session.close()
    assert (array == 2).all()
    assert (kept.to_numpy() == 2).all()
    assert array.flags.writeable


def test_models_chain_on_the_device(engine, provider):
    first, second = (engine.session(graphs.double(), provider=provider) for _ in range(2))
    between = first.run_tensors({"x": X})["y"]
    assert between.device == first.device == engine.device(provider)
    assert_array_equal(second.run({"x": between})["y"], 4 * X)
    assert first.placement()[provider] >= 1


@pytest.mark.webgpu
def test_a_tensor_on_another_device_is_refused_with_the_fix(engine):
    x = engine.device("webgpu").from_host(X)
    with pytest.raises(ortkit.InputError, match=r"on webgpu.*tensor\.to\(session\.device\)"):
        engine.session(graphs.double(), provider="cpu").run({"x": x})


def test_threads_get_their_own_answers(engine, provider):
    session = engine.session(graphs.double(), provider=provider)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda i: session.run({"x": X + i})["y"], range(200)))
    assert_array_equal(results, [2 * (X + i) for i in range(200)])


def test_steady_state_runs_make_no_pluggy_call(engine, provider, monkeypatch):
    session = engine.session(graphs.double(), provider=provider)
    binding, pad = session.bind({"x": X}, {"y": X.copy()}), session.scratchpad()
    feeds = [{"x": x} for x in (X, Legacy(X), session.device.from_host(X))]
    calls, call = [], pluggy.HookCaller.__call__
    monkeypatch.setattr(
        pluggy.HookCaller,
        "__call__",
        lambda hook, **given: calls.append(hook) or call(hook, **given),
    )
    for feed in feeds:
        for run in (session.run, session.run_tensors, pad.run):
            run(feed)
        binding.run()
    assert calls == []
    engine.session(graphs.double(), provider=provider)
    assert calls, "the spy sees nothing"


def test_everything_refuses_use_after_close(engine):
    with engine.session(graphs.double()) as session:
        binding, pad = session.bind({"x": X}), session.scratchpad()
    session.close()
    feeds = {"x": X}
    for use in (session.run, session.run_tensors, session.bind, pad.run):
        with pytest.raises(ortkit.ClosedError):
            use(feeds)
    for use in (binding.run, session.scratchpad, session.placement, session.shrink_memory):
        with pytest.raises(ortkit.ClosedError):
            use()


def test_pickling_says_what_to_send_instead(engine):
    with pytest.raises(ortkit.OrtkitError, match=r"Session cannot be pickled.*Options"):
        pickle.dumps(engine.session(graphs.double()))


def test_a_session_can_be_rebuilt_from_its_pickled_options(engine):
    first = engine.session(graphs.double(), intra_threads=1, dims={"n": 2}, mem_arena=False)
    second = ortkit.Engine().session(graphs.double(), pickle.loads(pickle.dumps(first.options)))
    assert second.options == first.options
    assert second.inputs["x"].shape == (2, 4)


def test_metadata(engine):
    proto = graphs.double()
    assert engine.session(proto).metadata == {}
    graphs.helper.set_model_props(proto, {"sample_rate": "22050"})
    assert engine.session(proto).metadata == {"sample_rate": "22050"}
