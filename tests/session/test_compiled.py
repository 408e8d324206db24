"""A provider that runs graphs with its own SDK: what it is given, and what is checked."""

import gc
import threading
import weakref
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import decoders
import graphs
import ortkit
import ortkit.compat
from graphs import node, tensor
from ortkit.plugin import HOST_MEMORY, hookimpl
from plugins import plugin
from sdks import Sdk

X = np.float32([[1, -2, 3, -4], [0, 5, -6, 7]])


def load(proto=None, sdk=None, **options):
    engine = ortkit.Engine({"sdk": sdk or Sdk()})
    return engine.session(proto or graphs.double(), provider="sdk", **options)


def returning(function):
    return Sdk(wrap=lambda run: lambda feeds: function(run(feeds)["y"]))


def test_it_gets_the_models_own_file(tmp_path):
    proto, sdk = graphs.double(), Sdk()
    onnx.helper.set_model_props(proto, {"labels": "a,b"})
    session = load(graphs.save(proto, tmp_path / "m.onnx"), sdk)
    assert sdk.sources == [tmp_path / "m.onnx"]
    assert (session.placement(), dict(session.metadata)) == ({"sdk": 1}, {"labels": "a,b"})
    assert_array_equal(session.run({"x": X})["y"], 2 * X)


def test_dims_are_written_into_its_graph():
    session = load(sdk=(sdk := Sdk()), dims={"n": 2})
    assert sdk.graphs[0].input[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert (session.inputs["x"].shape, session.options.dims) == ((2, 4), {"n": 2})


ADD = graphs.model(
    [node("Add", ["a", "b"], ["y"])],
    [tensor("a", ["n"]), tensor("b", ["m"])],
    [tensor("y", [None])],
)


def test_feeds_arrive_in_order_contiguous_and_read_only():
    seen = {}
    session = load(ADD, Sdk(wrap=lambda run: lambda feeds: seen.update(feeds) or run(feeds)))
    assert_array_equal(session.run({"b": X[0, ::2], "a": X[1, :1]})["y"], [1, 3])
    assert list(seen) == ["a", "b"]
    assert all(feed.flags.c_contiguous and not feed.flags.writeable for feed in seen.values())
    assert X.flags.writeable


@pytest.mark.parametrize(
    ("proto", "feeds", "error"),
    [
        (graphs.double(), {"x": X[:, :3].copy()}, ortkit.InputError),
        (graphs.double(), {"x": X.astype(np.float64)}, ortkit.InputError),
        (graphs.double(), {"x": X, "two": np.float32(3)}, ortkit.InputError),
        (graphs.lookup(), {"x": np.int64([3])}, ortkit.LimitError),
        (ADD, {"a": X[0], "b": X[0, :3]}, ortkit.RunError),
    ],
)
def test_bad_feeds_never_reach_it(proto, feeds, error):
    calls = []
    with pytest.raises(error):
        load(proto, Sdk(wrap=lambda _: calls.append)).run(feeds)
    assert not calls


@pytest.mark.parametrize(
    ("lookup", "index", "expected"),
    [
        (node("Gather", ["x", "index"], ["y"], axis=-1), 3, [-4, 7]),
        (node("Gather", ["x", "index"], ["y"], axis=1), [1, -4], [[-2, 1], [5, 0]]),
        (node("GatherND", ["x", "index"], ["y"]), [[1, 3]], [7]),
    ],
)
def test_a_constant_index_beyond_a_free_axis_never_reaches_it(lookup, index, expected):
    ports = [tensor("x", ["n", "m"])], [tensor("y", [None] * np.ndim(expected))]
    session = load(graphs.model([lookup], *ports, {"index": np.array(index, np.int64)}))
    assert_array_equal(session.run({"x": X})["y"], expected)
    with pytest.raises(ortkit.RunError, match=r"index (3|-4) along an axis of size 3"):
        session.run({"x": X[:, :3]})


def test_feeds_are_checked_again_when_their_layout_changes():
    seen = []
    session = load(
        graphs.double(), Sdk(wrap=lambda run: lambda feeds: seen.append(feeds["x"]) or run(feeds))
    )
    for x in (X, X, np.asfortranarray(X), np.asfortranarray(X), X.astype(">f4")):
        assert_array_equal(session.run({"x": x})["y"], 2 * X)
    assert all(x.flags.c_contiguous and x.dtype.isnative for x in seen)
    for feeds in ({"x": X.astype(np.int32)}, {"x": X.reshape(4, 2)}, {"z": X}, {}, [X]):
        with pytest.raises(ortkit.InputError):
            session.run(feeds)


def test_ids_are_checked_in_every_run():
    session = load(graphs.lookup())
    for bad in (3, -4, 3):
        session.run({"x": np.int64([0, 2])})
        with pytest.raises(ortkit.LimitError, match=f"holds {bad},"):
            session.run({"x": np.int64([0, bad])})


class Unfetched(UserDict):
    def __getitem__(self, name):
        raise OSError("device lost")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda y: [y], "a list, and not a dict"),
        (lambda y: {}, "other outputs (none)"),
        (lambda y: {"y": y, "z": y}, "other outputs ('y', 'z')"),
        (lambda y: {"y": None}, "NoneType for 'y'"),
        (lambda y: {"y": y.astype(np.float64)}, "float64 for 'y'"),
        (lambda y: {"y": y[:1]}, "shape [1, 4] for 'y', which for these inputs is float32 [2, 4]"),
        (lambda y: {"y": y.ravel()}, "shape [8] for 'y'"),
        (lambda y: Unfetched(y=y), "failed to run the model: OSError: device lost"),
        (lambda y: 1 / 0, "failed to run the model: ZeroDivisionError"),
    ],
)
def test_a_bad_result_names_the_provider(function, words):
    with pytest.raises(ortkit.RunError, match="Provider 'sdk'") as caught:
        load(sdk=returning(function)).run({"x": X})
    assert words in str(caught.value)


