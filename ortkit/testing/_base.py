"""The settings and fixtures that all of the suite's tests share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from ortkit._util.files import CACHE_VARIABLE
from ortkit.device import Device, Tensor, provider_of
from ortkit.engine import Engine
from ortkit.errors import TensorError
from ortkit.memory.dtypes import Array
from ortkit.session import Session
from ortkit.testing import _samples
from ortkit.testing._expect import check_memory_info, expect


class Base:
    provider: ClassVar[str] = ""
    """The name, or one device such as "mine:1". If it cannot run, every test fails."""
    plugin: ClassVar[object] = None
    """A module or object to register under that name, if it has no entry point."""
    options: ClassVar[Mapping[str, Any]] = {}
    """Fields of Options for every session."""
    pointer_kind: ClassVar[str | None] = None
    """The `kind` under which `from_pointer` takes back a tensor's own `data_ptr`."""

    _static_shapes = False

    @pytest.fixture(autouse=True)
    def cache_folder(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
        """Each test has an empty cache, so that none passes on what an older plugin compiled."""
        monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
        return tmp_path / "cache"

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
        self._static_shapes = provider_of(device).info.static_shapes
        return device

    @pytest.fixture
    def session(self, engine: Engine, device: Device) -> Session:
        return self._open(engine)

    def _open(self, engine: Engine, model: bytes | Path | None = None, **changes: Any) -> Session:
        session = engine.session(model or _samples.affine_model(), **self._settings(**changes))
        return self._working(session)

    def _working(self, session: Session) -> Session:
        """The session, unless a test of it would pass on another provider's work."""
        placement = session.placement()
        expect(
            placement.get(session.provider),
            f"No work done: {session.provider} took no node, and the placement is {placement}. If "
            "it takes only fixed dims, set ProviderInfo.static_shapes.",
        )
        return session

    def _settings(self, **changes: Any) -> dict[str, Any]:
        dims = {"dims": {"n": len(_samples.rows())}} if self._static_shapes else {}
        return {**dims, **self.options, **changes, "provider": self.provider}

    def _rows(self, count: int, seed: int = 0) -> Array:
        """An input of `count` rows, or of the one size that a session of static shapes takes."""
        return _samples.rows(seed=seed) if self._static_shapes else _samples.rows(count, seed)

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
