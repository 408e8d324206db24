"""Reused memory on the way to and from a device: host blocks, and a binding's device inputs."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Collection, Mapping
from typing import TypeVar

import numpy as np

from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import STRING, Array
from ortkit.memory.host import address_of
from ortkit.memory.spec import HOST_MEMORY, TensorSpec
from ortkit.plugin.provider import Provider
from ortkit.runtime import NativeValue

_Other = TypeVar("_Other")

_GROWTH = 1.5  # so that slowly growing shapes do not reallocate on every run


class BufferCache:
    """A grow-only host block for each name, page-locked if asked. For one caller at a time."""

    def __init__(self, provider: Provider, device_id: int, *, pinned: bool) -> None:
        self._provider = provider
        self._device_id = device_id
        self._pinned = pinned
        self._blocks: dict[str, Array] = {}
        self._bounds: list[int] | None = None
        """Where each block starts and ends, in order. None after a change."""

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in list(self._blocks.values()))

    def carve(self, name: str, spec: TensorSpec) -> Buffer:
        """The front of a block, which is replaced by a larger one if it is too small."""
        needed = spec.nbytes
        block = self._blocks.get(name)
        if block is None or block.nbytes < needed:
            size = max(needed, 0 if block is None else int(block.nbytes * _GROWTH))
            self._bounds = None
            block = self._blocks[name] = self._allocate(size)
        return Buffer.from_address(block.ctypes.data, spec, block)

    def drop(self, name: str) -> None:
        self._bounds = None
        self._blocks.pop(name, None)

    def holds(self, array: Array) -> bool:
        """Whether this is a view of one of the blocks."""
        if array.flags.owndata:
            return False
        if self._bounds is None:
            blocks = self._blocks.values()
            self._bounds = sorted(address_of(b) + end for b in blocks for end in (0, b.nbytes))
        return bisect(self._bounds, address_of(array)) % 2 == 1

    def stage(self, feeds: Mapping[str, Buffer | _Other]) -> dict[str, Buffer | _Other]:
        """The feeds with each pageable host tensor moved to page-locked memory, if that is on."""
        staged = dict(feeds)
        for name, feed in feeds.items() if self._pinned else ():
            if isinstance(feed, Buffer) and _is_pageable(feed):
                staged[name] = target = self.carve(name, feed.spec)
                self._provider.copy(feed, target)
        return staged

    def _allocate(self, nbytes: int) -> Array:
        spec = TensorSpec((nbytes,), np.dtype(np.uint8))
        if self._pinned or self._provider.memory_info(self._device_id).host_readable:
            return self._provider.allocate(self._device_id, spec, self._pinned).read()
        return Buffer.allocate(spec).read()


def _is_pageable(buffer: Buffer) -> bool:
    return buffer.storage is not None and not buffer.memory.pinned and buffer.element is not STRING


class Uploader:
    """Copies one binding's host inputs to the device, and returns when each is there.

    The runtime queues its own copy on any idle stream, and does not wait for it. Once two threads
    have used the session, the run can get another stream, and read the input too early.
    """

    def __init__(self, provider: Provider, device_id: int, names: Collection[str]) -> None:
        """`names` are the numeric inputs that the runtime reads on the device."""
        self._provider, self._device_id, self._names = provider, device_id, names
        self._targets: dict[str, Buffer] = {}

    def __call__(self, name: str, value: NativeValue) -> NativeValue:
        if name not in self._names or value.device_name() != "cpu":
            return value
        on_host = Buffer.from_value(value, HOST_MEMORY)
        target = self._targets.get(name)
        if target is None or target.shape != on_host.shape:
            target = self._targets[name] = self._provider.allocate(self._device_id, on_host.spec)
        self._provider.copy(on_host, target)
        return target.value
