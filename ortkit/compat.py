"""A drop-in for onnxruntime.InferenceSession: change the import, and nothing else."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import compress
from typing import Any

from ortkit import runtime
from ortkit._util.machine import usable_cores
from ortkit._util.text import printable, warn_caller
from ortkit.device.selection import AUTO
from ortkit.engine import Engine
from ortkit.errors import ProviderError
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ModelSource, locate
from ortkit.options import Options
from ortkit.session import loading

__all__ = ["InferenceSession"]

_OPTIONS_VARIABLE = "ORTKIT_OPTIONS"
_Base: Any = runtime.load().InferenceSession


class InferenceSession(_Base):  # type: ignore[misc]
    """The runtime's session, which never falls back to a provider that was not listed.

    Threads default to the cores that the process may use. `options` is an Options or the path of
    its file, by default $ORTKIT_OPTIONS; its fields that are not at their defaults win.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        options: Options | str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        settings = sess_options or runtime.load().SessionOptions()
        settings.intra_op_num_threads = settings.intra_op_num_threads or usable_cores()
        required = _names(providers)
        if options := options or os.environ.get(_OPTIONS_VARIABLE):
            options = options if isinstance(options, Options) else Options.load(options)
            source = locate(path_or_bytes)
            loading.check_dims(source, outline_if_any(source), options.dims)
            chosen = _apply(options, settings)
            if chosen is not None:
                (required, providers), provider_options = chosen, None
            if options.fuse:
                path_or_bytes = _fused(source, options, settings, required) or path_or_bytes
        keywords["enable_fallback"] = 0
        available = _only_available(providers, provider_options)
        super().__init__(path_or_bytes, settings, *available, **keywords)
        _check_providers(required, self.get_providers())

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """As the runtime's, but a ProviderError if none of `providers` starts."""
        super().set_providers(*_only_available(providers, provider_options))
        _check_providers(_names(providers), self.get_providers())


def _apply(options: Options, settings: Any) -> tuple[list[str], Any] | None:
    """Put options on `settings`. If they choose a provider, its name and the argument for it."""
    chooses = options.provider != AUTO
    device = Engine().device(options.provider if chooses else runtime.CPU_RUNTIME_NAME)
    mode = None if options.inter_threads else settings.execution_mode
    options = options.replace(
        intra_threads=options.intra_threads or settings.intra_op_num_threads,
        inter_threads=options.inter_threads or max(1, settings.inter_op_num_threads),
        mem_arena=options.mem_arena and settings.enable_cpu_mem_arena,
    )
    # There is no `unapplied` here to list an option in, so each must hold.
    options, config, _ = loading.configure(device, options, strict=True)
    loading.apply_settings(settings, options, config)
    if mode is not None:
        settings.execution_mode = mode
    if not chooses:
        return None
    return [device._provider.info.runtime_name], loading.attach(settings, device, config)


def _fused(source: ModelSource, options: Options, settings: Any, listed: list[str]) -> bytes | None:
    """The fused graph for the provider that will run it, or else a warning that says why not."""
    from ortkit.rewrite import fusion

    available = runtime.load().get_available_providers()
    first = next((name for name in listed if name in available), runtime.CPU_RUNTIME_NAME)
    try:
        device = Engine().device(first if options.provider == AUTO else options.provider)
        _, config, _ = loading.configure(device, options, strict=False)
        fused = fusion.find(source, device, config)
    except (fusion.NotFusedError, ProviderError) as refusal:
        warn_caller(f"{printable(source.label)} is not fused: {str(refusal).rstrip('.')}.")
        return None
    for key, value in fused.entries.items():
        settings.add_session_config_entry(key, value)
    return fused.model


def _names(providers: Sequence[Any] | None) -> list[str]:
    return [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]


def _only_available(providers: Any, provider_options: Any) -> tuple[Any, Any]:
    """The arguments without what this build lacks, of which the runtime would only warn."""
    available = runtime.load().get_available_providers()
    kept = [name in available for name in _names(providers)]
    if all(kept):
        return providers, provider_options
    if not any(kept):
        _check_providers(_names(providers), [])
    options = provider_options and list(compress(provider_options, kept))
    return list(compress(providers, kept)), options


def _check_providers(listed: list[str], started: list[str]) -> None:
    if not listed or listed[0] in started:
        return
    problem = f"ONNX Runtime could not start {listed[0]}"
    fallback = next((name for name in listed if name in started), None)
    if fallback is None:
        raise ProviderError(f"{problem}, and would have run on the CPU. `ortkit doctor` says why.")
    warn_caller(f"{problem}, so {fallback} is used.")
