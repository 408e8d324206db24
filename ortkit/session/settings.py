"""Putting a LoadPlan's settings on an onnxruntime.SessionOptions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortkit import runtime
from ortkit._util.text import printable
from ortkit.errors import OptionsError
from ortkit.session.plan import LoadPlan

_LOWER_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
}


def apply_settings(settings: Any, plan: LoadPlan) -> None:
    """Only what differs from the defaults of Options is set, as those are the runtime's too."""
    onnxruntime, options, config = runtime.load(), plan.options, plan.config
    settings.intra_op_num_threads = config.intra_threads
    settings.inter_op_num_threads = config.inter_threads
    if config.inter_threads > 1:
        settings.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    settings.enable_cpu_mem_arena = config.mem_arena
    settings.enable_mem_pattern &= config.mem_pattern
    if level := _LOWER_LEVELS.get(options.optimization):
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    put_entries(settings, _entries(plan))
    if config.spin is None:
        runtime.bound_spinning(settings)
    for name, size in options.dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    for library in options.op_libraries:
        _register_operators(settings, Path(library))


def put_entries(settings: Any, entries: Mapping[str, str]) -> None:
    for key, value in entries.items():
        try:
            settings.add_session_config_entry(key, runtime.native_text(value))
        except (RuntimeError, TypeError) as error:
            reason = runtime.explain(error)
            raise OptionsError(
                f"The runtime refuses the config entry {key!r}: {reason}."
            ) from error


def _entries(plan: LoadPlan) -> dict[str, str]:
    """The model's, then the providers', then the caller's: each wins over those before it."""
    entries = {**plan.entries, **plan.config.entries}
    if (spin := plan.config.spin) is not None:
        for threads in ("intra_op", "inter_op"):
            entries[f"session.{threads}.allow_spinning"] = str(int(spin))
    given = {**entries, **plan.options.runtime_config}
    return {k: str(int(value) if isinstance(value, bool) else value) for k, value in given.items()}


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
