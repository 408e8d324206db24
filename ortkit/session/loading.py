"""Carrying out a LoadPlan: from its settings to a session of the runtime."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from ortkit import runtime
from ortkit._util.log import log_info
from ortkit._util.text import printable, warn_caller
from ortkit.errors import ModelError, OrtkitError, ProviderError
from ortkit.lazy_model import Model
from ortkit.model.outline import outline_if_any
from ortkit.model.source import ChangedError, ModelSource
from ortkit.model.survey import survey
from ortkit.rewrite.guarded import find_guarded
from ortkit.runtime import NativeSession
from ortkit.session import chain
from ortkit.session.hook_context import HookContext
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import LoadPlan, has_one_shape
from ortkit.session.settings import attach, check_attached, prepare
from ortkit.session.signature import Signature
from ortkit.session.weights import own_weights

_Opened = TypeVar("_Opened")


def load(
    plan: LoadPlan, piece: ModelSource | None = None, internal: Collection[str] = ()
) -> tuple[LoadPlan, LoadedModel]:
    """Load the plan's model or a piece of it, with the plan for that. Errors describe the whole.

    `internal` names the inputs of the piece that are not inputs of the whole model.
    """
    source = piece or plan.source
    model = plan.model if source is plan.model.source else Model(source, plan.model.operators)
    checks, dims = plan.checks._replace(feeds_are_checked=not piece), plan.options.dims
    found, guarded = survey(source, checks), source
    if not plan.is_guarded:
        guarded = find_guarded(source, found, checks, dims, model.operators)
    attempt = partial(open_native, plan, one_shape=has_one_shape(model.outline, dims))
    plan, native = open_guarded(attempt, source, guarded)
    if plan.forbids_cpu and native.cpu_nodes:
        from ortkit.session.fallback import left_to_cpu

        native.close()
        raise left_to_cpu(plan, native.cpu_nodes)
    return plan, LoadedModel(native, Signature(native, model.outline), plan, model, found, internal)


def guarded_source(plan: LoadPlan) -> ModelSource:
    """The plan's model, with the guards that a load gives it."""
    source, checks, dims = plan.source, plan.checks, plan.options.dims
    return find_guarded(source, survey(source, checks), checks, dims, plan.model.operators)


def open_guarded(
    attempt: Callable[[ModelSource], _Opened], original: ModelSource, guarded: ModelSource
) -> _Opened:
    """Open the guarded form, or else the original, whose own errors are the ones to give."""
    try:
        return attempt(guarded)
    except Exception as error:
        if guarded is original or isinstance(error, ChangedError):  # no fault of the guards
            raise
        reason = runtime.explain(error.__cause__ or error)
    opened = attempt(original)
    warn_caller(
        f"{printable(original.label)} runs without the guards against values that crash the "
        f"runtime or read beyond a table, as it does not load with them: {reason}."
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


def model_to_open(source: ModelSource) -> str | bytes:
    return str(source.path) if source.path else source.data or b""


def _open(plan: LoadPlan, context: HookContext, one_shape: bool) -> tuple[LoadPlan, NativeSession]:
    settings = runtime.load().SessionOptions()
    # The runtime keeps a memory plan for every input shape that it sees, for ever.
    settings.enable_mem_pattern = one_shape
    plan, prepared = prepare(plan, context, settings)
    by_name = attach(plan, context, settings)
    source = ModelSource(plan.source.label, prepared) if prepared else context.source
    try:
        with ExitStack() as stack:
            stack.enter_context(
                own_weights(source, settings, leave_mapped=plan.options.map_weights)
            )
            for link in chain.in_lock_order(plan.links):
                stack.enter_context(link.provider.loading(link.device.info.device_id))
            lock, guard = chain.locks(plan.links, plan.config)
            native = plan.instruments.open_native(
                model_to_open(source), settings, by_name, lock, plan.config.run_entries, guard
            )
    except Exception as error:
        raise _load_failure(plan, error, prepared) from error
    for link in plan.links:
        check_attached(link.provider.info, native.providers)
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


def _load_failure(plan: LoadPlan, error: Exception, prepared: Path | None) -> OrtkitError:
    from ortkit.model.diagnosis import diagnose

    if isinstance(error, ModelError):
        return error
    if prepared:
        return _bad_prepared_file(plan, prepared, f"does not load: {runtime.explain(error)}")
    if fault := diagnose(plan.source, error):
        return fault
    label, reason = printable(plan.source.label), runtime.explain(error)
    if plan.is_on_cpu:
        return ModelError(f"ONNX Runtime cannot load {label}: {reason}.")
    return ProviderError(f"Provider {plan.provider.name!r} cannot load {label}: {reason}.")
