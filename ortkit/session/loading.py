"""Loading a model on one device, with every option either applied or accounted for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ortkit import runtime
from ortkit._util.text import printable, suggest, warn_caller
from ortkit.device import Device
from ortkit.errors import ModelError, OptionsError, OrtkitError, ProviderError
from ortkit.model.outline import Outline, outline_if_any
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.records import SessionConfig
from ortkit.runtime import CPU_RUNTIME_NAME, NO_LOCK, NativeSession
from ortkit.session.loaded import LoadedModel
from ortkit.session.signature import Signature

_LOWER_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
}
_DEFAULTS = Options()
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

OPENER: ContextVar[Callable[..., NativeSession]] = ContextVar("opener", default=NativeSession)
"""Makes the runtime's session for each piece. The profiler sets its own while it loads."""


def configure(
    device: Device, options: Options, *, strict: bool
) -> tuple[Options, SessionConfig, dict[str, str]]:
    """What will take effect, as options and as settings, and why the rest will not.

    Under `strict`, an option that the provider cannot honour is an error.
    """
    provider = device._provider
    known, unapplied = provider.info.option_keys, {}
    if known is not None and (unknown := [k for k in options.provider_options if k not in known]):
        advice = suggest(unknown[0], known) if known else "It takes none."
        unapplied["provider_options"] = f"it has no option {unknown[0]!r}. {advice}"
        kept = {key: value for key, value in options.provider_options.items() if key in known}
        options = options.replace(provider_options=kept)
    config = provider.session_config(device._id, options)
    unapplied.update(config.unapplied)
    if strict and unapplied:
        name, reason = next(iter(unapplied.items()))
        ending = reason if reason.endswith((".", "?")) else f"{reason}. Leave that option out."
        raise ProviderError(f"Provider {provider.name!r} cannot honour {name}: {ending}")
    effective = {name: getattr(_DEFAULTS, name) for name in config.unapplied}
    effective.update(
        provider=device.name,
        intra_threads=config.intra_threads,
        inter_threads=config.inter_threads,
        spin=config.spin,
        mem_arena=config.mem_arena,
    )
    return options.replace(**effective), config, unapplied


def unfused(options: Options, config: SessionConfig, reason: str) -> tuple[Options, SessionConfig]:
    """The same settings with `fuse` unapplied, if it was asked for."""
    if not options.fuse:
        return options, config
    unapplied = {**config.unapplied, "fuse": reason}
    return options.replace(fuse=False), dataclasses.replace(config, unapplied=unapplied)


def load(
    source: ModelSource, device: Device, options: Options, config: SessionConfig
) -> LoadedModel:
    model = load_piece(source, source, device, options, config)
    warn_if_all_on_cpu(source, device, model.native.placement)
    return model


def load_piece(
    source: ModelSource, whole: ModelSource, device: Device, options: Options, config: SessionConfig
) -> LoadedModel:
    """Load `source`, which is all or part of `whole`, the model that errors are to describe."""
    provider, outline = device._provider, outline_if_any(source)
    check_dims(source, outline, options.dims)
    settings = runtime.load().SessionOptions()
    # The runtime keeps a memory plan for every input shape that it sees, for ever.
    settings.enable_mem_pattern = _has_one_shape(outline, options.dims)
    apply_settings(settings, options, config)
    by_name = attach(settings, device, config)
    if by_name is not None:  # or the runtime would warn, and load the whole model on the CPU
        _check_attached(device, runtime.load().get_available_providers())
    model = (source.data or b"") if source.path is None else str(source.path)
    try:
        with provider.loading(device._id):
            lock, guard = provider.session_lock(config), config.guard or NO_LOCK
            native = OPENER.get()(model, settings, by_name, lock, config.run_entries, guard)
    except Exception as error:
        raise _load_failure(whole, device, error) from error
    _check_attached(device, native.providers)
    return LoadedModel(native, Signature(native, outline), device, options, config)


