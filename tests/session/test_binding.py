from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphs
import ortkit
from graphs import node, tensor
from producers import Legacy, read_only, unaligned


@pytest.fixture
def session(engine, provider):
    return engine.session(graphs.double(), provider=provider)


@pytest.fixture
def x():
    return np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.mark.parametrize("change", [np.copy, lambda x: x.astype(">f4"), unaligned])
def test_each_run_reads_the_input_as_it_is_now(session, x, change):
    x, y = change(x), change(np.zeros_like(x))
    binding = session.bind({"x": x}, out={"y": y})
    for _ in range(3):
        x += 1
        binding.run()
        assert_array_equal(y, 2 * x)
        assert_array_equal(binding.outputs["y"].to_numpy(), 2 * x)


def test_packed_arrays_are_read_and_written_on_each_run(engine):
    x, y = np.zeros(3, ml_dtypes.int4), np.zeros(3, ml_dtypes.int4)
    proto = graphs.model(
        [node("Transpose", ["x"], ["y"])], *([tensor(n, [3], x.dtype)] for n in "xy"), opset=21
    )
    binding = engine.session(proto).bind({"x": x}, out={"y": y})
    for value in (3, -8):
        x[1] = value
        binding.run()
        assert y.astype(int).tolist() == [0, value, 0]


def test_bindings_chain_through_device_tensors(session, x):
    source, between = session.device.from_host(x.copy()), session.device.empty(x.shape, x.dtype)
    first, second = session.bind({"x": source}, {"y": between}), session.bind({"x": between})
    assert first.outputs["y"].data_ptr == between.data_ptr
    addresses = set()
    for step in range(3):
        source.copy_from(x + step)
        first.run()
        second.run()
        assert_array_equal(second.outputs["y"].to_numpy(), 4 * (x + step))
        addresses.add(second.outputs["y"].data_ptr)
    assert len(addresses) == 1


def test_a_device_input_that_a_cpu_node_reads_is_not_stale(engine, provider):
    session = engine.session(graphs.nonzero(), provider=provider)
    x = session.device.from_host(np.float32([1, 0, 0]))
    binding = session.bind({"x": x})
    for values in ([1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 0, 0], [0, 1, 1]):
        x.copy_from(np.float32(values))
        binding.run()
        assert_array_equal(binding.outputs["y"].to_numpy()[0], np.flatnonzero(values))


def test_a_given_output_that_stops_fitting_is_an_error_until_it_fits_again(engine):
    x, y = np.float32([1, 0, 1]), np.full((1, 2), -1, np.int64)
    binding = engine.session(graphs.nonzero()).bind({"x": x}, out={"y": y})
    binding.run()
    x[1] = 1
    with pytest.raises(ortkit.InputError, match=r"'y' has shape \[1, 3\].* buffer has \[1, 2\]"):
        binding.run()
    x[0] = 0
    binding.run()
    assert y.tolist() == [[1, 2]]


def test_an_input_that_is_an_output_reaches_the_given_buffer(engine, provider, x):
    value = tensor("x", ["n", 4])
    session = engine.session(graphs.model([], [value], [value]), provider=provider)
    y = np.zeros_like(x)
    binding = session.bind({"x": x}, out={"x": y})
    for _ in range(3):
        x += 1
        binding.run()
        assert_array_equal(y, x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: np.zeros((2, 8), np.float32)[:, ::2], "not C-contiguous"),
        (lambda x: np.asfortranarray(x), "not C-contiguous"),
        (lambda x: read_only(x.copy()), "read-only"),
        (lambda x: read_only(x.astype(">f4")), "read-only"),
        (lambda x: Legacy(x.copy()), "read-only, or may be"),
        (lambda x: x[:1].copy(), r"has shape \[2, 4\], and its buffer has \[1, 4\]"),
        (lambda x: x.ravel().copy(), r"its buffer has \[8\]"),
        (lambda x: x.astype(np.int32), "must be float32, not int32"),
        (lambda x: x.tolist(), "not list"),
        (lambda x: x, "overlaps 'x'"),
        (lambda x: x.view(">f4"), "overlaps 'x'"),
    ],
)
def test_outputs_that_would_go_wrong_are_refused(session, x, make, message):
    before = x.copy()
    with pytest.raises(ortkit.InputError, match=f"Output 'y'.*{message}"):
        session.bind({"x": x}, out={"y": make(x)})
    assert_array_equal(x, before)


