"""Loading a model on one device, with every option either applied or accounted for."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortkit import runtime
from ortkit._text import printable, suggest
from ortkit.device import Device
from ortkit.errors import ModelError, OptionsError, OrtkitError, ProviderError
from ortkit.model.outline import MalformedError, read_outline
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.records import SessionConfig
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession
from ortkit.session.loaded import LoadedModel
from ortkit.session.signature import Signature

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_DEFAULTS = Options()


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


def load(
    source: ModelSource, device: Device, options: Options, config: SessionConfig
) -> LoadedModel:
    provider, runtime_name = device._provider, device._provider.info.runtime_name
    _check_dims(source, options.dims)
    settings = session_options(options, config)
    by_name = None
    if not provider.attach(settings, device._id, config):
        by_name = [(runtime_name, {key: str(v) for key, v in config.provider_options.items()})]
    model = (source.data or b"") if source.path is None else str(source.path)
    try:
        with warnings.catch_warnings():
            # A provider that the runtime lacks is an error below, not a warning and the CPU.
            warnings.filterwarnings("ignore", "Specified provider")
            native = NativeSession(
                model, settings, by_name, provider.session_lock(), config.run_entries
            )
    except Exception as error:
        raise load_failure(source, device, error) from error
    check_attached(device, native.providers)
    if native.placement and runtime_name not in native.placement:
        warnings.warn(
            f"Provider {provider.name!r} supports none of the nodes of {printable(source.label)}, "
            "so all of them run on the CPU.",
            RuntimeWarning,
            stacklevel=2,
        )
    return LoadedModel(native, Signature(native, source), device, options, config)


def check_attached(device: Device, attached: list[str]) -> None:
    info = device._provider.info
    if info.runtime_name not in attached:
        raise ProviderError(
            f"ONNX Runtime could not start {info.runtime_name}, and would have run on the CPU "
            f"instead. {info.install_hint or 'Check its libraries and driver.'}"
        )


def load_failure(source: ModelSource, device: Device, error: Exception) -> OrtkitError:
    from ortkit.model.diagnosis import diagnose

    if fault := diagnose(source, error):
        return fault
    label, reason = printable(source.label), runtime.explain(error)
    if device._provider.info.runtime_name == CPU_RUNTIME_NAME:
        return ModelError(f"ONNX Runtime cannot load {label}: {reason}.")
    return ProviderError(f"Provider {device._provider.name!r} cannot load {label}: {reason}.")


def session_options(options: Options, config: SessionConfig, settings: Any = None) -> Any:
    """An onnxruntime.SessionOptions for these options: a new one, or `settings` changed."""
    onnxruntime = runtime.load()
    settings = settings or onnxruntime.SessionOptions()
    settings.intra_op_num_threads = config.intra_threads
    settings.inter_op_num_threads = config.inter_threads
    modes = onnxruntime.ExecutionMode
    settings.execution_mode = (
        modes.ORT_PARALLEL if config.inter_threads > 1 else modes.ORT_SEQUENTIAL
    )
    settings.enable_cpu_mem_arena = config.mem_arena
    settings.enable_mem_pattern = config.mem_pattern
    level = _LEVELS[options.optimization]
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
    return settings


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


def _check_dims(source: ModelSource, dims: Mapping[str, int]) -> None:
    """The runtime ignores a name that it does not find."""
    if not dims:
        return
    if source.is_ort_format:
        raise OptionsError("The dims of an .ort file cannot be fixed. Use its .onnx original.")
    try:
        outline = read_outline(source)
    except MalformedError:
        return  # loading explains it
    for name in dims:
        if outline.has_graph and name not in outline.dim_names:
            raise OptionsError(f"The model has no dim {name!r}. {suggest(name, outline.dim_names)}")
