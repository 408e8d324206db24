"""Provider, which has one typed and checked method for each hook."""

from __future__ import annotations

import copy as copying
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ortkit import runtime
from ortkit._util.text import printable, suggest
from ortkit.errors import OptionsError, ProviderError, TensorError
from ortkit.memory import capsule, dlpack, pointer
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import STRING, Array
from ortkit.memory.spec import HOST_MEMORY, MemoryInfo, TensorSpec
from ortkit.model.source import file_digests
from ortkit.options import Options
from ortkit.plugin.hooks import Hooks
from ortkit.plugin.libraries import library_version
from ortkit.plugin.model_info import ModelArguments
from ortkit.plugin.records import (
    API_VERSION,
    DeviceInfo,
    ProviderInfo,
    SessionConfig,
    TuningChoice,
    Unavailable,
)
from ortkit.runtime import NO_LOCK, DeviceLock, SerialLock

if TYPE_CHECKING:
    from ortkit.plugin.registry import Registry

_Record = TypeVar("_Record")

_MODEL_HOOKS = ("ortkit_session_config", "ortkit_prepare_model", "ortkit_attach", "ortkit_compile")
_MEMORY_HOOKS = (
    *("ortkit_memory_info", "ortkit_allocate", "ortkit_adopt_output", "ortkit_copy"),
    *("ortkit_import_host", "ortkit_import_dlpack", "ortkit_import_pointer"),
    *("ortkit_export_host", "ortkit_export_dlpack", "ortkit_synchronize", "ortkit_wait_for"),
)

# By runtime name and not by engine: it is the native library that cannot be entered twice.
_process_locks: dict[str, DeviceLock] = {}


