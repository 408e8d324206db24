"""Carrying out a LoadPlan: from its settings to a session of the runtime."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ortkit import runtime
from ortkit._util.log import log_info
from ortkit._util.text import format_names, printable, warn_caller
from ortkit.errors import ModelError, OrtkitError, ProviderError
from ortkit.lazy_model import Model
from ortkit.model.external import WEIGHTS_FOLDER
from ortkit.model.outline import Outline, outline_if_any
from ortkit.model.source import ChangedError, ModelSource
from ortkit.model.survey import survey
from ortkit.plugin.records import ProviderInfo
from ortkit.rewrite.guarded import Guarded, find_guarded
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession
from ortkit.session import chain
from ortkit.session.hook_context import HookContext
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import LoadPlan
from ortkit.session.settings import apply_settings
from ortkit.session.signature import Signature
from ortkit.session.weights import own_weights

_Opened = TypeVar("_Opened")


def load(plan: LoadPlan) -> LoadedModel:
    return load_graph(plan, plan.source)[1]


def load_graph(
    plan: LoadPlan, source: ModelSource, internal: Collection[str] = ()
) -> tuple[LoadPlan, LoadedModel]:
    """Load all or part of the plan's model, with the plan for that. Errors describe the whole.

    `internal` names the inputs of a part that are not inputs of the whole model.
    """
    model = plan.model if source is plan.model.source else Model(source, plan.model.operators)
    outline, dims = model.outline, plan.options.dims
    checks = plan.checks._replace(feeds_are_checked=source is plan.source)
    found = survey(source, checks)
    guarded = (
        None if plan.is_guarded else find_guarded(source, found, checks, dims, model.operators)
    )

    def open_form(form: Guarded | None) -> tuple[LoadPlan, NativeSession]:
        own = plan.with_entries(form.entries) if form else plan
        opened = ModelSource(source.label, data=form.model) if form else source
        return open_native(own, opened, one_shape=_has_one_shape(outline, dims))

    plan, native = open_guarded(open_form, guarded, source.label)
    if forbids_cpu(plan) and native.cpu_nodes:
        native.close()
        raise left_to_cpu(plan, native.cpu_nodes)
    return plan, LoadedModel(native, Signature(native, outline), plan, model, found, internal)


def guarded_source(plan: LoadPlan) -> ModelSource:
    """The plan's model, with the guards that a load gives it."""
    source, checks, dims = plan.source, plan.checks, plan.options.dims
    guarded = find_guarded(source, survey(source, checks), checks, dims, plan.model.operators)
    if guarded is None:
        return source
    folder = guarded.entries.get(WEIGHTS_FOLDER)
    return ModelSource(source.label, None, guarded.model, Path(folder) if folder else source.folder)


def open_guarded(
    attempt: Callable[[Guarded | None], _Opened], guarded: Guarded | None, label: str
) -> _Opened:
    """Open the guarded form, or else the model as it is, whose own errors are the ones to give."""
    if guarded is None:
        return attempt(None)
    try:
        return attempt(guarded)
    except ChangedError:  # which is no fault of the guards
        raise
    except Exception as error:
        reason = runtime.explain(error.__cause__ or error)
    opened = attempt(None)
    warn_caller(
        f"{printable(label)} runs without the guards against values that crash the runtime or "
        f"read beyond a table, as it does not load with them: {reason}."
    )
    return opened


def open_native(
    plan: LoadPlan, source: ModelSource, *, one_shape: bool = False
) -> tuple[LoadPlan, NativeSession]:
    return open_in_context(plan, source, lambda context: _open(plan, context, one_shape))


def open_in_context(
    plan: LoadPlan,
    source: ModelSource,
    attempt: Callable[[HookContext], _Opened],
    *,
    cached: bool = True,
) -> _Opened:
    """Call `attempt` inside a HookContext, and once more if it fails on cached files."""
    new_context = partial(HookContext, source, plan.device, plan.options, plan.entries)
    context = new_context(cached=cached and not plan.source.is_temporary)
    try:
        with context:
            return attempt(context)
    except Exception as error:
        if not context.used_cached_files:
            raise
        # The failure emptied the entry. A new driver, which no key can know, may have spoiled it.
        log_info(__name__, "Compiling again, as the cached files did not load: %s", error)
    with new_context() as context:
        return attempt(context)


def prepare(plan: LoadPlan, context: HookContext, settings: Any) -> tuple[LoadPlan, Path | None]:
    """Put the plan on an onnxruntime.SessionOptions, apart from its providers.

    Returns the plan for this graph, and any file that the provider wants loaded in its place.
    """
    plan = plan.for_graph(context)
    about = context.arguments(plan.device, plan.options)
    prepared = plan.provider.prepare_model(plan.device.info.device_id, plan.options, about)
    if prepared == context.source.path:
        prepared = None
    if prepared:  # which has its own weights beside it
        entries = {key: value for key, value in plan.entries.items() if key != WEIGHTS_FOLDER}
        plan = dataclasses.replace(plan, entries=entries)
    apply_settings(settings, plan)
    if forbids_cpu(plan) and context.source.is_ort_format:  # whose nodes the runtime does not list
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return plan, prepared


