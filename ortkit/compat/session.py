"""The drop-in class: the runtime's own session, opened with ortkit's settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from pathlib import Path
from types import MappingProxyType
from typing import Any

from numpy import ndarray

from ortkit import runtime
from ortkit._util.machine import usable_cores
from ortkit._util.text import printable, warn_caller
from ortkit.compat.providers import Listed, holding, load_on_first, locks_of, read_arguments, start
from ortkit.compat.settings import (
    GivenSettings,
    attach_once,
    clear_entries,
    for_this_model,
    replaces_fused_weights,
)
from ortkit.device import Device, provider_of
from ortkit.device.selection import AUTO
from ortkit.engine import Engine, parts_of
from ortkit.errors import LimitError, ModelError, OptionsError, ProviderError
from ortkit.model.guards import refusal_in
from ortkit.model.source import ModelSource, locate
from ortkit.model.survey import Survey, survey
from ortkit.options import Options
from ortkit.rewrite.guarded import find_guarded
from ortkit.runtime import CPU_RUNTIME_NAME, DeviceLock
from ortkit.runtime.fatal import Checks
from ortkit.session import loading, variants
from ortkit.session.fallback import describe_layers_on_cpu, layers_among, left_to_cpu
from ortkit.session.hook_context import HookContext, weights_entry
from ortkit.session.limits import recurrent_in_ort_file, refuse_empty
from ortkit.session.plan import LoadPlan, plan_load
from ortkit.session.settings import prepare, put_entries
from ortkit.session.weights import own_weights

_OPTIONS_VARIABLE = "ORTKIT_OPTIONS"
_FOR_POOLS = ("pool_size", "devices", "queue_size", "overload", "batching")
_Base: Any = runtime.session_class()
_default_options: Options | None = None


def _made_safe(run: Callable[..., Any]) -> Callable[..., Any]:
    """The runtime's method, under its providers' locks, with a guard's failure as a LimitError."""

    @wraps(run)
    def method(self: InferenceSession, *arguments: Any, **keywords: Any) -> Any:
        if self._unguarded and run.__name__ == "run":
            feeds = arguments[1] if len(arguments) > 1 else keywords.get("input_feed", {})
            arrays = {name: each for name, each in feeds.items() if isinstance(each, ndarray)}
            refuse_empty(arrays, self._unguarded[0])
        try:
            if locks := self._locks:
                return holding(locks, partial(run, self, *arguments, **keywords))
            return run(self, *arguments, **keywords)
        except Exception as error:
            if refusal := refusal_in(runtime.message_of(error)):
                raise LimitError(refusal) from error
            raise

    return method


