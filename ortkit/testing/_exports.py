"""Tests of the ways out: host copies, views and DLPack."""

import numpy as np

from ortkit.device import Device
from ortkit.engine import Engine
from ortkit.memory.spec import DLPACK_CPU
from ortkit.plugin import take_dlpack
from ortkit.testing._base import Base
from ortkit.testing._expect import expect, expect_data, expect_refusal
from ortkit.testing._samples import noise, rows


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