def weights_folder_entry(source: ModelSource) -> dict[str, str]:
    """The config entry by which bytes made from `source` find its external weights."""
    return {} if source.path is None else {_WEIGHTS_FOLDER: str(source.path.parent)}


def warn_if_all_on_cpu(source: ModelSource, device: Device, placement: Mapping[str, int]) -> None:
    provider = device._provider
    if placement and provider.info.runtime_name not in placement:
        warn_caller(
            f"Provider {provider.name!r} supports none of the nodes of {printable(source.label)}, "
            "so all of them run on the CPU."
        )


def attach(
    settings: Any, device: Device, config: SessionConfig
) -> list[tuple[str, dict[str, str]]] | None:
    """Let the plugin add its provider to `settings`, or else give the list that asks for it."""
    if device._provider.attach(settings, device._id, config):
        return None
    as_text = {key: str(value) for key, value in config.provider_options.items()}
    return [(device._provider.info.runtime_name, as_text)]


def _check_attached(device: Device, attached: list[str]) -> None:
    info = device._provider.info
    if info.runtime_name not in attached:
        raise ProviderError(
            f"ONNX Runtime could not start {info.runtime_name}, and would have run on the CPU "
            f"instead. {info.install_hint or 'Check its libraries and driver.'}"
        )


def _load_failure(source: ModelSource, device: Device, error: Exception) -> OrtkitError:
    from ortkit.model.diagnosis import diagnose

    if fault := diagnose(source, error):
        return fault
    label, reason = printable(source.label), runtime.explain(error)
    if device._provider.info.runtime_name == CPU_RUNTIME_NAME:
        return ModelError(f"ONNX Runtime cannot load {label}: {reason}.")
    return ProviderError(f"Provider {device._provider.name!r} cannot load {label}: {reason}.")


def apply_settings(settings: Any, options: Options, config: SessionConfig) -> None:
    """Put options on an onnxruntime.SessionOptions, whose own defaults are those of Options."""
    onnxruntime = runtime.load()
    settings.intra_op_num_threads = config.intra_threads
    settings.inter_op_num_threads = config.inter_threads
    if config.inter_threads > 1:
        settings.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    settings.enable_cpu_mem_arena = config.mem_arena
    settings.enable_mem_pattern &= config.mem_pattern
    if level := _LOWER_LEVELS.get(options.optimization):
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    entries = dict(config.entries)
    if config.spin is not None:
        for threads in ("intra_op", "inter_op"):
            entries[f"session.{threads}.allow_spinning"] = str(int(config.spin))
    for key, value in entries.items():
        settings.add_session_config_entry(key, value)
    for name, size in options.dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    for library in options.op_libraries:
        _register_operators(settings, Path(library))


def _register_operators(settings: Any, library: Path) -> None:
    label = printable(str(library))
    if not library.is_file():
        raise OptionsError(f"op_libraries names {label}, which is not a file. Check the path.")
    try:
        settings.register_custom_ops_library(str(library.absolute()))
    except Exception as error:
        raise OptionsError(
            f"{label} is not a library of custom operators: {runtime.explain(error)}."
        ) from error


def check_dims(source: ModelSource, outline: Outline | None, dims: Mapping[str, int]) -> None:
    """The runtime ignores a name that it does not find."""
    if dims and source.is_ort_format:
        raise OptionsError("The dims of an .ort file cannot be fixed. Use its .onnx original.")
    if outline is not None:
        declared = (dim for shape in outline.inputs.values() for dim in shape or ())
        names = dict.fromkeys(dim for dim in declared if isinstance(dim, str))
        for name in dims:
            if name not in names:
                raise OptionsError(f"The model has no dim {name!r}. {suggest(name, names)}")


def _has_one_shape(outline: Outline | None, dims: Mapping[str, int]) -> bool:
    return outline is not None and all(
        shape is not None and all(isinstance(dim, int) or dim in dims for dim in shape)
        for shape in outline.inputs.values()
    )
