"""Tests of a device's own memory: its description, allocation and copies."""

import numpy as np
import pytest

from ortkit.device import Device
from ortkit.engine import Engine
from ortkit.errors import TensorError
from ortkit.memory.dtypes import ELEMENTS, STRING
from ortkit.testing._base import Base
from ortkit.testing._expect import expect, expect_data
from ortkit.testing._memory_info import check_memory_info
from ortkit.testing._samples import noise, rows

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