class Provider:
    """A plugin as the rest of the core sees it."""

    def __init__(self, name: str, plugin: object, registry: Registry) -> None:
        self.name, self.registry = name, registry
        self.hooks = Hooks(name, plugin)
        self.info = self._checked_info()
        self._memory: dict[tuple[int, bool], MemoryInfo] = {}
        self._probed: tuple[DeviceInfo, ...] | Unavailable | None = None
        self.library = self.info.runtime_name or self.info.name
        """What does its work. Two plugins may describe the same one."""
        self.process_lock = NO_LOCK
        """What every use of it in this process must hold."""
        if self.info.concurrency == "process":
            self.process_lock = _process_locks.setdefault(self.library, SerialLock())
        self._lender = self._borrow_memory(self.info.memory_from) if self.info.memory_from else None
        self.compiles = not self.info.runtime_name
        """Whether its own SDK runs its graphs, in place of the runtime."""
        self.configures_each_model = self.hooks.takes("ortkit_session_config", "model", "cache_dir")
        """Whether its SessionConfig depends on what is loaded."""
        self.attaches_itself = "ortkit_attach" in self.hooks
        """If not, the runtime is to be asked for it by name."""
        self.attaches_each_model = self.hooks.takes("ortkit_attach", "model", "cache_dir")
        self.has_cache = any(self.hooks.takes(hook, "cache_dir") for hook in _MODEL_HOOKS)

    def version(self) -> list[object]:
        """JSON values that change when its plugin is edited or upgraded, or its library wheel."""
        code = file_digests(self.hooks.source_files(_MODEL_HOOKS))
        return [self.registry.origin(self.name), code, library_version(self.info.runtime_name)]

    def unknown_option(self, keys: Iterable[str]) -> str | None:
        """Words about the first key of `provider_options` that it lacks, to follow "it has"."""
        known = self.info.option_keys
        if known is None or (key := next((k for k in keys if k not in known), None)) is None:
            return None
        return f"no option {key!r}. {suggest(key, known) if known else 'It takes none.'}"

    def prebound(self) -> Provider:
        """This provider for use in every run, where it makes no pluggy call."""
        twin = copying.copy(self)
        twin.hooks = self.hooks.prebound()
        return twin

    def session_lock(self, config: SessionConfig) -> DeviceLock:
        """What the runs of one new session must hold."""
        serial = config.serial or self.info.concurrency == "session"
        return SerialLock() if serial and self.process_lock is NO_LOCK else self.process_lock

    def probe(self) -> tuple[DeviceInfo, ...] | Unavailable:
        if self._probed is None:
            with self.process_lock:
                self._probed = self._probe()
        return self._probed

    def memory_info(self, device_id: int, pinned: bool = False) -> MemoryInfo:
        if (device_id, pinned) not in self._memory:
            memory = self._ask("ortkit_memory_info", MemoryInfo, device_id=device_id, pinned=pinned)
            if pinned and not (memory and memory.pinned):
                raise TensorError(f"Provider {self.name!r} has no pinned memory. Leave pinned off.")
            self._memory[device_id, pinned] = memory or HOST_MEMORY
        return self._memory[device_id, pinned]

    def session_config(
        self, device_id: int, options: Options, about: ModelArguments | None = None
    ) -> SessionConfig:
        """`about` may be left out unless `configures_each_model`."""
        hook = "ortkit_session_config"
        arguments = self._about(hook, about, device_id=device_id, options=options)
        config = self._ask(hook, SessionConfig, **arguments)
        if config is None:
            chosen = {"device_id": device_id} if device_id else {}
            config = SessionConfig.from_options(
                options, provider_options={**chosen, **options.provider_options}
            )
        return config

    @contextmanager
    def loading(self, device_id: int) -> Iterator[None]:
        """Surrounds each attempt to load a model."""
        with self.process_lock:
            try:
                yield
            finally:
                self.hooks.call("ortkit_after_load", device_id=device_id)

    def compile(
        self, device_id: int, options: Options, about: ModelArguments
    ) -> Callable[[dict[str, Any]], Any]:
        hook = "ortkit_compile"
        arguments = self._about(hook, about, device_id=device_id, options=options)
        run: object = self._call(hook, **arguments)
        if not callable(run):
            raise self.hooks.fault(hook, f"returned {type(run).__name__}, not a function")
        return run

    def supports(self, device_id: int, node: object, infer: Callable[[], object]) -> bool:
        """`infer` gives the graph's shapes, and is called only for a hook that names them."""
        hook = "ortkit_supports"
        shapes = infer() if self.hooks.takes(hook, "shapes") else None
        answer = self._call(hook, device_id=device_id, node=node, shapes=shapes)
        return answer is None or bool(answer)

    def prepare_model(self, device_id: int, options: Options, about: ModelArguments) -> Path | None:
        hook = "ortkit_prepare_model"
        found = self._call(hook, **self._about(hook, about), device_id=device_id, options=options)
        if found is None:
            return None
        if not isinstance(found, str | os.PathLike):
            raise self.hooks.fault(hook, f"returned {type(found).__name__}, not a path")
        if not Path(found).is_file():
            raise self.hooks.fault(hook, f"returned {printable(str(found))}, which is not a file")
        return Path(found)

    def attach(
        self, session_options: object, device_id: int, config: SessionConfig, about: ModelArguments
    ) -> None:
        hook = "ortkit_attach"
        arguments = self._about(hook, about, device_id=device_id, config=config)
        self._call(hook, session_options=session_options, **arguments)

    def binding_config(self, device_id: int, options: Options) -> Mapping[str, str]:
        entries = self._ask("ortkit_binding_config", dict, device_id=device_id, options=options)
        return entries or {}

    def tuning_choices(self, device_id: int) -> Sequence[TuningChoice]:
        hook = "ortkit_tuning_choices"
        choices = self.hooks.listed(hook, TuningChoice, device_id=device_id)
        try:
            for choice in choices:
                Options().replace(**choice.changes)
        except (OptionsError, TypeError) as error:
            raise self.hooks.fault(hook, f"gave a bad choice: {str(error).rstrip('.')}") from None
        return choices

    def allocate(self, device_id: int, spec: TensorSpec, pinned: bool = False) -> Buffer:
        memory = self.memory_info(device_id, pinned)
        self.process_lock.sweep()
        with self.process_lock:
            buffer = self._buffer(
                "ortkit_allocate", memory, spec, device_id=device_id, spec=spec, pinned=pinned
            )
            return buffer or self._guarded(Buffer.allocate(spec, memory))

    def import_host(self, device_id: int, array: Array) -> Buffer:
        memory = self.memory_info(device_id)
        buffer = self._buffer("ortkit_import_host", memory, array, device_id=device_id, array=array)
        if buffer is not None:
            return buffer
        if memory.host_readable:
            return Buffer.from_array(array, memory)
        return self.duplicate(device_id, Buffer.from_array(array))

    def import_dlpack(
        self, device_id: int, source: object, copy: bool | None, stream: int | None = None
    ) -> Buffer:
        memory = self.memory_info(device_id)
        arguments = {"device_id": device_id, "source": source, "copy": copy, "stream": stream}
        buffer = self._buffer("ortkit_import_dlpack", memory, None, **arguments)
        if buffer is not None:
            return buffer
        if memory.host_readable:
            return dlpack.import_host(source, copy, memory)
        if dlpack.is_on_host(source):
            dlpack.refuse_copy(copy, "it is on the host, and would be uploaded")
        return self.duplicate(device_id, dlpack.import_host(source))

    def import_pointer(
        self, device_id: int, address: int, spec: TensorSpec, owner: object, kind: str | None
    ) -> Buffer:
        memory = self.memory_info(device_id)
        arguments = {"address": address, "spec": spec, "owner": owner, "kind": kind}
        buffer = self._buffer(
            "ortkit_import_pointer", memory, spec, device_id=device_id, **arguments
        )
        if buffer is not None:
            return buffer
        if kind is not None:
            raise TensorError(f"Provider {self.name!r} has no pointers of kind {kind!r}.")
        if not memory.host_readable:
            raise TensorError(f"Provider {self.name!r} cannot import pointers. Use from_host.")
        return pointer.import_host(address, spec, owner, memory)

    def adopt_output(self, device_id: int, buffer: Buffer) -> Buffer:
        arguments = {"device_id": device_id, "buffer": buffer}
        adopted = self._buffer("ortkit_adopt_output", buffer.memory, buffer.spec, **arguments)
        return adopted or buffer

    def export_host(self, buffer: Buffer, out: Array) -> None:
        if buffer.element is STRING:  # which lies on the host, whatever the provider
            np.copyto(out, buffer.read())
        elif "ortkit_export_host" in self.hooks:
            self._call("ortkit_export_host", buffer=buffer, out=out)
        else:
            self.copy(buffer, Buffer.from_array(out))

    def export_dlpack(self, buffer: Buffer, stream: int | None, versioned: bool) -> object:
        hook = "ortkit_export_dlpack"
        exported = self.hooks.call(hook, buffer=buffer, stream=stream, versioned=versioned)
        if exported is None:
            self.synchronize(buffer.memory.device_id)
            return capsule.to_capsule(buffer, versioned)
        if not capsule.is_capsule(exported):
            raise self.hooks.fault(hook, f"returned {type(exported).__name__}, not a capsule")
        return exported

    def copy(self, source: Buffer, target: Buffer, stream: int | None = None) -> None:
        assert (source.shape, source.element) == (target.shape, target.element)
        if source.storage is not None and target.storage is not None:
            np.copyto(target.storage, source.storage)
        elif source.nbytes:
            with self.process_lock:
                self._copy_on_device(source, target, stream)

    def duplicate(self, device_id: int, source: Buffer, stream: int | None = None) -> Buffer:
        """A copy of `source` in new memory on the device."""
        target = self.allocate(device_id, source.spec)
        self.copy(source, target, stream)
        return target

    def synchronize(self, device_id: int, stream: int | None = None) -> None:
        self._call("ortkit_synchronize", device_id=device_id, stream=stream)

    def wait_for(self, device_id: int, buffers: Sequence[Buffer], stream: int | None) -> None:
        hook = "ortkit_wait_for" if "ortkit_wait_for" in self.hooks else "ortkit_synchronize"
        self._call(hook, device_id=device_id, buffers=buffers, stream=stream)

    def _copy_on_device(self, source: Buffer, target: Buffer, stream: int | None) -> None:
        if "ortkit_copy" in self.hooks:
            self.hooks.call("ortkit_copy", source=source, target=target, stream=stream)
            return
        try:
            runtime.values.copy(source.value, target.value)
        except Exception as error:
            raise TensorError(
                f"Cannot copy from {source.memory.name} to {target.memory.name} memory: "
                f"{runtime.explain(error)}."
            ) from error

    def _guarded(self, buffer: Buffer) -> Buffer:
        if buffer.storage is None:
            self.process_lock.guard_release(buffer.value)
        return buffer

    def _checked_info(self) -> ProviderInfo:
        info = self._ask("ortkit_provider_info", ProviderInfo)
        if info is None:
            raise ProviderError("It lacks the required hook ortkit_provider_info.")
        if not isinstance(info.api_version, int) or info.api_version > API_VERSION:
            raise ProviderError(
                f"It needs api_version {info.api_version}, and this ortkit has {API_VERSION}. "
                "Upgrade ortkit."
            )
        if info.concurrency not in ("shared", "session", "process"):
            raise ProviderError("Its concurrency must be 'shared', 'session' or 'process'.")
        if not (isinstance(info.priority, int) and isinstance(info.runtime_name, str)):
            raise ProviderError("Its priority must be an int, and its runtime_name a str.")
        if not isinstance(info.memory_from, str | None):
            raise ProviderError("Its memory_from must be a plugin's name.")
        if not info.runtime_name and "ortkit_compile" not in self.hooks:
            raise ProviderError("It needs either a runtime_name or the hook ortkit_compile.")
        if not info.runtime_name and (info.memory_from or "ortkit_memory_info" in self.hooks):
            raise ProviderError(
                "A provider with ortkit_compile uses the host's memory. "
                "Leave out memory_from and ortkit_memory_info."
            )
        return info

    def _borrow_memory(self, name: str) -> Provider:
        lender = self.registry.lender(name.lower())
        self.hooks.borrow(lender.hooks, _MEMORY_HOOKS)
        if lender.info.concurrency == "process":  # so its memory may be used only under its lock
            self.info = dataclasses.replace(self.info, concurrency="process")
            self.process_lock = lender.process_lock
        return lender

    def _probe(self) -> tuple[DeviceInfo, ...] | Unavailable:
        lent = self._lender.probe() if self._lender else (DeviceInfo(name=self.name),)
        built_in = runtime.load().get_available_providers()
        found = self.hooks.call("ortkit_probe")
        if found is None and not self.compiles and self.info.runtime_name not in built_in:
            found = Unavailable(f"The installed ONNX Runtime has no {self.info.runtime_name}")
        if isinstance(lent, Unavailable):
            found = _without_memory(found, str(self.info.memory_from), lent)
        found = lent if found is None else found
        if isinstance(found, Unavailable):
            return dataclasses.replace(found, fix=found.fix or self.info.install_hint)
        if not (isinstance(found, Sequence) and all(isinstance(d, DeviceInfo) for d in found)):
            raise self.hooks.fault("ortkit_probe", "must return DeviceInfos or an Unavailable")
        return tuple(found) or Unavailable("It found no device", self.info.install_hint)

    def _about(
        self, hook: str, about: ModelArguments | None, **others: object
    ) -> dict[str, object]:
        """A hook's arguments. The cache is opened only for one that names it."""
        cache_dir = about.cache_dir() if about and self.hooks.takes(hook, "cache_dir") else None
        return {**others, "model": about and about.model, "cache_dir": cache_dir}

    def _call(self, hook: str, **arguments: object) -> Any:
        with self.process_lock:
            return self.hooks.call(hook, **arguments)

    def _ask(self, hook: str, record: type[_Record], /, **arguments: object) -> _Record | None:
        result = self.hooks.call(hook, **arguments)
        if result is None or isinstance(result, record):
            return result
        raise self.hooks.fault(hook, f"returned {type(result).__name__}, not {record.__name__}")

    def _buffer(
        self,
        hook: str,
        memory: MemoryInfo,
        like: TensorSpec | Array | None,
        /,
        **arguments: object,
    ) -> Buffer | None:
        """A hook's buffer, which must lie in `memory` and have the shape and dtype of `like`."""
        with self.process_lock:
            buffer = self._ask(hook, Buffer, **arguments)
        if buffer is None:
            return None
        self._guarded(buffer)
        if buffer.memory != memory:
            raise self.hooks.fault(hook, f"returned {buffer!r}, not one in {memory.name}")
        if like is not None and (buffer.shape, buffer.dtype) != (like.shape, like.dtype):
            raise self.hooks.fault(hook, f"returned {buffer!r}, not {like.dtype} {like.shape}")
        return buffer


def _without_memory(found: object, lender: str, why: Unavailable) -> Unavailable:
    """A provider's own reason, if it has one, and why the owner of its memory cannot run."""
    reason = f"It uses the memory of {lender!r}, which cannot run. {why.reason}"
    if isinstance(found, Unavailable):
        reason = f"{found.reason.rstrip('.')}. {reason}"
        return dataclasses.replace(found, reason=reason, fix=found.fix or why.fix)
    return dataclasses.replace(why, reason=reason)
