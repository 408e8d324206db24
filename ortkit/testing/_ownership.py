"""Tests that borrowed memory's owner lives exactly as long as something uses the memory."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable

import numpy as np
import pytest

from ortkit.device import Device, Tensor
from ortkit.engine import Engine
from ortkit.memory.dtypes import Array
from ortkit.session import Session
from ortkit.testing._base import Base
from ortkit.testing._expect import expect, expect_data
from ortkit.testing._imports import Producer
from ortkit.testing._samples import affine, rows


class _Owner:
    """Poses as the owner of memory that the test holds, so that dropping it frees nothing."""

    def __init__(self, array: Array | None = None) -> None:
        if array is not None:
            self.__array_interface__ = array.__array_interface__


_HOST_ROUTES: dict[str, Callable[[Device, Array], Tensor]] = {
    "from_host": Device.from_host,
    "from_dlpack": lambda device, array: device.from_dlpack(Producer(array)),
}


class OwnershipTests(Base):
    @pytest.mark.parametrize("route", _HOST_ROUTES)
    def test_host_source_lives_while_it_is_borrowed(self, device: Device, route: str) -> None:
        memory = rows()
        owner = _Owner(memory)
        watched, tensor = weakref.ref(owner), _HOST_ROUTES[route](device, np.asarray(owner))
        del owner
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
