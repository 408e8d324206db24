"""Carrying out a LoadPlan: from its settings to a session of the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortkit import runtime
from ortkit._util.text import printable, warn_caller
from ortkit.errors import ModelError, OptionsError, OrtkitError, ProviderError
from ortkit.model.outline import Outline, outline_if_any
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.records import ProviderInfo, SessionConfig
from ortkit.runtime import CPU_RUNTIME_NAME, NO_LOCK, NativeSession
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import LoadPlan
from ortkit.session.signature import Signature

_LOWER_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
}


def load(plan: LoadPlan) -> LoadedModel:
    model = load_piece(plan, plan.source)
    warn_if_all_on_cpu(plan, model.native.placement)
    return model


def load_piece(plan: LoadPlan, piece: ModelSource) -> LoadedModel:
    """Load all or part of the plan's model. Errors describe the whole."""
    outline = outline_if_any(piece)
    native = open_native(plan, piece, one_shape=_has_one_shape(outline, plan.options.dims))
    return LoadedModel(native, Signature(native, outline), plan, piece)


def open_native(plan: LoadPlan, piece: ModelSource, *, one_shape: bool = False) -> NativeSession:
    provider, config = plan.provider, plan.config
    settings = runtime.load().SessionOptions()
    # The runtime keeps a memory plan for every input shape that it sees, for ever.
    settings.enable_mem_pattern = one_shape
    by_name = prepare(plan, settings)
    if by_name is not None:  # or the runtime would warn, and load the whole model on the CPU
        _check_attached(provider.info, runtime.load().get_available_providers())
    model = (piece.data or b"") if piece.path is None else str(piece.path)
    try:
        with provider.loading(plan.device.info.device_id):
            lock, guard = provider.session_lock(config), config.guard or NO_LOCK
            native = plan.instruments.open_native(
                model, settings, by_name, lock, config.run_entries, guard
            )
    except Exception as error:
        raise _load_failure(plan, error) from error
    _check_attached(provider.info, native.providers)
    return native


def prepare(plan: LoadPlan, settings: Any) -> list[tuple[str, dict[str, str]]] | None:
    """Put the plan on an onnxruntime.SessionOptions.

    Returns the `providers` argument to go with it, or None if the plugin added its provider itself.
    """
    _apply_settings(settings, plan.options, plan.config)
    if plan.provider.attach(settings, plan.device.info.device_id, plan.config):
        return None
    as_text = {key: str(value) for key, value in plan.config.provider_options.items()}
    return [(plan.provider.info.runtime_name, as_text)]


def warn_if_all_on_cpu(plan: LoadPlan, placement: Mapping[str, int]) -> None:
    if placement and plan.provider.info.runtime_name not in placement:
        warn_caller(
            f"Provider {plan.provider.name!r} supports none of the nodes of "
            f"{printable(plan.source.label)}, so all of them run on the CPU."
        )


def _check_attached(info: ProviderInfo, attached: list[str]) -> None:
    if info.runtime_name not in attached:
        raise ProviderError(
            f"ONNX Runtime could not start {info.runtime_name}, and would have run on the CPU "
            f"instead. {info.install_hint or 'Check its libraries and driver.'}"
        )


def _load_failure(plan: LoadPlan, error: Exception) -> OrtkitError:
    from ortkit.model.diagnosis import diagnose

    if fault := diagnose(plan.source, error):
        return fault
    label, reason = printable(plan.source.label), runtime.explain(error)
    if plan.provider.info.runtime_name == CPU_RUNTIME_NAME:
        return ModelError(f"ONNX Runtime cannot load {label}: {reason}.")
    return ProviderError(f"Provider {plan.provider.name!r} cannot load {label}: {reason}.")


def _apply_settings(settings: Any, options: Options, config: SessionConfig) -> None:
    """Only what differs from the defaults of Options is set, as those are the runtime's too."""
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
        settings.add_session_config_entry(key, runtime.native_text(value))
    if config.spin is None:
        runtime.bound_spinning(settings)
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


def _has_one_shape(outline: Outline | None, dims: Mapping[str, int]) -> bool:
    return outline is not None and all(
        shape is not None and all(isinstance(dim, int) or dim in dims for dim in shape)
        for shape in outline.inputs.values()
    )