def model_to_open(source: ModelSource, prepared: Path | None = None) -> str | bytes:
    path = prepared or source.path
    return str(path) if path else source.data or b""


def _open(plan: LoadPlan, context: HookContext, one_shape: bool) -> tuple[LoadPlan, NativeSession]:
    settings = runtime.load().SessionOptions()
    # The runtime keeps a memory plan for every input shape that it sees, for ever.
    settings.enable_mem_pattern = one_shape
    plan, prepared = prepare(plan, context, settings)
    model, by_name = model_to_open(context.source, prepared), attach(plan, context, settings)
    try:
        with ExitStack() as loading:
            opened = ModelSource(plan.source.label, prepared) if prepared else context.source
            mapped = plan.options.map_weights
            loading.enter_context(own_weights(opened, settings, leave_mapped=mapped))
            for link in chain.in_lock_order(plan.links):
                loading.enter_context(link.provider.loading(link.device.info.device_id))
            lock, guard = chain.locks(plan.links, plan.config)
            native = plan.instruments.open_native(
                model, settings, by_name, lock, plan.config.run_entries, guard
            )
    except Exception as error:
        raise _load_failure(plan, error, prepared) from error
    for link in plan.links:
        _check_attached(link.provider.info, native.providers)
    if prepared and not _has_ports_of(context.source, native):
        native.close()
        raise _bad_prepared_file(plan, prepared, "does not have the model's inputs and outputs")
    return plan, native


def _has_ports_of(source: ModelSource, native: NativeSession) -> bool:
    outline = outline_if_any(source)
    if outline is None:
        return True
    inputs, outputs = ({name for name, _, _ in ports} for ports in (native.inputs, native.outputs))
    # An input that has an initializer is declared too, and a compiler may make it a constant.
    return inputs <= outline.inputs.keys() and outputs == outline.outputs.keys()


def _bad_prepared_file(plan: LoadPlan, file: Path, clause: str) -> ProviderError:
    what = f"returned {printable(str(file))} for {printable(plan.source.label)}, and it {clause}"
    return plan.provider.hooks.fault("ortkit_prepare_model", what)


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
        _check_attached(info, runtime.load().get_available_providers())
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


def forbids_cpu(plan: LoadPlan) -> bool:
    return not plan.options.cpu_fallback and plan.provider.info.runtime_name != CPU_RUNTIME_NAME


def left_to_cpu(plan: LoadPlan, nodes: Sequence[tuple[str, str]]) -> ProviderError:
    named = format_names(f"{op_type} {name}".strip() for op_type, name in nodes)
    return ProviderError(
        f"Provider {plan.provider.name!r} leaves nodes of {printable(plan.source.label)} to the "
        f"CPU, and cpu_fallback is off: {named}. Replace them, or turn it on.{on_free_dims(plan)}"
    )


def on_free_dims(plan: LoadPlan) -> str:
    """A sentence to add, if free dims may be why the provider refused nodes."""
    outline = plan.model.outline if plan.provider.info.static_shapes else None
    if outline is None or _has_one_shape(outline, plan.options.dims):
        return ""
    free = [name for name in outline.dim_names if name not in plan.options.dims]
    fix = f"Give {format_names(free)} a size in dims" if free else "Export the model with those"
    return f" It takes only fixed dims. {fix}."


def _check_attached(info: ProviderInfo, attached: list[str]) -> None:
    if info.runtime_name not in attached:
        raise ProviderError(
            f"ONNX Runtime could not start {info.runtime_name}, and would have run on the CPU "
            f"instead. {info.install_hint or 'Check its libraries and driver.'}"
        )


def _load_failure(plan: LoadPlan, error: Exception, prepared: Path | None) -> OrtkitError:
    from ortkit.model.diagnosis import diagnose

    if isinstance(error, ModelError):
        return error
    if prepared:
        return _bad_prepared_file(plan, prepared, f"does not load: {runtime.explain(error)}")
    if fault := diagnose(plan.source, error):
        return fault
    label, reason = printable(plan.source.label), runtime.explain(error)
    if plan.provider.info.runtime_name == CPU_RUNTIME_NAME:
        return ModelError(f"ONNX Runtime cannot load {label}: {reason}.")
    return ProviderError(f"Provider {plan.provider.name!r} cannot load {label}: {reason}.")


def _has_one_shape(outline: Outline | None, dims: Mapping[str, int]) -> bool:
    return outline is not None and all(
        shape is not None and all(isinstance(dim, int) or dim in dims for dim in shape)
        for shape in outline.inputs.values()
    )
