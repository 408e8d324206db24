"""Allocation, copies, imports and exports, on the mock."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import mock_cuda
import ortkit
import ortkit_cuda
from mock_cuda.producers import (
    DLPackProducer,
    InterfaceProducer,
    UnsignedStrideProducer,
    read_only_capsule,
)

VALUES = np.arange(1, 25, dtype=np.float32).reshape(4, 6)
MIB = 2**20
each_protocol = pytest.mark.parametrize("producer", [DLPackProducer, InterfaceProducer])
pytestmark = pytest.mark.cuda
gpus = mock_cuda.gpus
equal = np.testing.assert_array_equal


@pytest.fixture
def device(gpus, engine):
    return engine.device("cuda")


@pytest.mark.parametrize("name", ["cuda:0", "cuda:1"])
@pytest.mark.parametrize("dtype", [np.float32, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_round_trip(gpus, engine, name, dtype, shape):
    values = (np.arange(np.prod(shape, dtype=int)) % 7).astype(dtype).reshape(shape)
    equal(engine.device(name).from_host(values).to_numpy(), values, strict=True)


def test_memory_is_on_its_device_and_the_callers_context_survives(gpus, engine):
    with gpus.context(0):
        tensor = engine.device("cuda:1").from_host(VALUES)
        assert gpus.current == 0
    assert gpus.allocations[tensor.data_ptr].device_id == 1
    assert tensor.__dlpack_device__() == (2, 1)
    equal(tensor.to(engine.device("cuda:0")).to_numpy(), VALUES)


def test_pinned_memory_is_the_drivers_and_the_host_reads_it(gpus, device):
    pinned = device.empty(VALUES.shape, np.float32, pinned=True)
    assert gpus.allocations[pinned.data_ptr].kind == "pinned"
    pinned.copy_from(VALUES)
    tensor = device.empty(VALUES.shape, np.float32)
    tensor.copy_from(pinned)
    equal(tensor.to_numpy(), VALUES)
    equal(np.from_dlpack(pinned), VALUES)


@pytest.mark.parametrize("pinned", [False, True])
def test_blocks_are_reused_but_never_while_in_use(gpus, device, pinned):
    first = device.empty((1000,), np.float32, pinned)
    address, value = first.data_ptr, first.ort_value
    first.close()
    held = [device.empty((1000,), np.float32, pinned)]
    gpus.queue(stream := gpus.new_stream(), lambda: None)
    del value
    held += [device.empty((1000,), np.float32, pinned) for _ in range(2)]
    assert address not in [tensor.data_ptr for tensor in held]
    gpus.finish(stream)
    assert device.empty((999,), np.float32, pinned).data_ptr == address


@pytest.mark.parametrize(("count", "nbytes", "kept"), [(1, 300 * MIB, 0), (3, 128 * MIB, 2)])
def test_idle_memory_is_bounded(gpus, device, count, nbytes, kept):
    tensors = [device.empty((nbytes,), np.uint8) for _ in range(count)]
    tensors.clear()
    device.synchronize()
    assert len(gpus.allocations) == kept


def test_memory_that_waits_for_a_kernel_is_bounded(gpus, device):
    gpus.queue(gpus.new_stream(), lambda: None)
    for _ in range(10):
        device.empty((100 * MIB,), np.uint8).close()
    assert len(gpus.allocations) <= 3


def test_idle_memory_is_given_up_before_running_out(gpus, device):
    gpus.leave_room_for(3 * MIB)
    device.empty((2 * MIB,), np.uint8).close()
    held = device.empty((3 * MIB,), np.uint8)
    with pytest.raises(ortkit.TensorError, match=r"Cannot allocate 4 bytes in cuda:0.*Free other"):
        device.empty((), np.float32)
    assert list(gpus.allocations) == [held.data_ptr]


def test_threads_never_share_a_block(device):
    def round_trips(seed):
        values = np.full(64, seed)
        return all((device.from_host(values).to_numpy() == seed).all() for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(round_trips, range(4)))


def test_a_driver_failure_is_named(gpus, device):
    tensor = device.from_host(VALUES)
    gpus.fail("cuStreamSynchronize", 700)
    with pytest.raises(ortkit.ProviderError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        tensor.to_numpy()


@each_protocol
@pytest.mark.parametrize("kind", ["device", "managed"])
def test_import_borrows_and_waits_for_the_producer(gpus, device, producer, kind):
    source = producer(gpus, VALUES, kind=kind)
    tensor = device.from_dlpack(source, copy=False)
    assert tensor.data_ptr == source.address
    equal(source.array, VALUES)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_cupys_negative_strides_are_read_as_it_means_them(gpus, device, dtype):
    source = UnsignedStrideProducer(gpus, VALUES.astype(dtype), view=lambda array: array[::-1, ::2])
    equal(device.from_dlpack(source).to_numpy(), source.expected)


def test_import_waits_for_no_other_stream(gpus, device):
    unrelated = DLPackProducer(gpus, VALUES)
    device.from_dlpack(DLPackProducer(gpus, VALUES))
    assert not unrelated.array.any()


def test_a_sessions_stream_is_what_the_producer_is_given(gpus, device):
    source, stream = DLPackProducer(gpus, VALUES), gpus.new_stream()
    ortkit_cuda.ortkit_import_dlpack(0, source, None, stream)
    assert source.consumer_stream == stream
    equal(source.array, VALUES)


def test_a_bare_capsule_waits_for_the_whole_device(gpus, device):
    source = DLPackProducer(gpus, VALUES)
    assert device.from_dlpack(source.capsule()).data_ptr == source.address
    equal(source.array, VALUES)


@each_protocol
def test_the_producers_memory_lives_as_long_as_the_last_export(gpus, device, producer):
    source = producer(gpus, VALUES)
    alive = weakref.ref(source.array)
    capsule = device.from_dlpack(source).__dlpack__()
    del source
    gc.collect()
    assert alive() is not None
    del capsule
    gc.collect()
    device.synchronize()
    assert alive() is None


@each_protocol
def test_copy_true_copies(gpus, device, producer):
    source = producer(gpus, VALUES)
    tensor = device.from_dlpack(source, copy=True)
    source.array[...] = 0
    equal(tensor.to_numpy(), VALUES)


@each_protocol
@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"view": np.transpose}, "not C-contiguous"),
        ({"view": lambda array: array[::-1, 1::2]}, "not C-contiguous"),
        ({"device_id": 1}, "on cuda:1"),
    ],
)
def test_what_cannot_be_borrowed_is_copied_or_refused(gpus, device, producer, how, reason):
    source = producer(gpus, VALUES, **how)
    equal(device.from_dlpack(source).to_numpy(), source.expected)
    with pytest.raises(ortkit.TensorError, match=reason):
        device.from_dlpack(source, copy=False)


@each_protocol
def test_an_empty_tensor_needs_no_copy(gpus, device, producer):
    source = producer(gpus, np.empty((0, 3), np.int64), device_id=1)
    assert device.from_dlpack(source, copy=False).to_numpy().shape == (0, 3)


def test_another_byte_order_is_converted(gpus, device):
    tensor = device.from_dlpack(InterfaceProducer(gpus, VALUES.astype(">f4")))
    equal(tensor.to_numpy(), VALUES, strict=True)


def test_a_host_producer_is_uploaded(device):
    equal(device.from_dlpack(VALUES).to_numpy(), VALUES)


def test_another_vendors_memory_is_refused(gpus, device):
    source = DLPackProducer(gpus, VALUES)
    source.__dlpack_device__ = lambda: (10, 0)
    with pytest.raises(ortkit.TensorError, match="not in CUDA's memory"):
        device.from_dlpack(source)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1")
def test_read_only_memory_stays_read_only(gpus, device):
    source = InterfaceProducer(gpus, VALUES)
    source.__cuda_array_interface__["data"] = source.address, True
    for given in (source, read_only_capsule(source)):
        with pytest.raises(ortkit.TensorError, match="read-only"):
            device.from_dlpack(given).copy_from(VALUES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": object()}, "mask"),
        ({"stream": 0}, "stream 0"),
        ({"typestr": "|O8"}, "cannot be imported"),
        ({"shape": (5, 6)}, "needs 120 bytes, and the allocation has only 96"),
        ({"shape": (-1, 6)}, "malformed"),
        ({"strides": (4,)}, "malformed"),
        ({"strides": (-24, 4)}, "not in a GPU's memory|allocation has only"),
        ({"version": 4}, "malformed"),
        ({"data": None}, "malformed"),
        ({"data": (0, False)}, "not in a GPU's memory"),
        ({"data": (VALUES.ctypes.data, False)}, "not in a GPU's memory"),
    ],
)
def test_a_bad_interface_is_refused(gpus, device, change, message):
    source = InterfaceProducer(gpus, VALUES)
    source.__cuda_array_interface__.update(change)
    with pytest.raises(ortkit.TensorError, match=message):
        device.from_dlpack(source)


def test_a_pointer_is_borrowed_and_its_owner_kept(gpus, device):
    owner = InterfaceProducer(gpus, VALUES)
    tensor = device.from_pointer(owner.address + 24, (3, 6), np.float32, owner)
    equal(owner.array, VALUES)
    alive = weakref.ref(owner)
    del owner
    equal(tensor.to_numpy(), VALUES[1:])
    assert alive() is not None
    tensor.close()
    assert alive() is None


@pytest.mark.parametrize(
    ("how", "shape", "message"),
    [
        ({"kind": "pinned"}, (4, 6), "use from_host"),
        ({"device_id": 1}, (4, 6), "is on cuda:1, not cuda:0"),
        ({}, (25,), "needs 100 bytes, and the allocation has only 96"),
    ],
)
def test_a_pointer_is_checked_with_the_driver(gpus, device, how, shape, message):
    with pytest.raises(ortkit.TensorError, match=message):
        device.from_pointer(InterfaceProducer(gpus, VALUES, **how).address, shape, np.float32)


def test_an_allocation_may_exceed_four_gibibytes(gpus, device):
    address = gpus.allocate(5 * 2**30).ctypes.data  # never touched, so never resident
    assert device.from_pointer(address + 2**32, (2**29,), np.uint8).nbytes == 2**29


@pytest.mark.parametrize(
    "read",
    [
        lambda tensor: tensor.to_numpy(),
        lambda tensor: tensor.__dlpack__(stream=0x7000),
        lambda tensor: tensor.__cuda_array_interface__,
        lambda tensor: tensor.device.synchronize(),
    ],
)
def test_a_later_write_on_any_stream_is_waited_for(gpus, device, read):
    source = DLPackProducer(gpus, VALUES)
    tensor = device.from_dlpack(source)
    gpus.queue(source.stream, lambda: source.array.fill(7))
    read(tensor)
    equal(source.array, 7)


@pytest.mark.parametrize("version", [12040, 13000])
def test_memory_is_held_until_a_consumers_kernels_finish(gpus, device, version):
    gpus.settings.driver_version = version
    source = InterfaceProducer(gpus, VALUES)
    alive, seen = weakref.ref(source), []
    capsule = device.from_dlpack(source).__dlpack__(stream=-1)
    del source
    gpus.queue(stream := gpus.new_stream(), lambda: seen.append(alive() is not None))
    del capsule
    device.empty((), np.uint8)
    gpus.finish(stream)
    device.empty((), np.uint8)
    assert seen == [True]
    assert alive() is None