class InferenceSession(_Base):  # type: ignore[misc]
    """The runtime's session, which never falls back to a provider that was not listed.

    Its arguments are the runtime's. Threads default to the cores that the process may use. A run
    that would crash the runtime raises LimitError.

    Args:
        options: An Options or the path of its file. By default, what `install` was given, or else
            $ORTKIT_OPTIONS. Its fields that are not at their defaults win over the other arguments.

    Raises:
        ProviderError: None of the listed providers starts, or `cpu_fallback` refuses a node.
        OptionsError: The options set `capture_graph` or `cpu_nodes`.
    """

    options: Options
    """What took effect."""
    unapplied: Mapping[str, str]
    """The options that were set and have no effect, each with why."""
    _model_path: Any
    _started: Sequence[str] = ()
    _locks: Sequence[DeviceLock] = ()  # of the providers that two threads must not enter at once
    _unguarded: Sequence[str] = ()  # the operators of an .ort file that die of an empty batch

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
        listed = read_arguments(providers, provider_options)
        original = runtime.model_argument(path_or_bytes)
        # What `set_providers` loads, and the config entries that it must change to do so.
        self._unprepared: Any = original
        self._entries: Mapping[str, str] = {}
        self._is_fused = False
        self._checks = Checks()
        self._keywords = keywords | {"enable_fallback": 0}
        chosen = _read(options or _default_options or os.environ.get(_OPTIONS_VARIABLE))
        # Kept, as the caller's settings hold the initializers that a copy points to.
        self._given = GivenSettings(sess_options, chosen)
        self._maps_weights = bool(chosen and chosen.map_weights)
        try:
            self.options, unapplied = self._load_with(chosen, path_or_bytes, listed)
        except Exception as error:
            if not self._given.stop_copying_after(error):
                raise
            self.options, unapplied = self._load_with(chosen, path_or_bytes, listed)
        if isinstance(original, str | os.PathLike):
            # Libraries such as optimum look for the model's other files beside this path.
            self._model_path = os.fspath(original)
        if not chosen or chosen.provider == AUTO:
            self._show_provider()
        self.unapplied = MappingProxyType(dict(unapplied))
        runtime.leaked_after_fork(self)
        _check_names(self)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """As the runtime's, but a ProviderError if none of `providers` starts."""

        def _reload(model: Any, arguments: list[Any] | None) -> None:
            self._point_to(model)
            _Base.set_providers(self, arguments)

        shown = self._model_path
        try:
            put_entries(self._settings, self._entries)
            # What one provider has compiled is of no use to another.
            start(
                read_arguments(providers, provider_options),
                partial(self._open, self._unprepared, _reload),
            )
        finally:
            clear_entries(self._settings, self._entries)
            self._model_path = shown
        self._show_provider()

    def _load_with(
        self, options: Options | None, model: Any, listed: Listed
    ) -> tuple[Options, Mapping[str, str]]:
        """Returns the options that took effect, and why the others did not."""
        if not options:
            settings = self._given.new()
            runtime.bound_spinning(settings)
            self._start(self._unprepared, settings, listed)
            return _as_options(settings), {}
        wanted = CPU_RUNTIME_NAME if options.provider == AUTO else options.provider
        load = partial(self._load, locate(model), options, listed)
        plan = load_on_first(parts_of(Engine()).selector, wanted, load)
        return plan.options, plan.unapplied

    def _load(
        self, source: ModelSource, options: Options, listed: Listed, device: Device
    ) -> LoadPlan:
        """Load with `options` over the SessionOptions that the caller has given, if any."""
        given, is_auto = self._given, options.provider == AUTO
        plan = _plan(source, device, options, given.original or runtime.load().SessionOptions())
        if options.fuse:
            plan = _fuse(plan, listed if is_auto else {}, given.original)
        self._is_fused = plan.options.fuse
        self._checks = Checks(named=plan.checks.named)
        self._unprepared = runtime.model_argument(loading.model_to_open(plan.source))

        def attempt(context: HookContext) -> LoadPlan:
            settings = given.new()
            mode = settings.execution_mode
            settled, prepared = prepare(plan, context, settings)
            if not options.inter_threads:
                settings.execution_mode = mode
            if settled.forbids_cpu:
                runtime.record_placement(settings)
            model = runtime.model_argument(str(prepared)) if prepared else self._unprepared
            own_entries = for_this_model(settled)
            self._entries = dict.fromkeys(own_entries, "") | weights_entry(plan.source)
            try:
                if is_auto:
                    self._start(model, settings, listed)
                else:
                    own = attach_once(settled, context, settings)
                    self._start(model, settings, own, [settled.provider.info.runtime_name])
            finally:
                if settings is given.original:
                    clear_entries(settings, own_entries)
            return settled

        # No key can cover the caller's settings, as their dims and weights cannot be read back.
        loaded = loading.open_in_context(plan, plan.source, attempt, cached=given.original is None)
        if loaded.forbids_cpu and (nodes := runtime.nodes_on_cpu(self)):
            raise left_to_cpu(loaded, nodes)
        return loaded

    def _start(
        self, model: Any, settings: Any, listed: Listed, required: Sequence[str] = ()
    ) -> None:
        def _initialise(form: Any, providers: Any) -> None:
            _Base.__init__(self, form, settings, providers, **self._keywords)

        self._settings = settings
        if settings is not self._given.original:  # the entry could not be taken off again
            runtime.record_placement(settings)
        start(listed, partial(self._open, model, _initialise), required)
        self._warn_of_layers_on_cpu()

    def _open(self, model: Any, load: Callable[[Any, Any], None], providers: Any) -> list[str]:
        """Call `load` with a model or its guarded form. Returns the providers that started."""
        settings = self._settings
        # The runtime does not say which providers are on the settings.
        attached = runtime.load().get_available_providers() if settings.has_providers() else []
        locks = locks_of([*attached, *self._started, *dict(providers or ())])

        def attempt(form: ModelSource) -> None:
            entries = weights_entry(form)
            before = {key: runtime.config_entry(settings, key) or "" for key in entries}
            put_entries(settings, entries)
            try:
                with own_weights(form, settings, leave_mapped=self._maps_weights, may_lend=False):
                    holding(locks, partial(load, form.data or model, providers))
            finally:
                put_entries(settings, before)

        if source := _as_source(model):
            # A fused graph has its guards. Indices are left to the provider, as in the runtime.
            found = Survey() if self._is_fused else survey(source, self._checks)
            loading.open_guarded(attempt, source, find_guarded(source, found, self._checks, {}))
            self._unguarded = recurrent_in_ort_file(source)
            self._point_to(model)
        else:
            holding(locks, partial(load, model, providers))  # the runtime has its own errors
        self._started = started = list(self.get_providers())
        self._locks = locks_of(started)
        return started

    def _point_to(self, model: Any) -> None:
        is_path = isinstance(model, str | os.PathLike)
        self._model_path = os.fspath(model) if is_path else None
        self._model_bytes = None if is_path else model

    def _warn_of_layers_on_cpu(self) -> None:
        """Only if a device took other nodes: a list of all providers has some that take none."""
        if self._settings is self._given.original or len(self.get_providers()) == 1:
            return
        parts = self.get_provider_graph_assignment_info()
        devices = [part.ep_name for part in parts if part.ep_name != CPU_RUNTIME_NAME]
        if devices and (layers := layers_among(runtime.nodes_on_cpu(self))):
            problem = describe_layers_on_cpu(devices[0], "this model", layers)
            warn_caller(f"{problem}. The CPU alone may be faster.")

    def _show_provider(self) -> None:
        name = self.get_providers()[0].removesuffix("ExecutionProvider")
        self.options = self.options.replace(provider=name)