def test_it_can_refuse_feeds_in_its_own_words():
    def refuse(y):
        raise ortkit.LimitError("Keep x small.")

    with pytest.raises(ortkit.LimitError, match=r"^Keep x small"):
        load(sdk=returning(refuse)).run({"x": X})


def test_shapes_that_are_misdeclared_or_depend_on_values_pass():
    proto = graphs.model(
        [node("Neg", ["x"], ["y"])], [tensor("x", ["n", 4])], [tensor("y", [1, 4])]
    )
    assert_array_equal(load(proto).run({"x": X})["y"], -X)
    assert_array_equal(load(graphs.nonzero()).run({"x": X[1]})["y"], [[1, 2, 3]])


def test_sequences_and_strings_pass():
    nodes = [node("SequenceConstruct", ["x", "x"], ["y"]), node("Identity", ["s"], ["t"])]
    outputs = [onnx.helper.make_tensor_sequence_value_info("y", 1, None), tensor("t", [1], str)]
    proto = graphs.model(nodes, [tensor("x", ["n", 4]), tensor("s", [1], str)], outputs)
    results = load(proto).run({"x": X, "s": ["é"]})
    assert_array_equal(results["y"], [X, X])
    assert not np.shares_memory(results["y"][0], X)
    assert results["t"].tolist() == ["é"]


@pytest.mark.parametrize(
    ("concurrency", "sessions", "overlaps"),
    [("shared", 1, True), ("session", 1, False), ("session", 2, True), ("process", 2, False)],
)
def test_runs_overlap_as_far_as_it_allows(concurrency, sessions, overlaps):
    inside, met = set(), threading.Event()

    def wrap(run):
        def watched(feeds):
            inside.add(threading.get_ident())
            if len(inside) > 1:
                met.set()
            met.wait(30 if overlaps else 0.05)
            inside.remove(threading.get_ident())
            return run(feeds)

        return watched

    sdk = Sdk(wrap=wrap, concurrency=concurrency)
    loaded = [load(sdk=sdk) for _ in range(sessions)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda session: session.run({"x": X}), [loaded[0], loaded[-1]]))
    assert met.is_set() == overlaps


