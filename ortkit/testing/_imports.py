"""Tests of the ways in: host arrays, DLPack and raw pointers."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest

from ortkit.device import Device, Tensor
from ortkit.memory.dtypes import Array
from ortkit.testing._base import Base
from ortkit.testing._expect import expect, expect_data, expect_refusal
from ortkit.testing._samples import rows


class Producer:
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
        source = {"array": array, "producer": Producer(array), "capsule": array.__dlpack__()}[form]
        _expect_borrowed_or_uploaded(device.from_dlpack(source), array, "from_dlpack")

    def test_from_dlpack_copies_when_told_to(self, device: Device) -> None:
        array = rows()
        tensor = device.from_dlpack(Producer(array), copy=True)
        array += 1
        expect_data(tensor, rows(), "from_dlpack(copy=True), after its source changed")

    def test_from_dlpack_never_copies_when_told_not_to(self, device: Device) -> None:
        array = rows()
        if device.memory_info.host_readable:
            tensor = device.from_dlpack(Producer(array), copy=False)
            _expect_borrowed_or_uploaded(tensor, array, "from_dlpack(copy=False)")
        else:
            with expect_refusal("Hidden copy: from_dlpack(copy=False) of host memory"):
                device.from_dlpack(Producer(array), copy=False)

    def test_from_dlpack_honours_strides(self, device: Device) -> None:
        view = rows(4)[1:, ::2]
        expect_data(device.from_dlpack(Producer(view)), view, "from_dlpack of a strided tensor")
        with expect_refusal("Hidden copy: from_dlpack(copy=False) of a strided tensor"):
            device.from_dlpack(Producer(view), copy=False)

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
