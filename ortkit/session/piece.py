"""Piece: a graph that is being loaded, as the providers' hooks see it."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ortkit import runtime
from ortkit._util.machine import processor_name
from ortkit.device import Device, provider_of
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.model_info import ModelArguments, ModelInfo

if TYPE_CHECKING:
    from ortkit.rewrite.compiled import Folder
    from ortkit.session.plan import LoadPlan

# No session sees these, apart from the first, for which the device stands in a key.
_OUTSIDE_A_SESSION = ("provider", "pool_size", "devices", "queue_size", "overload", "batching")


class Piece(ExitStack):
    """Enter it around a load. Its cache entry is opened when a hook first names `cache_dir`."""

    def __init__(self, plan: LoadPlan, source: ModelSource) -> None:
        super().__init__()
        self.source = source
        self._plan = plan
        self._model = self._describe()
        self._folder: Folder | None = None

    @property
    def used_cached_files(self) -> bool:
        return self._folder is not None and self._folder.is_hit

    def arguments(self, device: Device, options: Options) -> ModelArguments:
        """For the hooks of one provider in the chain, which was given these options."""
        return ModelArguments(self._model, partial(self._cache_dir, device, options))

    def _describe(self) -> ModelInfo:
        options = self._plan.options
        entries = {**self._plan.entries, **{k: str(v) for k, v in options.runtime_config.items()}}
        return ModelInfo(self.source, options.dims, entries)

    def _cache_dir(self, device: Device, options: Options) -> Path:
        from ortkit.rewrite import cache, compiled

        plan, digest = self._plan, self._model.digest
        if self._folder is None:
            # The entries' values follow from the model and the options, or are only paths.
            key = cache.key(digest, sorted(plan.entries), _identity(plan.device, plan.options))
            using = compiled.using(key, lambda: self._describe().digest == digest)
            self._folder = self.enter_context(using)
        # Short names, as Windows limits a path's length.
        name = "first" if device is plan.device else cache.key(_identity(device, options))[:12]
        path = self._folder.path / name
        path.mkdir(exist_ok=True)
        return path


def _identity(device: Device, options: Options) -> list[object]:
    """Everything but the model that could change what a provider compiles."""
    provider = provider_of(device)
    libraries = [Path(name) for name in options.op_libraries]
    return [
        [provider.name, provider.info.runtime_name, provider.version()],
        [device.name, device.info.name, processor_name(), runtime.load().get_build_info()],
        {name: value for name, value in vars(options).items() if name not in _OUTSIDE_A_SESSION},
        [ModelSource(str(path), path).sha256() for path in libraries if path.is_file()],
    ]