@pytest.mark.parametrize("refuses", [[], ["Abs"]])
@pytest.mark.parametrize("concurrency", ["shared", "process"])
def test_closing_drops_its_function(refuses, concurrency):
    functions = []
    sdk = Sdk(
        refuses, lambda run: functions.append(weakref.ref(run)) or run, concurrency=concurrency
    )
    nodes = [node("Neg", ["x"], ["a"]), node("Abs", ["a"], ["y"])]
    session = load(graphs.model(nodes, [tensor("x", ["n", 4])], [tensor("y", ["n", 4])]), sdk)
    session.run({"x": X})
    gc.disable()
    try:
        session.close()
        assert [function() for function in functions] == [None]
    finally:
        gc.enable()
    with pytest.raises(ortkit.ClosedError):
        session.run({"x": X})


def test_a_pool_merges_requests_and_compiles_once():
    compiles, rows = [], []

    class Caching(Sdk):
        @hookimpl
        def ortkit_compile(self, model, cache_dir):
            compiles.append(not (cache_dir / "done").exists())
            (cache_dir / "done").touch()
            run = super().ortkit_compile(model)
            return lambda feeds: rows.append(len(feeds["x"])) or run(feeds)

    engine = ortkit.Engine({"sdk": Caching(concurrency="session")})
    batching = ortkit.Batching(max_delay_ms=50)
    with engine.pool(graphs.double(), provider="sdk", pool_size=2, batching=batching) as pool:
        for index, result in enumerate(pool.map([{"x": X + index} for index in range(24)])):
            assert_array_equal(result["y"], 2 * (X + index))
    assert compiles == [True, False]
    assert max(rows) > len(X)


@pytest.mark.parametrize("refuses", [[], ["Softmax"]])
def test_state_is_carried(engine, refuses):
    proto = decoders.growing()
    reference = engine.session(proto, provider="cpu")
    state, expected = load(proto, Sdk(refuses)).stateful(), reference.stateful()
    for feeds in decoders.text_steps(reference):
        assert_allclose(state.run(feeds)["logits"], expected.run(feeds)["logits"], atol=1e-4)


def test_an_error_in_compiling_names_the_provider_and_a_list_moves_on():
    def ortkit_compile():
        raise ValueError("no licence")

    engine = ortkit.Engine({"sdk": plugin(ortkit_compile, runtime_name="")})
    with pytest.raises(ortkit.ProviderError, match=r"provider 'sdk' raised ValueError.*no licence"):
        engine.session(graphs.double(), provider="sdk")
    assert "no licence" in engine.session(graphs.double(), provider=["sdk", "cpu"]).fallbacks["sdk"]


def test_a_plugin_that_is_incomplete_is_told_so():
    def ortkit_compile():
        return None

    def ortkit_memory_info():
        return HOST_MEMORY

    for hooks, words in [
        ([], "either a runtime_name or the hook ortkit_compile"),
        ([ortkit_compile], "returned NoneType, not a function"),
        ([ortkit_compile, ortkit_memory_info], "uses the host's memory"),
    ]:
        with pytest.raises(ortkit.ProviderError, match=words):
            load(sdk=plugin(*hooks, runtime_name=""))


def test_faults_of_the_file_are_explained_before_it_compiles(tmp_path):
    (tmp_path / "page.onnx").write_text("<html>")
    with pytest.raises(ortkit.ModelError, match="is an HTML or XML page"):
        load(tmp_path / "page.onnx")
    proto, path = graphs.lookup(), tmp_path / "inner" / "m.onnx"
    (table,) = proto.graph.initializer
    (tmp_path / "weights").write_bytes(table.raw_data)
    for location, words in [("weights", "missing"), ("../weights", "not all files in its folder")]:
        table.raw_data = b"_"
        onnx.external_data_helper.set_external_data(table, location, 0, 12)
        table.ClearField("raw_data")
        with pytest.raises(ortkit.ModelError, match=words):
            load(graphs.save(proto, path))


def test_the_drop_in_class_refuses_what_needs_more_than_the_runtime(monkeypatch):
    monkeypatch.setattr("ortkit.compat.session.Engine", lambda: ortkit.Engine({"sdk": Sdk()}))
    model = graphs.double().SerializeToString()
    with pytest.raises(ortkit.ProviderError, match="its own SDK"):
        ortkit.compat.InferenceSession(model, options=ortkit.Options(provider="sdk"))
    with pytest.raises(ortkit.OptionsError, match="cannot take cpu_nodes"):
        ortkit.compat.InferenceSession(model, options=ortkit.Options(cpu_nodes=["Mul"]))
