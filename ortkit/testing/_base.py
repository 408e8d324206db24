"""The settings and fixtures that all of the suite's tests share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import pytest

from ortkit.device import Device, Tensor
from ortkit.engine import Engine
from ortkit.errors import TensorError
from ortkit.memory.dtypes import Array
from ortkit.session import Session
from ortkit.testing import _samples
from ortkit.testing._expect import expect
from ortkit.testing._memory_info import check_memory_info


class Base:
    provider: ClassVar[str] = ""
    """The name, or one device such as "mine:1". If it cannot run, every test fails."""
    plugin: ClassVar[object] = None
    """A module or object to register under that name, if it has no entry point."""
    options: ClassVar[Mapping[str, Any]] = {}
    """Fields of Options for every session."""
    pointer_kind: ClassVar[str | None] = None
    """The `kind` under which `from_pointer` takes back a tensor's own `data_ptr`."""

    @pytest.fixture
    def engine(self) -> Iterator[Engine]:
        name = self.provider.partition(":")[0]
        expect(name, f'{type(self).__name__} must say what to test: set provider = "name".')
        with Engine(None if self.plugin is None else {name: self.plugin}) as engine:
            yield engine

    @pytest.fixture
    def device(self, engine: Engine) -> Device:
        """The device under test, unless its memory info is false: using it would then crash."""
        device = engine.device(self.provider)
        check_memory_info(device)
        return device

    @pytest.fixture
    def session(self, engine: Engine, device: Device) -> Session:
        return self._open(engine)

    def _open(self, engine: Engine, model: bytes | None = None, **changes: Any) -> Session:
        return engine.session(model or _samples.affine_model(), **self._settings(**changes))

    def _settings(self, **changes: Any) -> dict[str, Any]:
        return {**self.options, **changes, "provider": self.provider}

    def _filled(self, device: Device, array: Array) -> Tensor:
        """The array's values in memory that the provider allocated."""
        tensor = device.empty(array.shape, array.dtype)
        tensor.copy_from(array)
        return tensor

    def _borrowed(self, tensor: Tensor, owner: object) -> Tensor:
        """The same memory, by way of its raw pointer."""
        device, kind = tensor.device, self.pointer_kind
        try:
            return device.from_pointer(tensor.data_ptr, tensor.shape, np.float32, owner, kind=kind)
        except TensorError as refusal:
            if device.memory_info.host_readable:
                raise
            pytest.skip(f"It imports no pointers: {refusal}")
