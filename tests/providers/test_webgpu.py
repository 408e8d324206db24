import itertools
import json

import numpy as np
import pytest

import graphs
import ortkit
from ortkit.cli import main
from ortkit.testing import ProviderConformance

pytestmark = pytest.mark.webgpu

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
X = np.arange(8, dtype=np.float32).reshape(2, 4)


class TestWebGpu(ProviderConformance):
    provider = "webgpu"


@pytest.fixture
def device(engine):
    return engine.device("webgpu")


def test_memory_is_opaque(device):
    memory = device.memory_info
    assert (memory.host_readable, memory.dlpack_type) == (False, None)
    with pytest.raises(ortkit.TensorError, match="no pinned memory"):
        device.empty((1,), np.float32, pinned=True)


def test_a_raw_handle_is_taken(device):
    """The suite would only skip a refusal."""
    tensor = device.from_host(X)
    flat = device.from_pointer(tensor.data_ptr, (8,), np.float32, tensor)
    np.testing.assert_array_equal(flat.to_numpy(), X.ravel())


def test_a_shape_beyond_a_raw_handle_is_refused(device):
    tensor = device.from_host(X)
    np.testing.assert_array_equal(device.from_pointer(tensor.data_ptr, X.shape, X.dtype), X)
    with pytest.raises(ortkit.TensorError, match="cannot read 4096 bytes"):
        device.from_pointer(tensor.data_ptr, (1024,), np.float32)
    np.testing.assert_array_equal(tensor.to_numpy(), X)


def test_a_write_never_changes_the_bytes_after_a_shape(device):
    tensor = device.from_host(np.ones(7, np.uint8))
    with pytest.raises(ortkit.TensorError, match="read-only"):
        device.from_pointer(tensor.data_ptr, (5,), np.uint8, tensor).copy_from(np.zeros(5, "B"))
    device.from_pointer(tensor.data_ptr, (4,), np.uint8, tensor).copy_from(np.zeros(4, "B"))
    assert tensor.to_numpy().tolist() == [0, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 15, 17, 4097])
def test_sizes_that_webgpu_pads(device, size):
    array = np.arange(1, size + 1).astype(np.uint8)
    copy = device.empty((size,), np.uint8)
    copy.copy_from(device.from_host(array))
    np.testing.assert_array_equal(copy.to_numpy(), array)


def test_an_odd_number_of_halves_runs(engine):
    x = np.array([1, -2, 3], np.float16)
    session = engine.session(graphs.unary("Neg", [3], np.float16), provider="webgpu")
    np.testing.assert_array_equal(session.run_tensors({"x": x})["y"].to_numpy(), -x)


def test_empty_tensors_run(engine, device):
    session = engine.session(graphs.double(), provider="webgpu")
    for x in (X[:0], device.empty((0, 4), np.float32), device.from_pointer(0, (0, 4), np.float32)):
        binding = session.bind({"x": x})
        binding.run()
        assert binding.outputs["y"].to_numpy().shape == (0, 4)
        assert session.run_tensors({"x": x})["y"].to_numpy().shape == (0, 4)
        assert session.scratchpad().run({"x": x})["y"].shape == (0, 4)


@pytest.mark.parametrize("way", ["run_tensors", "bind", "scratchpad"])
def test_what_two_closed_sessions_made_can_be_dropped_in_any_order(way):
    def run(session, feeds):
        if way == "bind":
            (binding := session.bind(feeds)).run()
            return binding.outputs["y"], binding
        if way == "scratchpad":
            return (pad := session.scratchpad()).run(feeds)["y"], pad
        return session.run_tensors(feeds)["y"], None

    def chain():
        with ortkit.Engine() as engine:
            first, second = (engine.session(graphs.double(), provider="webgpu") for _ in range(2))
            middle = first.run_tensors({"x": X})["y"]
            return [middle, *run(second, {"x": middle})]

    for order in itertools.permutations(range(3)):
        held = chain()
        for index in order:
            if index == 1:
                last = held[1] if way == "scratchpad" else held[1].to_numpy()
                np.testing.assert_array_equal(last, 4 * X)
            held[index] = None  # a wrong order of freeing ends the process here


def test_an_allocation_that_fails_raises(device):
    with pytest.raises(ortkit.TensorError, match="out of memory"):
        device.empty((2**45,), np.uint8)
    large = np.ones(2**24 + 1, np.uint8)
    np.testing.assert_array_equal(device.from_host(large).to_numpy(), large)


def test_provider_options_reach_the_library(engine):
    model = graphs.model(
        [graphs.node("Neg", ["x"], ["t"], "first"), graphs.node("Abs", ["t"], ["y"])],
        [graphs.tensor("x", [2, 4])],
        [graphs.tensor("y", [2, 4])],
    )
    options = {"forceCpuNodeNames": "first", "enableInt64": True}
    session = engine.session(model, provider="webgpu", provider_options=options)
    assert session.placement() == {"cpu": 1, "webgpu": 1}
    np.testing.assert_array_equal(session.run({"x": X})["y"], X)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"preferedLayout": "NCHW"}, "Did you mean 'preferredLayout'"),
        ({"preferredLayout": "sideways"}, "Invalid preferred layout"),
        ({"webgpuDevice": 4096}, "no option 'webgpuDevice'"),
        ({"enableGraphCapture": 1}, "no option 'enableGraphCapture'"),
    ],
)
def test_provider_options_are_checked(engine, options, words):
    with pytest.raises(ortkit.ProviderError, match=words):
        engine.session(graphs.double(), provider="webgpu", provider_options=options)


def test_every_benchmark_scenario_runs(capfd):
    flags = ["--provider", "webgpu", "--iterations", "2", "--warmup", "1", "--json"]
    assert main(["bench", "--demo", *flags]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["provider"], report["skipped"]) == ("webgpu", [])
    scenarios = {result["scenario"] for result in report["results"]}
    assert scenarios >= {"single", "batch", "coarse", "scratchpad"}


@pytest.mark.download
def test_minilm_agrees_with_the_cpu(engine, hub_model):
    path = hub_model(MINILM)
    ids = np.random.default_rng(0).integers(0, 30522, (2, 16))
    mask = (np.arange(16) < [[16], [9]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (wanted,) = engine.session(path, provider="cpu").run(feeds).values()

    session = engine.session(path, provider="webgpu")
    placement = session.placement()
    assert placement["webgpu"] > 10 * placement.get("cpu", 0)
    binding = session.bind({name: session.device.from_host(x) for name, x in feeds.items()})
    binding.run()
    for outputs in (session.run(feeds), session.scratchpad().run(feeds), binding.outputs):
        np.testing.assert_allclose(np.asarray(outputs["last_hidden_state"]), wanted, atol=1e-4)
