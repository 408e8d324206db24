"""Tests of a device's memory: allocation, copies, the ways in and out, and how long owners live."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from ortkit.device import Device, Tensor
from ortkit.engine import Engine
from ortkit.errors import TensorError
from ortkit.memory.dtypes import ELEMENTS, STRING, Array
from ortkit.memory.spec import DLPACK_CPU
from ortkit.plugin import take_dlpack
from ortkit.session import Session
from ortkit.testing._base import Base
from ortkit.testing._expect import check_memory_info, expect, expect_data, expect_refusal
from ortkit.testing._samples import affine, noise, rows

REQUIRED_DTYPES = ("float32", "float16", "int64", "int32", "uint8", "bool")


class StorageTests(Base):
    def test_memory_info_is_true(self, engine: Engine) -> None:
        check_memory_info(engine.device(self.provider))

    @pytest.mark.parametrize("dtype", [e.numpy_name for e in ELEMENTS if e is not STRING])
    def test_dtype_survives_a_round_trip(self, device: Device, dtype: str) -> None:
        array = noise((3, 5), dtype)
        try:
            imported, allocated = device.from_host(array), self._filled(device, array)
        except TensorError as refusal:
            if dtype in REQUIRED_DTYPES:
                raise
            pytest.skip(f"It holds no {dtype}: {refusal}")
        expect_data(imported, array, "from_host, then to_numpy")
        expect_data(allocated, array, "empty and copy_from, then to_numpy")

    @pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,), (7,), (2**20 + 3,)], ids=str)
    def test_size_survives_a_round_trip(self, device: Device, shape: tuple[int, ...]) -> None:
        array = noise(shape, np.uint8)
        imported, allocated = device.from_host(array), device.empty(shape, np.uint8)
        allocated.copy_from(imported)
        expect_data(imported, array, "from_host, then to_numpy")
        expect_data(allocated, array, "A copy within the device")

    def test_tensors_do_not_share_memory(self, device: Device) -> None:
        tensors = [self._filled(device, rows(seed=seed)) for seed in range(8)]
        tensors[0].copy_from(tensors[1])
        tensors[1].copy_from(rows(seed=0))
        device.synchronize()
        for tensor, seed in zip(tensors, (1, 0, *range(2, 8)), strict=True):
            expect_data(tensor, rows(seed=seed), "One of several live tensors")

    def test_tensors_move_to_and_from_the_cpu(self, engine: Engine, device: Device) -> None:
        cpu = engine.device("cpu")
        there = cpu.from_host(rows()).to(device)
        expect(there.device == device, f"tensor.to gave {there}, not one on {device.name}.")
        expect_data(there.to(cpu), rows(), "tensor.to, there and back")


class _Producer:
    """Another library's tensor on the host: it offers DLPack and nothing else."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack__(self, **arguments: Any) -> object:
        return self._array.__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


class ImportTests(Base):
    def test_from_host_borrows_only_host_memory(self, device: Device) -> None:
        array = rows()
        _expect_borrowed_or_uploaded(device.from_host(array), array, "from_host")

    def test_from_host_takes_any_layout(self, device: Device) -> None:
        array = rows(4)
        frozen = np.frombuffer(array.tobytes(), np.float32)
        for name, view in {"strided": array[::2], "Fortran": array.T, "read-only": frozen}.items():
            expect_data(device.from_host(view), view, f"from_host of a {name} array")
        expect_data(device.from_host(array.astype(">f4")), array, "from_host of a big-endian array")

    @pytest.mark.parametrize("form", ["array", "producer", "capsule"])
    def test_from_dlpack_borrows_only_host_memory(self, device: Device, form: str) -> None:
        array = rows()
        source = {"array": array, "producer": _Producer(array), "capsule": array.__dlpack__()}[form]
        _expect_borrowed_or_uploaded(device.from_dlpack(source), array, "from_dlpack")

    def test_from_dlpack_copies_when_told_to(self, device: Device) -> None:
        array = rows()
        tensor = device.from_dlpack(_Producer(array), copy=True)
        array += 1
        expect_data(tensor, rows(), "from_dlpack(copy=True), after its source changed")

    def test_from_dlpack_never_copies_when_told_not_to(self, device: Device) -> None:
        array = rows()
        if device.memory_info.host_readable:
            tensor = device.from_dlpack(_Producer(array), copy=False)
            _expect_borrowed_or_uploaded(tensor, array, "from_dlpack(copy=False)")
        else:
            with expect_refusal("Hidden copy: from_dlpack(copy=False) of host memory"):
                device.from_dlpack(_Producer(array), copy=False)

    def test_from_dlpack_honours_strides(self, device: Device) -> None:
        view = rows(4)[1:, ::2]
        expect_data(device.from_dlpack(_Producer(view)), view, "from_dlpack of a strided tensor")
        with expect_refusal("Hidden copy: from_dlpack(copy=False) of a strided tensor"):
            device.from_dlpack(_Producer(view), copy=False)

    def test_from_pointer_borrows(self, device: Device) -> None:
        original = self._filled(device, rows())
        borrowed = self._borrowed(original, original)
        expect_data(borrowed, rows(), "from_pointer")
        original.copy_from(rows(seed=1))
        expect_data(borrowed, rows(seed=1), "Hidden copy: from_pointer, after its memory changed")
        borrowed.copy_from(rows(seed=2))
        expect_data(original, rows(seed=2), "Hidden copy: memory written through from_pointer")

    def test_from_pointer_refuses_an_unknown_kind(self, device: Device) -> None:
        tensor = self._filled(device, rows())
        with expect_refusal("from_pointer(kind='no such kind')"):
            device.from_pointer(tensor.data_ptr, (3, 4), np.float32, tensor, kind="no such kind")


