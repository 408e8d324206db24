import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ortkit
from producers import read_only


@pytest.fixture
def device(engine, provider):
    return engine.device(provider)


@pytest.fixture
def x():
    return np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_round_trip_is_a_copy(device, x):
    tensor = device.from_host(x)
    assert (tensor.shape, tensor.dtype, tensor.nbytes, tensor.device) == (
        (2, 3),
        x.dtype,
        24,
        device,
    )
    for back in (tensor.to_numpy(), np.array(tensor)):
        assert_array_equal(back, x)
        assert not np.shares_memory(back, x)


def test_the_cpu_borrows_and_views_are_read_only(cpu, x):
    tensor = cpu.from_host(x, shape=(3, 2))
    view = tensor.view()
    x[0, 0] = 9
    assert (tensor.data_ptr, view.shape, view[0, 0]) == (x.ctypes.data, (3, 2), 9)
    assert not view.flags.writeable
    assert np.shares_memory(np.asarray(tensor), x)
    with pytest.raises(ortkit.TensorError, match="has 8 elements, and the array has 6"):
        cpu.from_host(x, shape=(2, 4))


def test_the_source_lives_until_the_last_user_goes(cpu):
    source = np.ones(3)
    alive, tensor = weakref.ref(source), cpu.from_host(source)
    users = [tensor.view(), tensor.ort_value, tensor.__dlpack__(), tensor.to(cpu)]
    del source
    tensor.close()
    while users:
        assert alive() is not None
        users.pop()
    assert alive() is None


@pytest.mark.parametrize(
    "make", [np.empty_like, lambda x: x.astype(">f4") * 0, lambda x: np.zeros((3, 2), "f").T]
)
def test_to_numpy_fills_out(device, x, make):
    out = make(x)
    assert device.from_host(x).to_numpy(out=out) is out
    assert_array_equal(out, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.view(np.int32),
        lambda x: x.reshape(3, 2),
        lambda x: x[:1],
        read_only,
        lambda x: x.tolist(),
        lambda x: np.lib.stride_tricks.as_strided(x, strides=(0, 4)),
    ],
)
def test_to_numpy_refuses_an_out_that_does_not_fit(device, x, make):
    with pytest.raises(ortkit.TensorError, match="out "):
        device.from_host(x + 1).to_numpy(out=make(x))
    assert x.sum() == 15


def test_copy_from_checks_and_never_reinterprets(device, cpu, x):
    tensor = device.empty(x.shape, x.dtype)
    for step, wrap in enumerate((np.asfortranarray, cpu.from_host, device.from_host)):
        tensor.copy_from(wrap(x + step))
        assert_array_equal(tensor.to_numpy(), x + step)
    tensor.copy_from(tensor)
    for wrong in (x.view(np.int32), x.reshape(3, 2), x[0]):
        with pytest.raises(ortkit.TensorError, match=r"is float32 \[2, 3\], and the source"):
            tensor.copy_from(wrong)
    assert_array_equal(tensor.to_numpy(), x + 2)


def test_moving_between_devices(device, cpu, x):
    assert_array_equal(cpu.from_host(x).to(device).to(cpu).view(), x)
    with pytest.raises(ortkit.TensorError, match=r"engine\.device"):
        cpu.from_host(x).to("cpu")


@pytest.mark.webgpu
def test_the_host_never_reads_device_memory(engine, x):
    tensor = engine.device("webgpu").from_host(x)
    for use in (tensor.view, tensor.__dlpack__):
        with pytest.raises(ortkit.TensorError, match="to_numpy"):
            use()
    assert not hasattr(tensor, "__cuda_array_interface__")
    assert_array_equal(engine.device("cpu").from_dlpack(tensor.__dlpack__(dl_device=(1, 0))), x)


def test_packed_tensors_take_the_runtimes_size(cpu):
    tensor = cpu.from_host(np.array([1, -2, 3], ml_dtypes.int4))
    assert tensor.nbytes == tensor.ort_value.tensor_size_in_bytes() == 2
    assert tensor.to_numpy().astype(int).tolist() == [1, -2, 3]
    with pytest.raises(ortkit.TensorError, match="packed"):
        tensor.view()


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((-1, 3), "float32", "negative dim"),
        ((2.0,), "float32", "whole numbers"),
        (("n",), "float32", "whole numbers"),
        ((2**40, 2**40), "float32", "overflows"),
        ((0, 2**40, 2**40), "float32", "overflows"),
        ((2**57,), "float32", "Cannot allocate"),
        ((1,) * 70, "float32", "at most 32 dims"),
        ((1,), "complex64", "no tensors of complex64"),
        ((1,), "float33", "not a numpy dtype"),
        ((1,), None, "not a numpy dtype"),
    ],
)
def test_empty_refuses(cpu, shape, dtype, message):
    with pytest.raises(ortkit.TensorError, match=message):
        cpu.empty(shape, dtype)


def test_the_cpu_has_no_pinned_memory(cpu):
    with pytest.raises(ortkit.TensorError, match="no pinned memory"):
        cpu.empty([1], np.float32, pinned=True)


def test_a_closed_tensor(device, x):
    with device.from_host(x) as tensor:
        pass
    tensor.close()
    uses = (tensor.to_numpy, tensor.view, tensor.__dlpack__, lambda: tensor.data_ptr)
    for use in (*uses, lambda: device.from_host(tensor), lambda: device.from_dlpack(tensor)):
        with pytest.raises(ortkit.ClosedError):
            use()
