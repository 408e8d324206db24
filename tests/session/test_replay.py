"""`capture_graph` on the providers that really capture."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.parser import parse_model

import graphs
import ortkit
from mock_cuda import needs_capture
from ortkit.runtime import NativeBinding
from ortkit.session import replayed_runs
from ortkit.session.replay import loading, runner
from ortkit.session.replay.captured import CapturedGraph

equal = np.testing.assert_array_equal


@pytest.fixture(
    params=[
        pytest.param("webgpu", marks=pytest.mark.webgpu),
        pytest.param("cuda", marks=[pytest.mark.cuda, needs_capture]),
    ]
)
def provider(request):
    return request.param


@pytest.fixture
def session(engine, provider):
    return engine.session(sum_times_x(), provider=provider, capture_graph="all")


def sum_times_x():
    nodes = [graphs.node("Add", ["x", "b"], ["t"]), graphs.node("Mul", ["t", "x"], ["y"])]
    inputs = [graphs.tensor(name, ("n", 4)) for name in "xb"]
    return graphs.model(nodes, inputs, [graphs.tensor(name, ("n", 4)) for name in "yt"])


def check(run, rows, x, b=1):
    feeds = {"x": np.full((rows, 4), x, np.float32), "b": np.full((rows, 4), b, np.float32)}
    results = run(feeds)
    equal(results["y"], np.full((rows, 4), (x + b) * x, np.float32), strict=True)
    return results


def window():
    """Twice a slice of x."""
    nodes = [
        graphs.node("Slice", ["x", "start", "end"], ["t"]),
        graphs.node("Add", ["t", "t"], ["y"]),
    ]
    inputs = [
        graphs.tensor("x", (8,)),
        *(graphs.tensor(n, (1,), np.int64) for n in ("start", "end")),
    ]
    return graphs.model(nodes, inputs, [graphs.tensor("y", ("m",))])


def window_at(start):
    return {"x": np.arange(8, dtype="f"), "start": np.array([start]), "end": np.array([start + 2])}


def test_shapes_that_recur_are_replayed_beside_others(session):
    kept = [check(session.run, rows, x) for x in range(12) for rows in (2, 5)]
    assert replayed_runs(session) >= 16
    for x in range(6):
        for rows in (2, 10 + x, 5):
            check(session.run, rows, x)
    equal(kept[-1]["y"], 12 * 11)
    assert len(session._runner._graphs) == 2


def test_scratchpads_and_chosen_outputs_are_replayed(session):
    pad = session.scratchpad()
    addresses = {check(pad.run, 3, x)["y"].ctypes.data for x in range(6)}
    assert (len(addresses), replayed_runs(session)) == (1, 3)
    for x in range(6):
        assert list(check(lambda feeds: session.run(feeds, ["y"]), 3, x)) == ["y"]
    assert replayed_runs(session) == 6


def test_a_pool_replays_for_callers_that_come_and_go(engine, provider):
    with engine.pool(sum_times_x(), provider=provider, capture_graph="all", pool_size=2) as pool:
        for _ in range(4):
            with ThreadPoolExecutor(4) as callers:
                list(callers.map(lambda x: check(pool.run, 2 + x % 2, x), range(20)))
        assert sum(map(replayed_runs, set(pool.sessions))) > 40
        assert all(len(each._runner._graphs) <= 2 for each in pool.sessions)


@pytest.mark.parametrize(("limit", "value"), [("MOST_GRAPHS", 2), ("MOST_BUFFER_BYTES", 64 * 3)])
def test_graphs_and_their_memory_are_bounded(session, monkeypatch, limit, value):
    monkeypatch.setattr(runner, limit, value)
    for x in range(4):
        for rows in range(1, 6):
            check(session.run, rows, x)
    assert len(session._runner._graphs) == 2


@pytest.mark.parametrize("capture_graph", [True, "all"])
def test_a_model_that_reads_an_input_on_the_host_is_not_captured(engine, provider, capture_graph):
    session = engine.session(window(), provider=provider, capture_graph=capture_graph)
    assert "(Slice) reads values from input" in session.unapplied["capture_graph"]
    assert session.options.capture_graph is False
    binding = session.bind(feeds := window_at(0))
    for start in range(5):
        equal(session.run(window_at(start))["y"], [2 * start, 2 * start + 2])
        feeds["start"][0], feeds["end"][0] = start, start + 2
        binding.run()
        equal(binding.outputs["y"].to_numpy(), [2 * start, 2 * start + 2])


@pytest.fixture
def _blind_analysis(monkeypatch):
    for name in ("why_not_replayable", "_why_frozen"):
        monkeypatch.setattr(loading, name, lambda *arguments: None)


@pytest.mark.usefixtures("_blind_analysis")
def test_a_frozen_input_that_the_analysis_missed_is_caught(engine, provider):
    session = engine.session(window(), provider=provider, capture_graph="all")
    for _ in range(5):
        session.run(window_at(0))
    assert replayed_runs(session) == 3
    with pytest.warns(RuntimeWarning, match="not replayed: 'y' differed"):
        equal(session.run(window_at(3))["y"], [6, 8])
    equal(session.run(window_at(4))["y"], [8, 10])


def test_a_graph_that_another_shape_spoils_is_dropped(session, monkeypatch):
    for x in range(5):
        check(session.run, 2, x)
    check(session.run, 7, 1)
    monkeypatch.setattr(CapturedGraph, "_upload", lambda *arguments: None)
    with pytest.warns(RuntimeWarning, match=r"Runs of x \[2, 4\], b \[2, 4\] are not replayed"):
        check(session.run, 2, 9)
    check(session.run, 2, 10)


@pytest.mark.parametrize("capture_graph", [True, "all"])
def test_a_model_that_the_runtime_cannot_capture_runs_plainly(engine, provider, capture_graph):
    x, y = (graphs.tensor(name, (2, 2)) for name in "xy")
    steps = [("Neg", ["x"], ["a"]), ("Hardmax", ["a"], ["b"]), ("Neg", ["b"], ["y"])]
    model = graphs.model([graphs.node(*step) for step in steps], [x], [y])
    wanted = provider if capture_graph == "all" else [provider, "cpu"]
    session = engine.session(model, provider=wanted, capture_graph=capture_graph)
    assert session.provider == provider
    assert "the runtime cannot capture it" in session.unapplied["capture_graph"]
    equal(session.run({"x": np.eye(2, dtype="f")})["y"], [[0, -1], [-1, 0]])


def test_bad_feeds_and_closing_fail_as_without_replay(session):
    for x in range(4):
        check(session.run, 2, x)
    with pytest.raises(ortkit.InputError, match=r"must have shape \[n, 4\]"):
        session.run({name: np.zeros((2, 5), np.float32) for name in "xb"})
    check(session.run, 0, 1), check(session.run, 0, 1), check(session.run, 0, 1)
    session.close()
    with pytest.raises(ortkit.ClosedError):
        check(session.run, 2, 1)


def test_a_captured_binding_reads_new_values(engine, provider):
    session = engine.session(sum_times_x(), provider=provider, capture_graph=True)
    x = np.zeros((2, 4), np.float32)
    binding = session.bind({"x": x, "b": np.ones_like(x)})
    for value in range(5):
        x[...] = value
        binding.run()
        check(session.run, 3, value)
        equal(binding.outputs["y"].to_numpy(), (value + 1) * value)
    assert replayed_runs(session) is None


def parse(signature, body):
    return parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {signature} {{ {body} }}')


@pytest.mark.parametrize("capture_graph", [True, "all"])
def test_a_branch_on_the_cpu_is_not_captured(engine, provider, capture_graph):
    ports = "(float[1, 4] x, float[1, 4] s) => (float[1, 4] y, float[1, 4] best)"
    proto = parse(ports, "y = Neg(x)  best = Hardmax(s)")
    session = engine.session(proto, provider=provider, capture_graph=capture_graph)
    assert "the CPU reads input 's'" in session.unapplied["capture_graph"]
    binding = session.bind({"x": np.ones((1, 4), "f"), "s": (s := np.zeros((1, 4), "f"))})
    for s[0] in [*np.eye(4)] * 2:
        binding.run()
        equal(binding.outputs["best"].to_numpy(), s)


def test_an_input_that_is_unused_does_not_stop_a_capture(engine, provider):
    proto = parse("(float[n, 4] x, float[n] unused) => (float[n, 4] y)", "y = Neg(x)")
    assert engine.session(proto, provider=provider, capture_graph="all").unapplied == {}


@pytest.mark.usefixtures("_blind_analysis")
@pytest.mark.parametrize("on_device", [False, True])
def test_a_binding_whose_replay_freezes_an_input_runs_plainly(engine, provider, on_device):
    session = engine.session(window(), provider=provider, capture_graph=True)
    feeds = window_at(0)
    if on_device:
        feeds = {name: session.device.from_host(array) for name, array in feeds.items()}
    binding = session.bind(feeds, {"y": (y := np.zeros(2, "f"))})

    def run_at(start):
        for name, array in window_at(start).items():
            feeds[name].copy_from(array) if on_device else np.copyto(feeds[name], array)
        binding.run()
        equal(y, [2 * start, 2 * start + 2])

    for _ in range(5):
        run_at(0)
    with pytest.warns(RuntimeWarning, match="binding's runs are not replayed: 'y' differed"):
        run_at(3)
    run_at(4)


@pytest.mark.parametrize("other", ["run", "scratchpad", "binding"])
def test_a_binding_is_checked_again_only_after_other_shapes(engine, provider, monkeypatch, other):
    session = engine.session(sum_times_x(), provider=provider, capture_graph=True)
    binding = session.bind({"x": (x := np.zeros((2, 4), "f")), "b": np.ones_like(x)})
    plain, run = [], NativeBinding.run

    def plain_runs_for(value):
        x[...] = value
        with monkeypatch.context() as patch:
            plain.clear()
            patch.setattr(NativeBinding, "run", lambda b, c=None: (plain.append(not c), run(b, c)))
            binding.run()
        equal(binding.outputs["y"].to_numpy(), (value + 1) * value)
        return sum(plain)

    assert list(map(plain_runs_for, [0, 0, 1, 2, 3])) == [1, 0, 1, 0, 0]
    feeds = {name: np.ones((7, 4), "f") for name in "xb"}
    if other == "binding":
        session.bind(feeds).run()
    else:
        (session if other == "run" else session.scratchpad()).run(feeds)
    assert list(map(plain_runs_for, [4, 5])) == [1, 0]


LARGE = np.int64([1_700_000_000_000, 5])


@pytest.mark.webgpu
@pytest.mark.filterwarnings("ignore:.*supports none of the nodes")
@pytest.mark.parametrize("capture_graph", [True, "all"])
@pytest.mark.parametrize(
    ("signature", "body", "x"),
    [
        ("(int64[n] x) => (float[n] y)", "y = Cast<to = 1>(x)", LARGE),
        ("(int64[n] x) => (int64[n] y)", "y = Add(x, x)", LARGE),
        ("(int64[n] x) => (bool[n] y) <int64 k = {6}>", "y = Greater(x, k)", np.int64([2**32, 5])),
        (
            "(float[n] x) => (float[n] y) <int64 k = {3}>",
            "a = Cast<to = 7>(x)  b = Add(a, k)  y = Cast<to = 1>(b)",
            np.float32([2**40, 5]),
        ),
        (
            "(int32[n] x) => (float[n] y) <int64[2] t = {1700000000000, 5}>",
            "a = Gather(t, x)  y = Cast<to = 1>(a)",
            np.int32([0, 1]),
        ),
        (
            "(float[n] x) => (float[1] y) <int64 k = {3000}>",
            "a = ArgMax(x)  b = Mul(a, k)  c = Mul(b, k)  d = Mul(c, k)  y = Cast<to = 1>(d)",
            np.float32([0, 1]),
        ),
    ],
)
def test_webgpu_keeps_all_of_an_int64(engine, capture_graph, signature, body, x):
    proto = parse(signature, body)
    expected = engine.session(proto, provider="cpu").run({"x": x})["y"]
    session = engine.session(proto, provider="webgpu", capture_graph=capture_graph)
    assert "cut each int64 to 32 bits" in session.unapplied["capture_graph"]
    binding = session.bind({"x": x})
    for _ in range(4):
        binding.run()
        equal(binding.outputs["y"].to_numpy(), expected)
        equal(session.run({"x": x})["y"], expected)


@pytest.mark.webgpu
@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("y = Gather(t, x)", {}),
        ("a = Add(x, k)  y = Gather(t, a)", {}),
        ("a = Add(x, k)  b = Cast<to = 6>(a)  y = Cast<to = 1>(b)", {}),
        ("y = Cast<to = 1>(x)", {"enableInt64": True}),
    ],
)
def test_webgpu_replays_where_32_bits_are_enough(engine, body, options):
    proto = parse("(int64[n] x) => (float[n] y) <float[4] t = {3, 1, 4, 2}, int64 k = {1}>", body)
    plain = engine.session(proto, provider="cpu")
    session = engine.session(
        proto, provider="webgpu", capture_graph="all", provider_options=options
    )
    for turn in range(6):
        feeds = {"x": np.int64([turn % 3, 2])}
        equal(session.run(feeds)["y"], plain.run(feeds)["y"])
    assert replayed_runs(session) == 3
