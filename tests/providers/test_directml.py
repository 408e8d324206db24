"""DirectML's options, tensors and runs. Under Wine only a few operators are safe: see .ci/wine."""

import itertools

import numpy as np
import pytest

import graphs
import ortkit
import ortkit_directml
import routes
from ortkit.testing import ProviderConformance

pytestmark = pytest.mark.directml

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def device(engine):
    return engine.device("directml")


class TestConformance(ProviderConformance):
    provider = "directml"
    pointer_kind = "allocation"


def test_a_device_is_a_named_adapter(engine, device):
    assert device.info.name.isprintable()
    assert device.info.name
    assert engine.device("DmlExecutionProvider") == device
    with pytest.raises(ortkit.ProviderError, match="has no device 99"):
        engine.device("directml:99")


@pytest.mark.parametrize(
    ("name", "value"),
    [("inter_threads", 2), ("arena_limit", 2**30), ("pinned", True), ("capture_graph", True)],
)
def test_options_that_cannot_apply_are_refused_or_reported(engine, name, value):
    with pytest.raises(ortkit.ProviderError, match=f"cannot honour {name}"):
        engine.session(graphs.double(), provider="directml", **{name: value})
    session = engine.session(graphs.double(), provider=["directml", "cpu"], **{name: value})
    assert (session.provider, list(session.unapplied)) == ("directml", [name])
    assert getattr(session.options, name) != value


@pytest.mark.parametrize(("extend", "disabled"), [("power_of_two", "0"), ("exact", "1")])
def test_exact_sizes_turn_the_arena_off(engine, extend, disabled):
    session = engine.session(graphs.double(), provider="directml", arena_extend=extend)
    config = ortkit_directml.ortkit_session_config(0, session.options)
    assert config.entries["ep.dml.disable_memory_arena"] == disabled
    assert not config.mem_pattern
    for route in routes.ALL:
        np.testing.assert_array_equal(route(session, {"x": X})["y"], 2 * X)


@pytest.mark.parametrize("key", ["disable_graph_fusion", "disable_metacommands"])
@pytest.mark.parametrize("value", [True, 1, "false"])
def test_switches_take_any_spelling(engine, key, value):
    session = engine.session(
        graphs.double((2, 4)), provider="directml", provider_options={key: value}
    )
    np.testing.assert_array_equal(session.run({"x": X})["y"], 2 * X)


def test_bad_provider_options_are_refused(engine):
    def load(**given):
        engine.session(graphs.double(), provider="directml", provider_options=given)

    with pytest.raises(ortkit.ProviderError, match="disable_metacommands"):
        load(disable_metacomands=True)
    with pytest.raises(ortkit.ProviderError, match="no option 'device_id'"):
        load(device_id=1)
    with pytest.raises(ortkit.OptionsError, match="True or False, not 'maybe'"):
        load(disable_metacommands="maybe")


def fused_negation():
    """y = -x, with the fixed shapes and the length for which DirectML replays a command list."""
    names = ["x", *"abcdef", "y"]
    nodes = [
        graphs.node("Neg", [a], [b]) if step % 2 else graphs.node("MatMul", [a, f"eye_{a}"], [b])
        for step, (a, b) in enumerate(itertools.pairwise(names))
    ]
    weights = {f"eye_{name}": np.eye(4, dtype=np.float32) for name in "xbdf"}
    return graphs.model(nodes, [graphs.tensor("x", (2, 4))], [graphs.tensor("y", (2, 4))], weights)


@pytest.mark.parametrize("route", routes.ALL)
def test_a_fused_graph_tells_apart_outputs_of_different_sessions(engine, route):
    first, second = (engine.session(graphs.double((2, 4)), provider="directml") for _ in range(2))
    feeds = [first.run_tensors({"x": X})["y"], second.run_tensors({"x": X + 1})["y"], 7 * X]
    consumer = engine.session(fused_negation(), provider="directml")
    for feed in [*feeds, *reversed(feeds)]:
        np.testing.assert_array_equal(route(consumer, {"x": feed})["y"], -np.asarray(feed))


@pytest.mark.parametrize("route", routes.ALL)
def test_an_empty_batch_runs(engine, device, route):
    session = engine.session(graphs.double(), provider="directml")
    assert route(session, {"x": device.from_host(X[:0])})["y"].shape == (0, 4)


@pytest.mark.filterwarnings("ignore:.*supports none of the nodes")
@pytest.mark.parametrize("route", routes.ALL)
def test_nodes_left_to_the_cpu_take_and_give_device_tensors(engine, device, route):
    x, y = graphs.tensor("x", ("n", 4)), graphs.tensor("y", ("n", 4))
    node = graphs.node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml", threshold=3.0)
    model = graphs.model([node], [x], [y], domains=["ai.onnx.ml"])
    session = engine.session(model, provider="directml")
    assert session.placement() == {"cpu": 1}
    np.testing.assert_array_equal(route(session, {"x": device.from_host(X)})["y"], X > 3)


@pytest.mark.parametrize("route", routes.ALL)
def test_an_input_that_is_also_an_output_comes_back(engine, device, route):
    x, y = graphs.tensor("x", ("n", 4)), graphs.tensor("y", ("n", 4))
    model = graphs.model([graphs.node("Neg", ["x"], ["y"])], [x], [x, y])
    session = engine.session(model, provider="directml")
    for feed in (X, device.from_host(X)):
        np.testing.assert_equal(route(session, {"x": feed}), {"x": X, "y": -X})


def test_dlpack_export_is_refused_with_the_reason(device):
    tensor = device.from_host(X)
    for copy in (None, True):
        with pytest.raises(BufferError, match=r"DLPack cannot describe DML memory.*to_numpy"):
            tensor.__dlpack__(copy=copy)
    with pytest.raises(BufferError, match="without a copy"):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)
    assert tensor.__dlpack_device__()[0] not in (1, 2)
    assert not hasattr(tensor, "__cuda_array_interface__")


def test_the_runtimes_capsule_that_calls_a_handle_cuda_is_refused(device):
    tensor = device.from_host(X)
    with pytest.raises(ortkit.TensorError, match="on another device"):
        device.from_dlpack(tensor.ort_value._ortvalue.__dlpack__())


def test_ort_value_feeds_a_bare_session(device):
    import onnxruntime

    providers = [("DmlExecutionProvider", {"device_id": device.info.device_id})]
    bare = onnxruntime.InferenceSession(graphs.double().SerializeToString(), providers=providers)
    tensor = device.from_host(X)
    value, handle = tensor.ort_value, tensor.data_ptr
    tensor.close()
    assert (value.device_name(), value.data_ptr()) == ("dml", handle)
    np.testing.assert_array_equal(bare.run(None, {"x": value})[0], 2 * X)


def test_ort_value_can_be_read_and_written_on_adapter_0(engine):
    tensor = engine.device("directml:0").from_host(X)
    np.testing.assert_array_equal(tensor.ort_value.numpy(), X)
    tensor.ort_value.update_inplace(-X)
    np.testing.assert_array_equal(tensor.to_numpy(), -X)


def test_a_tensor_beyond_directmls_reach_is_refused(device):
    with pytest.raises(ortkit.TensorError, match="under 4 GiB"):
        device.empty((2**30,), np.float32)
