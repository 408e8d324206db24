"""Putting a LoadPlan on an onnxruntime.SessionOptions, for a Session or for the drop-in class."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortkit import runtime
from ortkit._util.text import printable
from ortkit.errors import OptionsError, ProviderError
from ortkit.plugin.records import ProviderInfo
from ortkit.session.hook_context import HookContext
from ortkit.session.plan import LoadPlan

_LOWER_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
}


def prepare(plan: LoadPlan, context: HookContext, settings: Any) -> tuple[LoadPlan, Path | None]:
    """Put the plan on `settings`, apart from its providers.

    Returns the plan for this graph, and any file that the provider wants loaded in its place.
    """
    plan = plan.for_graph(context)
    about = context.arguments(plan.device, plan.options)
    prepared = plan.provider.prepare_model(plan.device.info.device_id, plan.options, about)
    if prepared == context.source.path:
        prepared = None
    # Later entries win. A prepared file has its own weights beside it.
    entries: dict[str, object] = {
        **(plan.entries if prepared else context.entries),
        **plan.config.entries,
    }
    if (spin := plan.config.spin) is not None:
        for threads in ("intra_op", "inter_op"):
            entries[f"session.{threads}.allow_spinning"] = spin
    entries |= plan.options.runtime_config
    if plan.forbids_cpu and context.source.is_ort_format:  # whose nodes the runtime does not list
        entries["session.disable_cpu_ep_fallback"] = "1"
    put_entries(settings, entries)
    _put_options(settings, plan)
    return plan, prepared


def attach(
    plan: LoadPlan, context: HookContext, settings: Any
) -> list[tuple[str, dict[str, str]]] | None:
    """The runtime's `providers` argument, or None once the providers are on `settings`."""
    # Given any names, the runtime would drop the providers that are on the settings.
    all_by_name = not any(link.provider.attaches_itself for link in plan.links)
    by_name = []
    for link in plan.links:
        provider, info = link.provider, link.provider.info
        if provider.attaches_itself:
            about = context.arguments(link.device, link.options)
            provider.attach(settings, link.device.info.device_id, link.config, about)
            continue
        # Or the runtime would warn, and load the whole model on the CPU.
        check_attached(info, runtime.load().get_available_providers())
        as_text = {key: str(value) for key, value in link.config.provider_options.items()}
        by_name.append((info.runtime_name, as_text))
        if not all_by_name:
            try:
                settings.add_provider(*by_name[-1])
            except Exception as error:
                reason = runtime.explain(error)
                raise ProviderError(
                    f"Provider {provider.name!r} cannot start: {reason}."
                ) from error
    return by_name if all_by_name else None


def check_attached(info: ProviderInfo, attached: list[str]) -> None:
    if info.runtime_name not in attached:
        raise ProviderError(
            f"ONNX Runtime could not start {info.runtime_name}, and would have run on the CPU "
            f"instead. {info.install_hint or 'Check its libraries and driver.'}"
        )


def put_entries(settings: Any, entries: Mapping[str, object]) -> None:
    for key, value in entries.items():
        text = str(int(value) if isinstance(value, bool) else value)
        try:
            settings.add_session_config_entry(key, runtime.native_text(text))
        except (RuntimeError, TypeError) as error:
            reason = runtime.explain(error)
            raise OptionsError(
                f"The runtime refuses the config entry {key!r}: {reason}."
            ) from error


def _put_options(settings: Any, plan: LoadPlan) -> None:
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
    if config.spin is None:
        runtime.bound_spinning(settings)
    for name, size in options.dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    for library in map(Path, options.op_libraries):
        label = printable(str(library))
        if not library.is_file():
            raise OptionsError(f"op_libraries names {label}, which is not a file. Check the path.")
        try:
            settings.register_custom_ops_library(str(library.absolute()))
        except Exception as error:
            raise OptionsError(
                f"{label} is not a library of custom operators: {runtime.explain(error)}."
            ) from error