def test_partial_overlap_is_refused_and_neighbours_are_not(session):
    block = np.ones((4, 4), np.float32)
    with pytest.raises(ortkit.TensorError, match="overlaps"):
        session.bind({"x": block[:2]}, out={"y": block[1:3]})
    session.bind({"x": block[:2]}, out={"y": block[2:]}).run()
    assert block[:, 0].tolist() == [1, 1, 2, 2]


def test_one_tensor_cannot_be_two_of_the_buffers(engine, provider, x):
    nodes = [node("Neg", ["x"], ["a"]), node("Relu", ["x"], ["b"])]
    inputs, outputs = [tensor("x", [2, 4])], [tensor(name, [2, 4]) for name in "ab"]
    session = engine.session(graphs.model(nodes, inputs, outputs), provider=provider)
    shared = session.device.from_host(x.copy())
    with pytest.raises(ortkit.TensorError, match="'a' overlaps 'b'"):
        session.bind({"x": x}, out={"a": shared, "b": shared})
    with pytest.raises(ortkit.TensorError, match="'a' overlaps 'x'"):
        session.bind({"x": shared}, out={"a": shared})


def test_an_input_that_would_be_copied_once_is_refused(session, x):
    with pytest.raises(ortkit.TensorError, match=r"Input 'x'.*not C-contiguous"):
        session.bind({"x": x[:, ::-1]})
    with pytest.raises(ortkit.InputError, match="no output 'z'"):
        session.bind({"x": x}, out={"z": x.copy()})


def test_there_are_no_outputs_before_a_run_or_after_a_failed_one(engine):
    x = np.int64([1])
    binding = engine.session(graphs.lookup()).bind({"x": x})
    for index in (0, 2):
        with pytest.raises(ortkit.RunError, match="no outputs yet"):
            _ = binding.outputs
        x[0] = index
        binding.run()
        assert binding.outputs["y"].view() == 5 + index
        x[0] = 9
        with pytest.raises(ortkit.LimitError, match="holds 9"):
            binding.run()


def test_threads_on_one_binding_take_turns(session, x):
    binding = session.bind({"x": x})

    def run(_):
        binding.run()
        return binding.outputs["y"].to_numpy().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert all(y == (2 * x).tolist() for y in threads.map(run, range(200)))


def test_outputs_outlive_the_binding_and_the_session(session, x):
    binding = session.bind({"x": x})
    binding.run()
    y = binding.outputs["y"]
    session.close()
    with pytest.raises(ortkit.ClosedError):
        _ = binding.outputs
    del binding
    assert_array_equal(y.to_numpy(), 2 * x)


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_outputs_that_overlap_something_are_refused(engine, seed):
    random, table = np.random.default_rng(seed), np.zeros(40, np.float32)
    nodes = [graphs.node("Neg", [f"x{i}"], [f"y{i}"]) for i in range(3)]
    xs, ys = ([graphs.tensor(f"{c}{i}", [None]) for i in range(3)] for c in "xy")
    sizes = random.integers(0, 6, 3)
    feeds, out = (
        {f"{c}{i}": table[random.integers(34) :][:size] for i, size in enumerate(sizes)}
        for c in "xy"
    )
    everything = [*feeds.values(), *out.values()]
    overlaps = any(a is not b and np.shares_memory(a, b) for a in out.values() for b in everything)
    session = engine.session(graphs.model(nodes, xs, ys), provider="cpu")
    if overlaps:
        with pytest.raises(ortkit.TensorError, match="overlaps"):
            session.bind(feeds, out)
    else:
        session.bind(feeds, out).run()