def _expect_borrowed_or_uploaded(tensor: Tensor, source: Array, route: str) -> None:
    before = source.copy()
    if tensor.device.memory_info.host_readable:
        expect_data(tensor, before, route)
        expect(
            tensor.data_ptr == source.ctypes.data,
            f"Hidden copy: the host can read this device's memory, so {route} must borrow.",
        )
    else:
        source += 1
        expect_data(tensor, before, f"{route}, after its source changed")


class ExportTests(Base):
    def test_to_numpy_gives_a_copy(self, device: Device) -> None:
        tensor = self._filled(device, rows())
        tensor.to_numpy()[...] = 0
        expect_data(tensor, rows(), "A tensor, after its to_numpy() was overwritten")

    def test_to_numpy_fills_out_and_nothing_else(self, device: Device) -> None:
        array, guarded = noise((5,), np.uint8), np.full(32, 0xA5, np.uint8)
        wanted = guarded.copy()
        wanted[8:13] = array
        self._filled(device, array).to_numpy(out=guarded[8:13])
        expect_data(guarded, wanted, "to_numpy(out=...), with the bytes around out")

    def test_view_is_live_or_refused(self, device: Device) -> None:
        tensor = self._filled(device, rows())
        if not device.memory_info.host_readable:
            with expect_refusal("view() of memory that the host cannot read"):
                tensor.view()
            return
        view = tensor.view()
        tensor.copy_from(rows(seed=1))
        expect_data(view, rows(seed=1), "Hidden copy: a view, after its tensor changed")

    def test_dlpack_export_shares_memory_or_is_refused(self, device: Device) -> None:
        tensor, memory = self._filled(device, rows()), device.memory_info
        if memory.dlpack_type is None:
            with expect_refusal("DLPack export of memory that has no dlpack_type"):
                tensor.__dlpack__()
            return
        exported = take_dlpack(tensor)
        expect(
            exported.device == tensor.__dlpack_device__(),
            f"The capsule says device {exported.device}, not {tensor.__dlpack_device__()}.",
        )
        expect(exported.address == tensor.data_ptr, "Hidden copy: the capsule has other memory.")
        back = device.from_dlpack(tensor.__dlpack__(), copy=False)
        expect_data(back, rows(), "DLPack export, then import")
        tensor.copy_from(rows(seed=1))
        expect_data(back, rows(seed=1), "Hidden copy: from_dlpack, after its source changed")

    def test_dlpack_export_gives_a_host_copy_on_request(
        self, device: Device, engine: Engine
    ) -> None:
        tensor = self._filled(device, rows())
        capsule = tensor.__dlpack__(dl_device=(DLPACK_CPU, 0), copy=True)
        tensor.copy_from(rows(seed=1))
        expect_data(engine.device("cpu").from_dlpack(capsule), rows(), "A host copy by DLPack")


class _Owner:
    """Poses as the owner of memory that the test holds, so that dropping it frees nothing."""

    def __init__(self, array: Array | None = None) -> None:
        if array is not None:
            self.__array_interface__ = array.__array_interface__


class OwnershipTests(Base):
    @pytest.mark.parametrize("route", ["from_host", "from_dlpack"])
    def test_host_source_lives_while_it_is_borrowed(self, device: Device, route: str) -> None:
        memory = rows()
        owner = _Owner(memory)
        watched, source = weakref.ref(owner), np.asarray(owner)
        tensor = getattr(device, route)(source if route == "from_host" else _Producer(source))
        del owner, source
        if tensor.data_ptr == memory.ctypes.data:
            expect(_lives(watched), f"Dropped owner: {route} borrows, and let its source die.")
        expect_data(tensor, rows(), route)
        tensor.close()
        device.synchronize()
        expect(not _lives(watched), f"Leaked owner: {route} holds its source after close().")

    @pytest.mark.parametrize("user", ["tensor", "ort_value", "export", "binding"])
    def test_pointer_owner_lives_while_it_is_used(
        self, device: Device, session: Session, user: str
    ) -> None:
        memory, owner = self._filled(device, rows()), _Owner()
        watched, tensor = weakref.ref(owner), self._borrowed(memory, owner)
        exports = device.memory_info.dlpack_type is not None
        users: dict[str, Callable[[], object]] = {
            "tensor": lambda: tensor.to(device),
            "ort_value": lambda: tensor.ort_value,
            "export": lambda: device.from_dlpack(tensor.__dlpack__() if exports else tensor),
            "binding": lambda: session.bind({"x": tensor}),
        }
        held = users[user]()
        del owner
        tensor.close()
        expect(_lives(watched), f"Dropped owner: from_pointer's owner died before its {user}.")
        del held
        gc.collect()
        device.synchronize()
        expect(not _lives(watched), f"Leaked owner: from_pointer's owner outlived its {user}.")

    def test_tensors_outlive_their_session_and_engine(self, engine: Engine, device: Device) -> None:
        uploaded = device.from_host(rows())
        computed = self._open(engine).run_tensors({"x": uploaded})["y"]
        engine.close()
        gc.collect()
        others = [self._filled(device, rows(seed=seed)) for seed in range(1, 5)]
        expect_data(uploaded, rows(), "An imported tensor, after its engine closed")
        expect_data(computed, affine(rows()), "An output, after its session closed")
        expect_data(others[0], rows(seed=1), "A tensor made after its engine closed")


def _lives(watched: weakref.ref[_Owner]) -> bool:
    gc.collect()
    return watched() is not None
