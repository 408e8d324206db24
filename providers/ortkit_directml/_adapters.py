"""The machine's adapters, from DXGI, and the Direct3D 12 device of each."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Iterator
from ctypes import c_char_p, c_uint32, c_void_p
from typing import Any, NamedTuple

from ortkit.errors import ProviderError
from ortkit.plugin import DeviceInfo, Unavailable
from ortkit_directml import _com
from ortkit_directml._com import ComError, Interface
from ortkit_directml._identity import MICROSOFT

_FACTORY6 = _com.iid("c1b6694f-ff09-44a9-b03c-77900a0a1d17")
_ADAPTER1 = _com.iid("29038f61-3839-4626-91fd-086879011a05")
DEVICE = _com.iid("189819f1-1db6-4b57-be54-1821339b85f7")

_ENUM_ADAPTERS1, _ENUM_ADAPTER_BY_GPU_PREFERENCE = 12, 29  # slots of IDXGIFactory6
_GET_DESC1 = 10  # slot of IDXGIAdapter1
_ADAPTER_DESC1 = struct.Struct("256sII32xQI4x")  # name, vendor, model, LUID, flags
_HIGH_PERFORMANCE = 2
_FEATURE_LEVEL_11_0 = 0xB000
_SOFTWARE_FLAG = 2
_BASIC_RENDER_DRIVER = (MICROSOFT, 0x8C)  # which lacks that flag when it drives the display

_FIX = "DirectML needs Windows 10 version 1903 or later, and a DirectX 12 GPU with its driver."


class _AdapterDescription(NamedTuple):
    name: str
    luid: int
    software: bool


def probe() -> list[DeviceInfo] | Unavailable:
    """The adapters that have Direct3D 12, fastest first, under the numbers that DXGI gives them."""
    try:
        create_device = _com.library("d3d12").D3D12CreateDevice
        with _factory() as factory:
            ranking = [_describe(adapter).luid for adapter in _fastest_first(factory)]
            usable = [
                (number, _describe(adapter))
                for number, adapter in enumerate(_each(_numbered(factory)))
                # With nowhere to put the device, the call only says whether it could make one.
                if create_device(c_void_p(adapter.address), _FEATURE_LEVEL_11_0, DEVICE, None) >= 0
            ]
    except OSError as error:
        # Direct3D 12 is part of Windows, so an edition without it is no sign of a GPU going unused.
        is_broken = not isinstance(error, FileNotFoundError)
        return Unavailable(f"Direct3D 12 cannot be loaded ({error})", _FIX, broken=is_broken)
    ranks = {luid: rank for rank, luid in enumerate(ranking)}
    usable.sort(key=lambda item: ranks.get(item[1].luid, len(ranks)))
    devices = [
        DeviceInfo(device_id=number, name=description.name, software=description.software)
        for number, description in usable
    ]
    return devices or Unavailable("No adapter supports Direct3D 12", _FIX)


@functools.cache
def device_of(number: int) -> Interface:
    """An adapter's ID3D12Device. Windows has one per process, so it is also the runtime's."""
    create_device = _com.library("d3d12").D3D12CreateDevice
    try:
        with _factory() as factory, _com.obtain(_numbered(factory), number) as adapter:
            return _com.obtain(
                create_device, c_void_p(adapter.address), _FEATURE_LEVEL_11_0, DEVICE
            )
    except ComError as error:
        raise ProviderError(
            f"Direct3D 12 cannot open adapter {number} ({error}). {_FIX}"
        ) from error


def _factory() -> Interface:
    return _com.obtain(_com.library("dxgi").CreateDXGIFactory1, _FACTORY6)


def _numbered(factory: Interface) -> Any:
    return factory.method(_ENUM_ADAPTERS1, c_uint32, c_void_p)


def _fastest_first(factory: Interface) -> Iterator[Interface]:
    ranked = factory.method(_ENUM_ADAPTER_BY_GPU_PREFERENCE, c_uint32, c_uint32, c_char_p, c_void_p)
    return _each(ranked, _HIGH_PERFORMANCE, _ADAPTER1)


def _each(adapter_at: Any, *arguments: object) -> Iterator[Interface]:
    for index in itertools.count():
        try:
            adapter = _com.obtain(adapter_at, index, *arguments)
        except ComError:  # how DXGI ends a list
            return
        with adapter:
            yield adapter


def _describe(adapter: Interface) -> _AdapterDescription:
    raw = ctypes.create_string_buffer(_ADAPTER_DESC1.size)
    _com.check(adapter.method(_GET_DESC1, c_void_p)(raw))
    name, vendor, model, luid, flags = _ADAPTER_DESC1.unpack(raw)
    software = bool(flags & _SOFTWARE_FLAG) or (vendor, model) == _BASIC_RENDER_DRIVER
    return _AdapterDescription(
        name.decode("utf-16-le", "replace").partition("\0")[0], luid, software
    )
