"""CUDA on a GPU, by `bash benchmarks/cuda.sh`. Most of these run on the mock too."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphs
import ortkit
from mock_cuda import needs_a_gpu, needs_capture, needs_runtime
from ortkit.testing import ProviderConformance

pytestmark = pytest.mark.cuda

VALUES = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
SLOW_CYCLES = 200_000_000  # a tenth of a second: a reader that does not wait gets there first
equal = np.testing.assert_array_equal


class TestConformance(ProviderConformance):
    provider = "cuda"

    @needs_a_gpu
    def test_nodes_that_it_lacks_go_down_the_chain(self, engine, device):
        super().test_nodes_that_it_lacks_go_down_the_chain(engine, device)

    @needs_runtime(1, 32)  # under prefer_nhwc, older ones do not list the nodes that CUDA takes
    def test_tuning_choices_can_be_honoured(self, engine, device):
        super().test_tuning_choices_can_be_honoured(engine, device)


class TestPinnedConformance(TestConformance):
    options = {"pinned": True}  # noqa: RUF012


class InterfaceOnly:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def session(engine):
    return engine.session(graphs.double(), provider="cuda")


@pytest.fixture(params=["default stream", "side stream"])
def write_slowly(request, torch):
    """Queues a write behind a long kernel, on a stream that stays current during the test."""

    def write(tensor, value):
        torch.cuda._sleep(SLOW_CYCLES)
        return tensor.fill_(value)

    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side stream" else None):
        yield write


def squared_twice():
    """y = x^4, through an intermediate that lives in the arena."""
    nodes = [graphs.node("Mul", ["x", "x"], ["t"]), graphs.node("Mul", ["t", "t"], ["y"])]
    return graphs.model(nodes, [graphs.tensor("x", ("n", 4))], [graphs.tensor("y", ("n", 4))])


def test_every_node_runs_on_the_gpu(session):
    assert session.placement() == {"cuda": 1}


@needs_a_gpu
def test_cudnn_runs_a_convolution(engine):
    x, y = graphs.tensor("x", (1, 1, 3, 4)), graphs.tensor("y", (1, 1, 3, 4))
    weights = {"w": np.full((1, 1, 1, 1), 3, np.float32)}
    model = graphs.model([graphs.node("Conv", ["x", "w"], ["y"])], [x], [y], weights)
    result = engine.session(model, provider="cuda").run({"x": VALUES[None, None]})["y"]
    equal(result[0, 0], 3 * VALUES)


def test_pytorch_shares_memory_both_ways(session, torch):
    x = torch.from_numpy(VALUES).cuda()
    assert session.device.from_dlpack(x, copy=False).data_ptr == x.data_ptr()
    assert session.device.from_pointer(x.data_ptr(), x.shape, np.float32, x).nbytes == x.nbytes
    y = session.run_tensors({"x": x})["y"]
    for exported in (torch.from_dlpack(y), torch.as_tensor(InterfaceOnly(y), device="cuda")):
        assert exported.data_ptr() == y.data_ptr
        equal(exported.cpu().numpy(), 2 * VALUES)


@pytest.mark.parametrize("wrap", [lambda array: array, InterfaceOnly])
def test_cupy_shares_memory_both_ways(session, wrap):
    cupy = pytest.importorskip("cupy")
    x = cupy.asarray(VALUES)
    assert session.device.from_dlpack(wrap(x), copy=False).data_ptr == x.data.ptr
    equal(session.device.from_dlpack(wrap(x[::-1, ::2])).to_numpy(), VALUES[::-1, ::2])
    y = session.run_tensors({"x": wrap(x)})["y"]
    for exported in (cupy.from_dlpack(y), cupy.asarray(y)):
        assert exported.data.ptr == y.data_ptr
        equal(exported.get(), 2 * VALUES)


@pytest.mark.parametrize("allocator", ["malloc_managed", "malloc_async"])
def test_managed_and_pooled_memory_is_borrowed(session, allocator):
    cupy = pytest.importorskip("cupy")
    x = cupy.ndarray(VALUES.shape, np.float32, getattr(cupy.cuda, allocator)(VALUES.nbytes))
    x.set(VALUES)
    for source in (x, InterfaceOnly(x)):
        tensor = session.device.from_dlpack(source, copy=False)
        equal(session.run({"x": tensor})["y"], 2 * VALUES)


def test_jax_shares_memory_both_ways(session, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.device_put(VALUES, jax.devices("gpu")[0])
    assert session.device.from_dlpack(x, copy=False).data_ptr == x.unsafe_buffer_pointer()
    equal(jax.dlpack.from_dlpack(session.run_tensors({"x": x})["y"]), 2 * VALUES)


def test_a_transposed_tensor_is_copied_or_refused(session, torch):
    x = torch.from_numpy(VALUES.T.copy()).cuda().T
    equal(session.run({"x": x})["y"], 2 * VALUES)
    with pytest.raises(ortkit.TensorError, match="not C-contiguous"):
        session.bind({"x": x})


def test_false_pointers_are_refused(session):
    device = session.device
    with pytest.raises(ortkit.TensorError, match="use from_host"):
        device.from_pointer(VALUES.ctypes.data, VALUES.shape, np.float32)
    tensor = device.from_host(VALUES)
    with pytest.raises(ortkit.TensorError, match="allocation has only"):
        device.from_pointer(tensor.data_ptr, (2**40,), np.float32)


def test_a_run_waits_for_the_producer(session, torch, write_slowly):
    x = torch.zeros(3, 4, device="cuda")
    imported, pad = session.device.from_dlpack(x), session.scratchpad()
    session.run({"x": x})  # the first run is slow enough to hide a race
    for value, feed in enumerate((x, InterfaceOnly(x), imported), start=1):
        write_slowly(x, value)
        equal(session.run({"x": feed})["y"], 2 * value)
        write_slowly(x, -value)
        equal(pad.run({"x": feed})["y"], -2 * value)


def test_a_binding_reads_a_tensor_that_is_rewritten(session, torch, write_slowly):
    x, y = torch.zeros(3, 4, device="cuda"), torch.zeros(3, 4, device="cuda")
    binding = session.bind({"x": x}, out={"y": y})
    for value in (1, 2, 3):
        write_slowly(x, value)
        binding.run()
        equal(y.cpu().numpy(), 2 * value)


def test_an_output_outlives_a_consumers_queued_kernels(session, torch):
    y = torch.from_dlpack(session.run_tensors({"x": VALUES})["y"])
    with torch.cuda.stream(torch.cuda.Stream()):
        copied = torch.empty_like(y)
        torch.cuda._sleep(SLOW_CYCLES)
        copied.copy_(y)
        del y
        session.run_tensors({"x": -VALUES})
        equal(copied.cpu().numpy(), 2 * VALUES)


def test_a_callers_own_stream(engine, torch):
    stream = torch.cuda.Stream()
    options = {"user_compute_stream": stream.cuda_stream}
    session = engine.session(graphs.double(), provider="cuda", provider_options=options)
    with torch.cuda.stream(stream):
        x = torch.zeros(3, 4, device="cuda")
        binding = session.bind({"x": x})
        for value in (1, 2):
            torch.cuda._sleep(SLOW_CYCLES)
            x.fill_(value)
            binding.run()
            equal(binding.outputs["y"].to_numpy(), 2 * value)


def test_pinned_memory_is_page_locked(session, torch):
    torch.cuda.init()
    assert torch.from_dlpack(session.device.empty((4,), np.float32, pinned=True)).is_pinned()


def test_the_arena_limit_holds(engine):
    options = {"provider": "cuda", "arena_limit": 2**24, "arena_extend": "exact"}
    session = engine.session(graphs.double(), **options)
    with pytest.raises(ortkit.RunError):
        session.run({"x": np.zeros((2**22, 4), np.float32)})
    session.shrink_memory()
    equal(session.run({"x": VALUES})["y"], 2 * VALUES)


@needs_capture
def test_captured_bindings_and_plain_runs_keep_apart(engine):
    session = engine.session(squared_twice(), provider="cuda", capture_graph=True)
    inputs = [session.device.from_host(VALUES), session.device.from_host(VALUES[:2])]
    bindings = [session.bind({"x": x}) for x in inputs]
    kept = []
    for value in range(1, 5):
        for x, binding in zip(inputs, bindings, strict=True):
            x.copy_from(np.full(x.shape, value, np.float32))
            binding.run()
            equal(binding.outputs["y"].to_numpy(), value**4)
        equal(session.run({"x": VALUES + value})["y"], (VALUES + value) ** 4)
        kept.append(session.run_tensors({"x": VALUES})["y"])
    for tensor in kept:
        equal(tensor.to_numpy(), VALUES**4)


def test_a_small_run_does_not_wait_for_an_unrelated_kernel(session, torch):
    x = torch.from_numpy(VALUES).cuda()

    def runs():
        equal(session.run({"x": VALUES})["y"], 2 * VALUES)
        equal(session.run({"x": x})["y"], 2 * VALUES)
        y = session.run_tensors({"x": session.device.from_host(VALUES)})["y"]
        equal(y.to_numpy(), 2 * VALUES)
        torch.from_dlpack(y)

    runs()
    with torch.cuda.stream(unrelated := torch.cuda.Stream()):
        torch.cuda._sleep(20 * SLOW_CYCLES)
    runs()
    runs()
    assert not unrelated.query()
    unrelated.synchronize()


def test_dropping_tensors_spares_the_callers_own_capture(engine, torch):
    session = engine.session(graphs.double(), provider="cuda")
    held = [torch.from_dlpack(session.run_tensors({"x": VALUES})["y"]), session]
    held.append(session.device.empty((2**29,), np.uint8))
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    del session
    with torch.cuda.graph(graph):
        held.clear()
        y = x * 3
    graph.replay()
    assert y.tolist() == [3] * 4


def test_threads_that_have_no_context(session):
    def chain(value):
        x = session.device.from_host(np.full((3, 4), value, np.float32))
        return session.run_tensors({"x": x})["y"].to_numpy()[0, 0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(chain, range(100))) == list(range(0, 200, 2))


def test_a_second_gpu_leaves_the_current_one_alone(engine, torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    session = engine.session(graphs.double(), provider="cuda:1")
    for name in ("cuda:0", "cuda:1"):
        y = session.run_tensors({"x": torch.from_numpy(VALUES).to(name)})["y"]
        assert y.__dlpack_device__() == (2, 1)
        equal(y.to_numpy(), 2 * VALUES)
        assert torch.cuda.current_device() == 0
