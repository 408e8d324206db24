import ctypes
import mmap
import weakref
from multiprocessing import shared_memory

import numpy as np
import pytest

import graphs
import ortkit


def address_in(memory):
    return np.frombuffer(memory, np.uint8).ctypes.data


@pytest.mark.parametrize(
    "spell",
    [
        ctypes.addressof,
        lambda block: ctypes.c_void_p(ctypes.addressof(block)),
        lambda block: ctypes.cast(ctypes.addressof(block), ctypes.POINTER(ctypes.c_float)),
    ],
)
def test_the_owner_lives_exactly_as_long_as_the_last_user(cpu, spell):
    block = (ctypes.c_float * 4)(1, 2, 3, 4)
    alive = weakref.ref(block)
    tensor = cpu.from_pointer(spell(block), (2, 2), np.float32, owner=block, nbytes=16)
    assert tensor.data_ptr == ctypes.addressof(block)
    view, exported = tensor.view(), np.from_dlpack(tensor)
    del block
    tensor.close()
    del view
    assert alive() is not None
    assert exported.tolist() == [[1, 2], [3, 4]]
    del exported
    assert alive() is None


def test_a_mapping_cannot_be_closed_under_a_tensor(cpu):
    mapped = mmap.mmap(-1, 16)
    tensor = cpu.from_pointer(address_in(mapped), (4,), np.int32, mapped)
    mapped[0] = 7
    with pytest.raises(BufferError):
        mapped.close()
    assert tensor.to_numpy().tolist() == [7, 0, 0, 0]
    address = tensor.data_ptr
    tensor.close()
    mapped.close()
    with pytest.raises(ortkit.TensorError, match="owner is closed"):
        cpu.from_pointer(address, (4,), np.int32, mapped)


def test_shared_memory_as_input_and_output(engine, cpu):
    shared = shared_memory.SharedMemory(create=True, size=32)
    try:
        x, y = (
            cpu.from_pointer(address_in(shared.buf) + at, (1, 4), "float32", shared)
            for at in (0, 16)
        )
        x.copy_from(np.float32([[1, 2, 3, 4]]))
        with x, y, engine.session(graphs.double()).bind({"x": x}, {"y": y}) as binding:
            binding.run()
        assert np.frombuffer(bytes(shared.buf[16:32]), np.float32).tolist() == [2, 4, 6, 8]
        shared.close()
    finally:
        shared.unlink()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"address": 0}, "NULL"),
        (lambda a: {"address": None}, "NULL"),
        (lambda a: {"address": ctypes.c_void_p()}, "NULL"),
        (lambda a: {"address": 16}, "NULL"),
        (lambda a: {"address": a + 2}, "not aligned"),
        (lambda a: {"address": -8}, "overflow"),
        (lambda a: {"address": 2**64 - 8}, "overflow"),
        (lambda a: {"address": float(a)}, "An address is an int"),
        (lambda a: {"shape": (2**62, 4)}, "overflows"),
        (lambda a: {"shape": (-4,)}, "negative"),
        (lambda a: {"nbytes": 15}, "needs 16 bytes, and nbytes is only 15"),
        (lambda a: {"address": a + 4}, "the owner has only 12"),
        (lambda a: {"dtype": object}, "Strings"),
        (lambda a: {"dtype": ">f4"}, "byte order"),
        (lambda a: {"kind": "handle"}, "no pointers of kind 'handle'"),
    ],
)
def test_what_can_be_checked_is(cpu, change, message):
    owner = np.zeros(4, np.float32)
    arguments = {"address": owner.ctypes.data, "shape": (4,), "dtype": np.float32, "owner": owner}
    with pytest.raises(ortkit.TensorError, match=message):
        cpu.from_pointer(**{**arguments, **change(owner.ctypes.data)})


def test_a_tensor_may_be_the_owner(engine, provider):
    device = engine.device(provider)
    owner = device.from_host(np.arange(4, dtype=np.float32))
    with pytest.raises(ortkit.TensorError, match="the owner has only 16"):
        device.from_pointer(owner.data_ptr, (5,), np.float32, owner)
    tensor = device.from_pointer(owner.data_ptr, (2, 2), np.float32, owner)
    owner.close()
    device.from_host(np.zeros(4, np.float32))
    assert tensor.to_numpy().tolist() == [[0, 1], [2, 3]]


def test_an_empty_tensor_needs_no_memory(cpu):
    assert cpu.from_pointer(0, (0, 3), np.float32).to_numpy().shape == (0, 3)