for _name in ("run", "run_with_ort_values", "run_with_iobinding", "run_with_ortvaluevector"):
    setattr(InferenceSession, _name, _made_safe(getattr(_Base, _name)))


def set_default_options(options: Options | str | os.PathLike[str] | None) -> None:
    global _default_options
    _default_options = _read(options)


def _as_source(model: Any) -> ModelSource | None:
    """None unless it is bytes, or a file that can be read."""
    if isinstance(model, bytes):
        return ModelSource("<bytes>", data=model)
    is_file = isinstance(model, str | os.PathLike) and os.path.isfile(model)  # noqa: PTH113 - Path's may raise
    if is_file and os.access(model, os.R_OK):
        return ModelSource(os.fsdecode(model), Path(os.fsdecode(model)))
    return None


def _read(given: Options | str | os.PathLike[str] | None) -> Options | None:
    if not given:
        return None
    options = given if isinstance(given, Options) else Options.load(given)
    if options.capture_graph:
        raise OptionsError(
            "The drop-in InferenceSession cannot take capture_graph: its runs would replay stale "
            "inputs. Leave that option out, or use Engine().session(...)."
        )
    if options.cpu_nodes:
        raise OptionsError(
            "The drop-in InferenceSession cannot take cpu_nodes: it is one session of the runtime, "
            "and they need several. Use Engine().session(...)."
        )
    return options


def _as_options(settings: Any) -> Options:
    return Options(
        intra_threads=settings.intra_op_num_threads or usable_cores(),
        inter_threads=max(1, settings.inter_op_num_threads),
        mem_arena=settings.enable_cpu_mem_arena,
    )


def _plan(source: ModelSource, device: Device, options: Options, settings: Any) -> LoadPlan:
    """`options` over what the caller has put on `settings`."""
    if provider_of(device).compiles:
        raise ProviderError(
            f"Provider {device.name!r} runs models with its own SDK, and the drop-in "
            "InferenceSession is a session of the runtime. Use Engine().session(...)."
        )
    given = _as_options(settings)
    options = options.replace(
        intra_threads=options.intra_threads or given.intra_threads,
        inter_threads=options.inter_threads or given.inter_threads,
        mem_arena=options.mem_arena and given.mem_arena,
    )
    plan = plan_load(source, device, options, strict=isinstance(options.provider, str))
    for name in _FOR_POOLS:
        plan = plan.without(name, "the drop-in class is not a pool")
    if options.provider == AUTO:
        plan = plan.without("cpu_fallback", "the options name no provider")
    plan = plan.without("inner_outputs", "the drop-in class gives the model's own outputs")
    return plan.without("pinned", "the drop-in class's transfers are the runtime's own")


def _fuse(plan: LoadPlan, listed: Listed, given: Any) -> LoadPlan:
    """The graph fused for the first of `listed` that this runtime has, or else for the plan's."""
    from ortkit.rewrite.fusion import NotFusedError

    available, target = runtime.load().get_available_providers(), plan
    try:
        if first := next((name for name in listed if name in available), None):
            device = Engine().device(first)
            target = plan_load(plan.model, device, plan.options, strict=False)
        fused = variants.fused_graph(target)
        if given is not None and replaces_fused_weights(given, plan.source, fused):
            raise NotFusedError("the sess_options may replace weights that fusion would copy")
    except (NotFusedError, ProviderError) as refusal:
        reason = str(refusal).rstrip(".")
        warn_caller(f"{printable(plan.source.label)} is not fused: {reason}.")
        return plan.without("fuse", reason)
    return plan._replace(source=fused)


def _check_names(session: Any) -> None:
    """The runtime decodes a name each time that it is read, so any later call could fail."""
    try:
        for each in (*session.get_inputs(), *session.get_outputs()):
            _ = each.name, each.shape
    except UnicodeDecodeError as error:
        from ortkit.model.names import name_is_not_text

        raise ModelError(f"The model {name_is_not_text(error.object)}") from None
