"""HookContext: the `model` and `cache_dir` that providers' hooks get while one graph loads."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ortkit import runtime
from ortkit._util.machine import processor_name
from ortkit.device import Device, provider_of
from ortkit.model.external import WEIGHTS_FOLDER
from ortkit.model.source import ModelSource, file_digests
from ortkit.options import Options
from ortkit.plugin.model_info import ModelArguments, ModelInfo

if TYPE_CHECKING:
    from ortkit.rewrite.compiled import Folder

# Options that no load depends on. The key holds the device in place of `provider`.
_OUTSIDE_A_SESSION = ("provider", "pool_size", "devices", "queue_size", "overload", "batching")


class HookContext(ExitStack):
    """Enter it around a load. Its cache entry is opened when a hook first names `cache_dir`."""

    def __init__(
        self,
        source: ModelSource,
        device: Device,
        options: Options,
        entries: Mapping[str, str],
        *,
        cached: bool = True,
    ) -> None:
        """Unless it is `cached`, hooks get a folder that lasts only for this load."""
        super().__init__()
        self.source = source
        self.entries = {**entries, **weights_entry(source)}
        self._device, self._options, self._cached = device, options, cached
        self._model = self._describe()
        self._folder: Folder | None = None

    @property
    def used_cached_files(self) -> bool:
        return self._folder is not None and self._folder.is_hit

    def arguments(self, device: Device, options: Options) -> ModelArguments:
        """For the hooks of one provider in the chain, which was given these options."""
        return ModelArguments(self._model, partial(self._cache_dir, device, options))

    def _describe(self) -> ModelInfo:
        options = self._options
        entries = {**self.entries, **{k: str(v) for k, v in options.runtime_config.items()}}
        return ModelInfo(self.source, options.dims, entries, self._scratch)

    def _scratch(self) -> Path:
        from ortkit._util.scratch import working_folder

        return self.enter_context(working_folder())

    def _cache_dir(self, device: Device, options: Options) -> Path:
        from ortkit.rewrite import cache

        if self._folder is None:
            self._folder = self.enter_context(self._entry())
        is_first = device is self._device
        # Short names, as Windows limits a path's length.
        name = "first" if is_first else cache.key(_identity(device, options))[:12]
        path = self._folder.path / name
        path.mkdir(exist_ok=True)
        return path

    def _entry(self) -> AbstractContextManager[Folder]:
        from ortkit.rewrite import cache, compiled

        if not self._cached:
            return compiled.scratch()
        digest = self._model.digest
        # The entries' values follow from the model and the options, or are only paths.
        key = cache.key(digest, sorted(self.entries), _identity(self._device, self._options))
        return compiled.using(key, lambda: self._describe().digest == digest)


def weights_entry(source: ModelSource) -> dict[str, str]:
    """The session config entry that leads the runtime to the external weights of bytes, if any."""
    return {WEIGHTS_FOLDER: str(source.folder)} if source.folder else {}


def _identity(device: Device, options: Options) -> list[object]:
    """Everything but the model that could change what a provider compiles."""
    provider = provider_of(device)
    # An option may name a file, such as a table of int8 scales.
    texts = [value for _, value in sorted(options.provider_options.items()) if type(value) is str]
    return [
        [provider.name, provider.info.runtime_name, provider.version()],
        [device.name, device.info.name, processor_name(), runtime.load().get_build_info()],
        {name: value for name, value in vars(options).items() if name not in _OUTSIDE_A_SESSION},
        file_digests([*options.op_libraries, *texts]),
    ]
